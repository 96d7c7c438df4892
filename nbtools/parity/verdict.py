"""Turn measurements into a finding, such as rounding noise or a broken graph, and a verdict in words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbtools.base.wording import format_count
from nbtools.parity.checks import CaseReport
from nbtools.parity.measurements import (
    BUDGETS,
    COSINE,
    KL,
    GenerationComparison,
    OutputGap,
    PassageScores,
    TextDivergence,
    Trace,
)
from nbtools.parity.result import Finding, Parity

DEFAULT_MAX_KL = BUDGETS[KL]
# Most positions come from a prefill, and must not hide damage in the decode steps. Those are few, and so noisier.
_CACHE_BUDGET_FACTOR = 2


def judge_traces(measured: GenerationComparison, max_kl: float | None) -> Parity:
    """Judge a model that generates text. `max_kl` is a lossy graph's budget; without one it has to be exact."""
    traces = measured.traces
    finding, verdict = _judge_exact(traces) if max_kl is None else _judge_lossy(measured, max_kl)
    if measured.other_search and finding not in ("broken", "damaged"):
        finding, verdict = "different search", f"The search differs: {measured.other_search}."
    if measured.differing_settings and finding not in ("broken", "damaged"):
        names = ", ".join(measured.differing_settings)
        if finding == "different search":
            verdict += f" The cause lies in the generation settings, which differ from the reference's in {names}."
        else:
            verdict += f" The generation config differs from the reference's in {names}, which did not show here."
    parity = Parity(finding, verdict, traces=traces, test_case=measured.test_case, engine=measured.engine)
    return replace(parity, passages=measured.passages, budget=max_kl)


def judge_outputs(gaps: Sequence[OutputGap], lossy: bool, other: str, budget: float | None = None) -> Parity:
    """Judge outputs by their tolerance, or if `lossy` by a `budget` or the default one. `other` names the reference."""
    finding: Finding
    if lossy:
        is_within, detail, budget = _judge_lossy_outputs(gaps, other, budget)
        finding = "within budget" if is_within else "damaged"
        verdict = f"{finding.capitalize()}: {detail}."
    elif wrong := [gap for gap in gaps if not gap.error <= gap.allowed]:
        worst = max(wrong, key=lambda gap: gap.error)
        detail = worst.remark or f"is off by {worst.error:.2g}, where the tolerance is {worst.allowed:.2g}"
        finding, verdict = "broken", f"Broken: against {other}, {worst.name} {detail}."
    else:
        largest = max(gap.error for gap in gaps)
        detail = f"over {format_count(len(gaps), 'output')} the largest difference is {largest:.2g}"
        finding, verdict = "rounding", f"Matches {other}: {detail}, which is rounding noise."
    if with_nan := [gap.name for gap in gaps if gap.has_nan]:
        verdict += f" Both sides give NaN in the same places of {', '.join(with_nan)}."
    return Parity(finding, verdict, outputs=tuple(gaps), budget=budget if lossy else None)


def _judge_lossy_outputs(gaps: Sequence[OutputGap], other: str, budget: float | None) -> tuple[bool, str, float]:
    """Judge by the KL where that was measured, and else by 1 - cosine. Also return the reason and the budget."""
    worst = min(gaps, key=lambda gap: (not gap.remark, gap.cosine))
    scored = next((gap for gap in gaps if gap.kl is not None), None)
    if scored is not None and scored.kl is not None and not worst.remark:
        budget = DEFAULT_MAX_KL if budget is None else budget
        detail = f"the KL of {scored.name} from {other} is {scored.kl:.2g}, against a budget of {budget:g}"
        return scored.kl <= budget, detail, budget
    allowed = BUDGETS[COSINE] if budget is None else budget
    digits = max(4, 1 - math.floor(math.log10(max(1 - worst.cosine, 1e-12)))) if allowed < 1e-3 else 4
    detail = (
        worst.remark or f"has a cosine of {worst.cosine:.{digits}f} with {other}, and the budget is {1 - allowed:.12g}"
    )
    return not worst.remark and worst.cosine >= 1 - allowed, f"{worst.name} {detail}", allowed


def note_uncompared_outputs(parity: Parity, missing: Sequence[str], added: Sequence[str]) -> Parity:
    """Note the outputs that only one side has. A `missing` one fails parity, and one that a step `added` does not."""
    verdict = parity.verdict
    finding = parity.finding
    if missing:
        lack = f"only one side gives {', '.join(missing)}, so that could not be compared"
        verdict = f"Incomplete: {lack}. The other outputs: {verdict}" if parity.ok else f"{verdict} Also, {lack}."
        finding = "incomplete" if parity.ok else finding
    if added:
        verdict += f" There is nothing to compare the added {', '.join(added)} with."
    return replace(parity, finding=finding, verdict=verdict)


def add_case_results(parity: Parity, report: CaseReport, finding: Finding, other: str) -> Parity:
    """Add the results of test cases. A failure gives `finding`, and its verdict calls the reference `other`."""
    parity = replace(parity, cases=(*parity.cases, *report.results))
    if report.failed is None:
        return parity
    case = report.results[-1]
    opening = "The graph is broken" if finding == "broken" else "Damaged"
    place = case.description if report.failed is parity.test_case else f"the test case ({case.description})"
    subject = f"against {other}, {case.output}" if case.output else "it"
    verdict = f"{opening}: on {place}, {subject} {case.fault}."
    if parity.ok and report.failed is not parity.test_case:
        verdict += " The samples do not show this."
    return replace(parity, finding=finding, verdict=verdict, test_case=report.failed)


