"""Judge a model that does not generate text: by the tolerance if it is exact, and by its task's metric if lossy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.data.metrics import needs_float64_check
from nbtools.data.passages import MIN_POSITIONS
from nbtools.data.samples import FIRST_VERDICT_VARIANT
from nbtools.parity.case import Pair
from nbtools.parity.cases.choosing import NUMBERS_PER_POSITION
from nbtools.parity.files import measure_gap
from nbtools.parity.measurements import Exhibit, OutputGap
from nbtools.parity.port_rounding import count_port_roundings
from nbtools.parity.result import Parity
from nbtools.parity.verdict import judge_outputs, note_uncompared_outputs
from nbtools.runtime.engine import Engine

if TYPE_CHECKING:
    from nbtools.parity.forward.case import ForwardCase

# Further drawings and tones soon add nothing, so a model of small images or short audio gets fewer positions.
_MAX_MEDIA_VARIANTS = 20


def compare(
    test_case: ForwardCase,
    engine: Engine,
    budget: float | None = None,
    build_variant: Callable[[int], ForwardCase] | None = None,
) -> tuple[Parity, list[Pair]]:
    """Return the verdict and the compared outputs. `budget` is in the task's measure, which has a default.

    `build_variant` makes further built-in samples, of which a lossy verdict takes as many as it needs.
    """
    expected, actual = test_case.both(engine)
    if not (pairs := list(test_case.pair_up(expected, actual))):
        raise Error(
            f"The reference gives {list(expected) or 'none of the outputs'}, and the graph {list(actual)}. "
            "Pass the model that this graph came from."
        )
    roundings = count_port_roundings(engine.bundle)
    gaps = _raise_tolerances(
        [measure_gap(pair.name, pair.actual, pair.expected, roundings) for pair in pairs], test_case.spec.tolerances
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
        exhibit, extent = test_case.exhibit(expected, actual), ""
        if not is_exact and build_variant:
            exhibit, extent = _measure_variants(test_case, exhibit, engine, build_variant)
        parity = _attach_exhibit(parity, exhibit, budget, is_exact, extent)
    elif has_same_shapes and not is_exact:
        parity = replace(judge_outputs(gaps, True, "PyTorch"), test_case=test_case, engine=unloaded)
    return note_uncompared_outputs(parity, missing, []), pairs


def _measure_variants(
    samples: ForwardCase, exhibit: Exhibit, engine: Engine, build_variant: Callable[[int], ForwardCase]
) -> tuple[Exhibit, str]:
    """Average the error over the samples and further ones. Also return the words for how many those are."""
    errors, positions, rows = [exhibit.harm], [_count_positions(samples)], _count_rows(samples)
    reads_text = all(samples.spec.inputs[name].kind != "values" for feeds in samples.feeds for name in feeds)
    while sum(positions) < MIN_POSITIONS and (reads_text or len(errors) < _MAX_MEDIA_VARIANTS):
        progress.report(f"comparing on position {sum(positions):,} of {MIN_POSITIONS:,}")
        test_case = build_variant(FIRST_VERDICT_VARIANT + len(errors))
        expected, actual = test_case.both(engine)
        is_sound = all(
            actual[name].shape == each.shape and (np.isfinite(actual[name]) | ~np.isfinite(each)).all()
            for name, each in expected.items()
        )
        errors.append(test_case.exhibit(expected, actual).harm if is_sound else np.inf)
        positions.append(_count_positions(test_case))
        rows += _count_rows(test_case)
    extent = f"over {format_count(rows, 'input')}{f' with {sum(positions):,} positions' * reads_text}, "
    summary = f"Of the samples that are shown: {exhibit.summary[0].lower()}{exhibit.summary[1:]}"
    error = float(np.average(errors, weights=positions))
    return replace(exhibit, harm=error, summary=summary if errors[1:] else exhibit.summary), extent


def _count_rows(test_case: ForwardCase) -> int:
    return sum(len(np.atleast_1d(next(iter(feeds.values())))) for feeds in test_case.feeds)


def _count_positions(test_case: ForwardCase) -> int:
    """Count the tokens that are not padding, and estimate the patches or frames of images and audio."""
    count = 0
    for feeds in test_case.feeds:
        if "input_ids" in feeds:
            count += int(feeds.get("attention_mask", np.ones_like(feeds["input_ids"])).sum())
        values = (array for name, array in feeds.items() if test_case.spec.inputs[name].kind == "values")
        count += sum(array.size // NUMBERS_PER_POSITION for array in values)
    return max(count, _count_rows(test_case))


def _attach_exhibit(parity: Parity, exhibit: Exhibit, budget: float | None, is_exact: bool, extent: str) -> Parity:
    """Attach the task's results to the verdict. For a lossy graph, their error decides the finding."""
    finding = parity.finding
    verdict = parity.verdict
    if not is_exact:
        budget = exhibit.budget if budget is None else budget
        is_finite = all(gap.error < float("inf") for gap in parity.outputs)
        finding = "within budget" if is_finite and exhibit.harm <= budget else "damaged"
        measured = f"{extent}{exhibit.measure} is {exhibit.harm:.2g} against a budget of {budget:g}"
        verdict = f"{finding.capitalize()}: {measured if is_finite else 'its outputs are not finite'}."
    return replace(parity, finding=finding, verdict=f"{verdict} {exhibit.summary}", exhibit=exhibit, budget=budget)


def _raise_tolerances(gaps: list[OutputGap], minimums: Mapping[str, float]) -> list[OutputGap]:
    return [replace(gap, allowed=max(gap.allowed, minimums.get(gap.name, 0))) for gap in gaps]
