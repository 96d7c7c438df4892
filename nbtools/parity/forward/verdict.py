"""Judge a model that does not generate text: by the tolerance if it is exact, and by its task's metric if lossy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from nbtools.base.errors import Error
from nbtools.data.metrics import needs_float64_check
from nbtools.parity.case import Pair
from nbtools.parity.files import measure_gap
from nbtools.parity.measurements import Exhibit, OutputGap
from nbtools.parity.result import Parity
from nbtools.parity.verdict import judge_outputs, note_uncompared_outputs
from nbtools.runtime.engine import Engine

if TYPE_CHECKING:
    from nbtools.parity.forward.case import ForwardCase


def compare(test_case: ForwardCase, engine: Engine, budget: float | None = None) -> tuple[Parity, list[Pair]]:
    """Return the verdict and the compared outputs. `budget` is in the task's measure, which has a default."""
    expected, actual = test_case.both(engine)
    if not (pairs := list(test_case.pair_up(expected, actual))):
        raise Error(
            f"The reference gives {list(expected) or 'none of the outputs'}, and the graph {list(actual)}. "
            "Pass the model that this graph came from."
        )
    gaps = _raise_tolerances(
        [measure_gap(pair.name, pair.actual, pair.expected) for pair in pairs], test_case.spec.tolerances
    )
    is_exact = budget is None and not engine.bundle.lossy
    if is_exact and any(needs_float64_check(gap.error, gap.allowed) for gap in gaps):
        gaps = _raise_tolerances(gaps, test_case.rounding(expected))
    unloaded = Engine(engine.bundle, engine.runtime_options)
    parity = replace(judge_outputs(gaps, False, "PyTorch"), test_case=test_case, engine=unloaded)
    has_same_shapes = all(pair.actual.shape == pair.expected.shape for pair in pairs)
    one_sided = sorted(expected.keys() ^ actual.keys())
    missing = [name for name in one_sided if name in test_case.spec.outputs or test_case.spec.audio]
    if has_same_shapes and not set(missing) & set(test_case.spec.outputs):
        parity = _attach_exhibit(parity, test_case.exhibit(expected, actual), budget, is_exact)
    elif has_same_shapes and not is_exact:
        parity = replace(judge_outputs(gaps, True, "PyTorch"), test_case=test_case, engine=unloaded)
    return note_uncompared_outputs(parity, missing, []), pairs


def _attach_exhibit(parity: Parity, exhibit: Exhibit, budget: float | None, is_exact: bool) -> Parity:
    """Attach the task's results to the verdict. For a lossy graph, their error decides the finding."""
    finding = parity.finding
    verdict = parity.verdict
    if not is_exact:
        budget = exhibit.budget if budget is None else budget
        is_finite = all(gap.error < float("inf") for gap in parity.outputs)
        finding = "within budget" if is_finite and exhibit.harm <= budget else "damaged"
        measured = f"{exhibit.measure} is {exhibit.harm:.2g} against a budget of {budget:g}"
        verdict = f"{finding.capitalize()}: {measured if is_finite else 'its outputs are not finite'}."
    return replace(parity, finding=finding, verdict=f"{verdict} {exhibit.summary}", exhibit=exhibit)


def _raise_tolerances(gaps: list[OutputGap], minimums: Mapping[str, float]) -> list[OutputGap]:
    return [replace(gap, allowed=max(gap.allowed, minimums.get(gap.name, 0))) for gap in gaps]
