"""What a surgery may ask of a bundle's task. The tasks lie in a higher layer, so they are reached by name."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import ModelSpec
from nbtools.runtime.calibration import CalibrationSet
from nbtools.runtime.engine import Engine


class TaskHooks(Protocol):
    """The part of `nbtools.tasks.task.Task` that surgeries use. Each member is documented there."""

    @property
    def can_generate(self) -> bool: ...

    @property
    def generates_text(self) -> bool: ...

    @property
    def is_single_pass(self) -> bool: ...

    def run(self, engine: Engine, inputs: Mapping[str, Any]) -> dict[str, Any]: ...

    def prepare_calibration(self, bundle: Bundle, examples: Any) -> CalibrationSet: ...

    def generate_calibration(self, bundle: Bundle) -> CalibrationSet | None: ...

    def run_range_samples(self, engine: Engine, texts: Sequence[str] | None) -> None: ...

    def find_length_axes(self, bundle: Bundle) -> set[str]: ...

    def validate_fixed_sizes(self, bundle: Bundle, sizes: Mapping[str, int]) -> None: ...

    def record_fixed_sizes(self, before: Bundle, sizes: Mapping[str, int]) -> tuple[ModelSpec, list[str]]: ...


def find_task(bundle: Bundle) -> TaskHooks:
    task: TaskHooks = pkgutil.resolve_name("nbtools.models.registry:create_task")(bundle)
    return task
