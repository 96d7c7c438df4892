"""Calibration data in the form in which the graphs take it, ready to be run any number of times."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.graph.renames import original_names
from nbtools.runtime.engine import Engine, restore_names
from nbtools.runtime.runner import Runner

Run = Callable[[Engine], object]
"""Feeds one example, or one window of a long one, through the graphs of an engine."""

_HELD_OUT_STRIDE = 5


@dataclass(frozen=True, repr=False, eq=False)
class CalibrationSet:
    """Checked and preprocessed examples. `Task.prepare_calibration` makes one.

    Attributes:
        runs: One for each example or window.
        inputs: The arrays that each run starts from, by the model's own names.
        description: How much data it is, such as "32 examples (2,048 tokens)". It quotes none, so a note may show it.
    """

    runs: Sequence[Run]
    inputs: Sequence[Mapping[str, Any]]
    description: str

    def split(self) -> tuple[CalibrationSet, CalibrationSet]:
        """Split into the runs to calibrate on and every fifth, which is held out. Sorted data is then in both."""
        if len(self.runs) < 2:
            raise Error(
                f"The calibration data has {self.description}, all in one run, so none can be held out. "
                "Pass five or more separate examples."
            )
        indices = range(len(self.runs))
        held_out = indices[min(_HELD_OUT_STRIDE, len(indices)) - 1 :: _HELD_OUT_STRIDE]
        used = [index for index in indices if index not in held_out]
        return self._select(used, "all but a fifth of"), self._select(held_out, "a fifth of")

    def _select(self, indices: Sequence[int], share: str) -> CalibrationSet:
        runs, inputs = [self.runs[index] for index in indices], [self.inputs[index] for index in indices]
        return CalibrationSet(runs, inputs, f"{share} {self.description}")

    def run(self, engine: Engine) -> None:
        """Feed every example through `engine`, which may be one that watches its activations."""
        if restore_names(engine.bundle) is not engine.bundle:
            engine = _RenamingEngine(engine)
        for number, run in enumerate(self.runs, 1):
            with progress.combine_progress(f"calibrating on example {number:,} of {len(self.runs):,}"):
                run(engine)


class _RenamingEngine(Engine):
    """Takes the names that the graphs were exported with. Unlike `with_original_names`, it runs the given engine."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(restore_names(engine.bundle), engine.runtime_options)
        self._engine = engine

    def runner(self, part: str) -> Runner:
        originals = original_names(self._engine.bundle[part])
        return cast(Runner, _RenamingRunner(self._engine.runner(part), originals, self.bundle[part]))


class _RenamingRunner:
    def __init__(self, runner: Runner, originals: Mapping[str, str], model: object) -> None:
        self.model = model
        self.bind = runner.bind
        self._runner = runner
        self._originals = originals
        self._current = {old: new for new, old in originals.items()}

    def run(self, feeds: Mapping[str, np.ndarray], **options: Any) -> dict[str, np.ndarray]:
        results = self._runner.run({self._current.get(name, name): each for name, each in feeds.items()}, **options)
        return {self._originals.get(name, name): each for name, each in results.items()}
