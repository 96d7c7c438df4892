"""Find the first step of a history that breaks parity."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbtools.base import progress
from nbtools.base.display import Displayable
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.parity.result import Parity
from nbtools.session.step import Step
from nbtools.session.workspace import Workspace


@dataclass(frozen=True, eq=False, repr=False)
class Breakage(Displayable):
    """The first state of a history that fails parity.

    Attributes:
        step: The step that led to it; `None` if parity fails before any step.
        number: The step's place in the history, counted from 1.
        parity: The failed `Parity` of that state.
    """

    step: Step | None
    number: int
    parity: Parity


def find_first_broken_step(
    start: Bundle, steps: Sequence[Step], workspace: Workspace, inputs: Any, reference: Any, keywords: Mapping[str, Any]
) -> Breakage | None:
    """Check each state in order. Bisection would not do: a later step can hide a fault, or change the tolerance."""
    with progress.task("Checking the history"):
        for number, step in enumerate([None, *steps]):
            if step is None and not workspace.task.has_pytorch_model and reference is None:
                continue
            bundle, given = step.after if step else start, dict(keywords)
            if not bundle.lossy and steps and steps[-1].after.lossy:
                # A budget meant for the lossy steps must not excuse an exact one.
                given.pop("max_kl", None)
            try:
                parity = workspace.parity(bundle, start, inputs, reference, given)
            except Error as error:
                if step is None:
                    raise
                raise Error(
                    f"Step {number}, {step.surgery.name}, is the first whose parity cannot be run. {error}"
                ) from error
            if not parity.ok:
                return Breakage(step, number, parity)
    return None
