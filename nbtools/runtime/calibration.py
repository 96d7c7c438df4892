"""Calibration data in the form in which the graphs take it, ready to be run any number of times."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from nbtools.base import progress
from nbtools.graph.renames import original_names
from nbtools.runtime.engine import Engine, restore_names
from nbtools.runtime.runner import Runner

Run = Callable[[Engine], object]
"""Feeds one example, or one window of a long one, through the graphs of an engine."""


@dataclass(frozen=True, repr=False, eq=False)
class CalibrationSet:
    """Checked and preprocessed examples. `Task.prepare_calibration` makes one.

    Attributes:
        runs: One for each example or window. A slice of them makes a smaller set.
        description: How much data it is, such as "32 examples (2,048 tokens)". It quotes none, so a note may show it.
    """

    runs: Sequence[Run]
    description: str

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
