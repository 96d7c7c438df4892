"""The verdict on a model that does not generate text: by its numbers if it is exact, and by its task if it is lossy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from nbtools.base.errors import Error
from nbtools.conversion.precision import is_in_doubt
from nbtools.parity.graphs import gap_between
from nbtools.parity.measurements import OutputGap
from nbtools.parity.result import Finding, Parity
from nbtools.parity.verdict import judge_outputs
from nbtools.runtime.engine import Engine
from nbtools.runtime.feeding import Arrays

if TYPE_CHECKING:
    from nbtools.parity.tasks.trial import ForwardTrial


def compare(trial: ForwardTrial, engine: Engine, budget: float | None = None) -> Parity:
    """`budget` is in the task's own measure. A lossy graph has the task's usual one."""
    expected, actual = trial.both(engine)
    if not (shared := [name for name in expected if name in actual]):
        raise Error(
            f"The reference gives {list(expected) or 'none of the outputs'}, and the graph {list(actual)}. "
            "Pass the model that this graph came from."
        )
    gaps = _with_floors([gap_between(name, actual[name], expected[name]) for name in shared], trial.facts.rounding)
    is_exact = budget is None and not engine.bundle.lossy
    if is_exact and any(is_in_doubt(gap.error, gap.allowed) for gap in gaps):
        gaps = _with_floors(gaps, trial.rounding(expected))
    left_out = [name for name in trial.facts.outputs if (name in expected) != (name in actual)]
    parity = replace(
        judge_outputs(gaps, left_out, False, "PyTorch"), trial=trial, engine=Engine(engine.bundle, engine.placement)
    )
    if left_out or any(actual[name].shape != expected[name].shape for name in shared):
        return parity
    exhibit = trial.exhibit(expected, actual)
    finding: Finding = parity.finding
    verdict = parity.verdict
    if not is_exact:
        budget = exhibit.budget if budget is None else budget
        is_finite = all(gap.error < float("inf") for gap in gaps)
        finding = "within budget" if is_finite and exhibit.harm <= budget else "damaged"
        measured = f"{exhibit.measure} is {exhibit.harm:.2g} against a budget of {budget:g}"
        verdict = f"{finding.capitalize()}: {measured if is_finite else 'its outputs are not finite'}."
    verdict = " ".join([verdict, exhibit.summary, *_on_padding(trial, expected)])
    return replace(parity, finding=finding, verdict=verdict, exhibit=exhibit)


def _with_floors(gaps: list[OutputGap], floors: Mapping[str, float]) -> list[OutputGap]:
    return [replace(gap, allowed=max(gap.allowed, floors.get(gap.name, 0))) for gap in gaps]


def _on_padding(trial: ForwardTrial, expected: Arrays) -> list[str]:
    if trial.facts.fixed is None:
        return []
    gaps = [gap_between(name, expected[name], array) for name, array in trial.unpadded().items()]
    return [
        f"Both sides were padded to the fixed shapes, which by itself moves this model's {gap.name} by {gap.error:.2g}."
        for gap in gaps
        if gap.error > gap.allowed
    ][:1]
