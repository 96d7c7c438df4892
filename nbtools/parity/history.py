"""The steps behind each state of a model, from which parity tells the cause of a failure."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakValueDictionary

from nbtools.bundle.bundle import Bundle
from nbtools.patching import Patch
from nbtools.surgery.definition import Surgery


class StepRecord:
    """A surgery with the model before and after it. Creating one adds it to `log`."""

    def __init__(self, surgery: Surgery, before: Bundle, after: Bundle, log: StepLog) -> None:
        self.surgery, self.before, self.after = surgery, before, after
        self.previous: StepRecord | None = log.find_step(before)
        """The step that made the state before this one."""
        self.number: int = self.previous.number + 1 if self.previous else 1
        """Its place in the history, counted from 1."""
        log.add(self)


def describe_steps(steps: Sequence[StepRecord]) -> str:
    """Name the model that `steps` lead to."""
    return f"After step {len(steps)}, {steps[-1].surgery.name}" if steps else "Original model"


class StepLog:
    """The steps of one session, previews included. It holds weak references, so a dropped preview is freed."""

    def __init__(self, start: Bundle) -> None:
        self.start = start
        self.earlier_steps: tuple[str, ...] = ()
        """The surgeries that a loaded folder was saved with."""
        self.patches: tuple[Patch, ...] = ()
        """The patches that the export was traced with."""
        self._by_result: WeakValueDictionary[int, StepRecord] = WeakValueDictionary()

    def add(self, step: StepRecord) -> None:
        self._by_result[id(step.after)] = step

    def find_step(self, state: Bundle) -> StepRecord | None:
        """Return the step that produced `state`, if any did."""
        return self._by_result.get(id(state))

    def list_steps(self, state: Bundle, since: Bundle | None = None) -> list[StepRecord]:
        """List the steps that led to `state`, oldest first, from the state `since` or else from the start."""
        steps: list[StepRecord] = []
        step = self.find_step(state)
        while step is not None and step.after is not since:
            steps.insert(0, step)
            step = step.previous
        return steps
