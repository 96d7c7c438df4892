"""From measurements to one sentence: rounding noise, a near tie, or a broken graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbtools.base.wording import format_count
from nbtools.parity.checks import Report
from nbtools.parity.measurements import BUDGETS, COSINE, KL, Divergence, Measured, OutputGap, Trace
from nbtools.parity.result import Finding, Parity

DEFAULT_MAX_KL = BUDGETS[KL]
LEAST_COSINE = 1 - BUDGETS[COSINE]


def judge_traces(measured: Measured, max_kl: float | None) -> Parity:
    """`max_kl` is the budget of a lossy graph. Without one the graph has to be exact."""
    traces = measured.traces
    finding, verdict = _exact(traces) if max_kl is None else _lossy(traces, max_kl)
    if measured.other_search and finding not in ("broken", "damaged"):
        finding, verdict = "different search", f"The search differs: {measured.other_search}."
    if measured.differing_settings and finding not in ("broken", "damaged"):
        names = ", ".join(measured.differing_settings)
        if finding == "different search":
            verdict += f" The cause lies in the generation settings, which differ from the reference's in {names}."
        else:
            verdict += f" The generation config differs from the reference's in {names}, which did not show here."
    return Parity(finding, verdict, traces=traces, test_case=measured.test_case, engine=measured.engine)


def judge_outputs(gaps: Sequence[OutputGap], lossy: bool, other: str) -> Parity:
    finding: Finding
    if lossy:
        worst = min(gaps, key=lambda gap: gap.cosine)
        finding = "within budget" if worst.cosine >= LEAST_COSINE else "damaged"
        detail = worst.remark or f"has a cosine of {worst.cosine:.4f} with {other}, and the budget is {LEAST_COSINE}"
        verdict = f"{finding.capitalize()}: {worst.name} {detail}."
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
    return Parity(finding, verdict, outputs=tuple(gaps))


def with_uncompared(parity: Parity, missing: Sequence[str], added: Sequence[str]) -> Parity:
    """An output that one side owes and does not give is no pass. One that a step has added has no counterpart."""
    verdict, finding = parity.verdict, parity.finding
    if missing:
        lack = f"only one side gives {', '.join(missing)}, so that could not be compared"
        verdict = f"Incomplete: {lack}. The other outputs: {verdict}" if parity.ok else f"{verdict} Also, {lack}."
        finding = "incomplete" if parity.ok else finding
    if added:
        verdict += f" There is nothing to compare the added {', '.join(added)} with."
    return replace(parity, finding=finding, verdict=verdict)


def with_cases(parity: Parity, report: Report, finding: Finding, other: str) -> Parity:
    """Add test cases to the verdict on the samples. `finding` is what a failure means, against the side `other`."""
    parity = replace(parity, cases=(*parity.cases, *report.results))
    if report.failed is None:
        return parity
    case, opening = report.results[-1], "The graph is broken" if finding == "broken" else "Damaged"
    place = case.description if report.failed is parity.test_case else f"the test case ({case.description})"
    subject = f"against {other}, {case.output}" if case.output else "it"
    verdict = f"{opening}: on {place}, {subject} {case.fault}."
    if parity.ok and report.failed is not parity.test_case:
        verdict += " The samples do not show this."
    return replace(parity, finding=finding, verdict=verdict, test_case=report.failed)


def with_case_count(parity: Parity) -> Parity:
    """End a pass with what it rests on."""
    skipped = [case for case in parity.cases if case.is_skipped]
    if not parity.ok or not parity.cases:
        return parity
    verdict = f"{parity.verdict} It also passes {format_count(len(parity.cases) - len(skipped), 'test case')}"
    return replace(parity, verdict=f"{verdict}; {len(skipped)} more could not be run." if skipped else f"{verdict}.")


def _exact(traces: Sequence[Trace]) -> tuple[Finding, str]:
    if wrong := [trace for trace in traces if not trace.errors.max() <= trace.allowed]:
        return "broken", _broken(wrong, traces)
    largest = max(trace.errors.max() for trace in traces)
    noise = f"over {_positions(traces)} the logits differ by at most {largest:.2g}, which is rounding noise"
    partings = [(trace.divergence, trace.allowed) for trace in traces if trace.divergence]
    if scores := next(filter(None, map(_unequal_scores, traces)), None):
        found = f"the graph scores a sequence {scores[1]:.5g} where PyTorch scores it {scores[0]:.5g}"
        return "different search", f"The search differs: {noise}, yet {found}."
    if not partings:
        same = "tokens and beam scores" if traces[0].scores else "tokens"
        return "rounding", f"Matches PyTorch: the {same} are the same, and {noise}."
    # Each of two candidates may be off by the allowed error, in opposite directions.
    if clear := [divergence for divergence, allowed in partings if not divergence.gap <= 2 * allowed]:
        return "different search", f"The search differs: {noise}, yet {_parting(clear[0])} is no tie."
    return "near tie", f"A near tie, and no fault: {noise}, but {_parting(partings[0][0])} is small enough to flip."


def _unequal_scores(trace: Trace) -> tuple[float, float] | None:
    """A score sums a log-probability for each token, and a length penalty can scale that sum up."""
    if trace.scores is None or trace.divergence:
        return None
    expected, actual = trace.scores
    allowed = 2 * trace.allowed * max(1, len(trace.expected_text)) * max(1, abs(expected))
    return None if expected == actual or abs(expected - actual) <= allowed else trace.scores


def _broken(wrong: Sequence[Trace], traces: Sequence[Trace]) -> str:
    worst = max(wrong, key=lambda trace: trace.errors.max())
    size = f"differ from PyTorch's by up to {worst.errors.max():.2g}, where the tolerance is {worst.allowed:.2g}"
    if not np.isfinite(worst.errors.max()):
        size = "are missing or not finite"
    only_cached = all(trace.errors[: trace.prompt_length].max(initial=0) <= trace.allowed for trace in traces)
    first = worst.tokens[int(np.argmin(worst.errors <= worst.allowed))]
    where = f"first after {first!r}" + (", and only once the cache is in use" if only_cached else "")
    return f"The graph is broken: its logits {size}, {where}; {_texts(traces)}."


def _lossy(traces: Sequence[Trace], max_kl: float) -> tuple[Finding, str]:
    kl = np.concatenate([trace.kl for trace in traces]).mean()
    agreement = np.concatenate([trace.agrees for trace in traces]).mean()
    cached = sum(len(trace.kl) - trace.prompt_length for trace in traces)
    size = f"the KL from PyTorch is {kl:.2g}" if np.isfinite(kl) else "logits that are not finite make the KL infinite"
    spec = (
        f"over {_positions(traces)}, {cached} of them through the cache, {size} against a budget of {max_kl:g}, "
        f"and top-1 agreement is {agreement:.0%}; {_texts(traces)}."
    )
    if kl <= max_kl:
        return "within budget", f"Within budget: {spec}"
    return "damaged", f"Damaged: {spec}"


def _texts(traces: Sequence[Trace]) -> str:
    partings = [trace.divergence for trace in traces if trace.divergence]
    if not partings:
        return "the generated text is the same so far"
    first = min(partings, key=lambda divergence: divergence.index)
    return f"the text departs at new token {first.index + 1} ({first.actual!r} for PyTorch's {first.expected!r})"


def _parting(divergence: Divergence) -> str:
    return (
        f"at new token {divergence.index + 1} the graph chose {divergence.actual!r} for PyTorch's "
        f"{divergence.expected!r}, and the margin of {divergence.gap:.2g}"
    )


def _positions(traces: Sequence[Trace]) -> str:
    return format_count(sum(len(trace.errors) for trace in traces), "position")