def note_case_count(parity: Parity) -> Parity:
    """Append to a passing verdict how many test cases passed."""
    skipped = [case for case in parity.cases if case.is_skipped]
    if not parity.ok or not parity.cases:
        return parity
    verdict = f"{parity.verdict} It also passes {format_count(len(parity.cases) - len(skipped), 'test case')}"
    return replace(parity, verdict=f"{verdict}; {len(skipped)} more could not be run." if skipped else f"{verdict}.")


def _judge_exact(traces: Sequence[Trace]) -> tuple[Finding, str]:
    if wrong := [trace for trace in traces if not trace.errors.max() <= trace.allowed]:
        return "broken", _describe_broken(wrong, traces)
    largest = max(trace.errors.max() for trace in traces)
    noise = f"over {_format_positions(traces)} the logits differ by at most {largest:.2g}, which is rounding noise"
    divergences = [(trace.divergence, trace.allowed) for trace in traces if trace.divergence]
    if scores := next(filter(None, map(_find_unequal_scores, traces)), None):
        found = f"the graph scores a sequence {scores[1]:.5g} where PyTorch scores it {scores[0]:.5g}"
        return "different search", f"The search differs: {noise}, yet {found}."
    if not divergences:
        same = "tokens and beam scores" if traces[0].scores else "tokens"
        return "rounding", f"Matches PyTorch: the {same} are the same, and {noise}."
    # Each of two candidates may be off by the tolerance, in opposite directions.
    if clear := [divergence for divergence, tolerance in divergences if not divergence.gap <= 2 * tolerance]:
        return "different search", f"The search differs: {noise}, yet {_describe_divergence(clear[0])} is no tie."
    return (
        "near tie",
        f"A near tie, and no fault: {noise}, but {_describe_divergence(divergences[0][0])} is small enough to flip.",
    )


def _find_unequal_scores(trace: Trace) -> tuple[float, float] | None:
    """Return the beam scores of two equal texts, if they differ by more than rounding."""
    if trace.scores is None or trace.divergence:
        return None
    expected, actual = trace.scores
    # A score sums one log-probability for each token, and a length penalty can scale that sum up.
    tolerance = 2 * trace.allowed * max(1, len(trace.expected_text)) * max(1, abs(expected))
    return None if expected == actual or abs(expected - actual) <= tolerance else trace.scores


def _describe_broken(wrong: Sequence[Trace], traces: Sequence[Trace]) -> str:
    worst = max(wrong, key=lambda trace: trace.errors.max())
    size = f"differ from PyTorch's by up to {worst.errors.max():.2g}, where the tolerance is {worst.allowed:.2g}"
    if not np.isfinite(worst.errors.max()):
        size = "are missing or not finite"
    only_cached = all(trace.errors[: trace.prompt_length].max(initial=0) <= trace.allowed for trace in traces)
    first = worst.tokens[int(np.argmin(worst.errors <= worst.allowed))]
    where = f"first after {first!r}" + (", and only once the cache is in use" if only_cached else "")
    return f"The graph is broken: its logits {size}, {where}; {_describe_texts(traces)}."


def _judge_lossy(measured: GenerationComparison, max_kl: float) -> tuple[Finding, str]:
    scored: list[Trace | PassageScores] = [*measured.traces, *measured.passages]
    kl = np.concatenate([each.kl for each in scored])
    agreement = np.concatenate([each.agrees for each in scored]).mean()
    cached = np.concatenate([each.kl[each.prompt_length :] for each in scored])
    positions = format_count(len(kl), "position") + " of random tokens" * (not measured.has_natural_text)
    size = f"the KL from PyTorch is {kl.mean():.2g}"
    if not np.isfinite(kl.mean()):
        size = "logits that are not finite make the KL infinite"
    details = (
        f"over {positions}, {len(cached):,} of them through the cache, {size} against a budget of {max_kl:g}, "
        f"and top-1 agreement is {agreement:.0%}; {_describe_texts(measured.traces)}."
    )
    if not kl.mean() <= max_kl:
        return "damaged", f"Damaged: {details}"
    if measured.passages and cached.size and cached.mean() > _CACHE_BUDGET_FACTOR * max_kl:
        return "damaged", f"Damaged: {details} Through the cache alone the KL is {cached.mean():.2g}."
    return "within budget", f"Within budget: {details}"


def _describe_texts(traces: Sequence[Trace]) -> str:
    divergences = [trace.divergence for trace in traces if trace.divergence]
    if not divergences:
        return "the generated text is the same so far"
    first = min(divergences, key=lambda divergence: divergence.index)
    return f"the text departs at new token {first.index + 1} ({first.actual!r} for PyTorch's {first.expected!r})"


def _describe_divergence(divergence: TextDivergence) -> str:
    return (
        f"at new token {divergence.index + 1} the graph chose {divergence.actual!r} for PyTorch's "
        f"{divergence.expected!r}, and the margin of {divergence.gap:.2g}"
    )


def _format_positions(traces: Sequence[Trace]) -> str:
    return format_count(sum(len(trace.errors) for trace in traces), "position")
