"""Compare a graph with the unpatched PyTorch model, at sizes that were not traced."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.display import Displayable
from nbtools.base.errors import Error
from nbtools.conversion.plan import TOTAL, Case, PartPlan, PortPlan, drop_padding
from nbtools.conversion.source_location import format_location
from nbtools.conversion.tracing.assumptions import find_breaking_cases
from nbtools.conversion.tracing.capture import PATCH_ADVICE, Captured
from nbtools.conversion.verification.oracle import Oracle
from nbtools.data.metrics import absolute_errors, compute_tolerance, is_narrow, needs_float64_check
from nbtools.graph.provenance import module_of, source_of
from nbtools.runtime.runner import Runner, RuntimeFailure, RuntimeOptions

FOR_A_FEW_RUNS = RuntimeOptions(packs_weights=False)
"""Verification runs a graph only a few times, so ONNX Runtime reads the weights in place instead of prepacking them."""


class GraphMismatch(Error):
    """The graph `part` differs from PyTorch, or fails to run, at the sizes of `case`."""

    def __init__(self, message: str, part: str, case: Case) -> None:
        super().__init__(message)
        self.part, self.case = part, case


class ReferenceRun(NamedTuple):
    """The inputs of one test case, and PyTorch's outputs for them."""

    case: Case
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]


@dataclass(frozen=True)
class Check:
    """The result of one test case, given by the output that came closest to its tolerance."""

    part: str
    case: Case
    output: str
    error: float
    allowed: float


@dataclass(frozen=True, repr=False)
class Verification(Displayable):
    """The result of the verify stage: the checks that passed."""

    checks: tuple[Check, ...]
    notes: tuple[str, ...]
    """What was too large to try, or could not be compared."""

    def joined_with(self, other: Verification) -> Verification:
        return Verification((*self.checks, *other.checks), (*self.notes, *other.notes))


def find_worst_check(checks: Iterable[Check]) -> Check:
    """Find the check whose error is largest in relation to its tolerance."""
    return max(checks, key=lambda check: check.error / (check.allowed or 1))


def list_test_cases(captured: Captured, has_table: bool) -> tuple[list[Case], list[str]]:
    """List the test cases for a graph, and a note for each that is too large to run.

    `has_table` says whether the model has a table of position embeddings. Without one it runs at any length.
    """
    part = _drop_unenforced_limit(captured.part, has_table)
    wanted = [("", case) for case in part.checks]
    wanted += [(f" Tracing assumed {each}.", case) for each, case in find_breaking_cases(captured.assumptions, part)]
    wanted += [("", case) for case in part.large_checks]
    notes = [
        f"Not verified at {case}, which is too large to try.{why}" for why, case in wanted if not part.affords(case)
    ]
    return list({str(case): case for _, case in wanted if part.affords(case)}.values()), notes


def find_untried_sizes(captured: Captured, has_table: bool) -> dict[str, int]:
    """Find, for each axis, the smallest size that breaks an assumption of the trace and is too large to test."""
    part = _drop_unenforced_limit(captured.part, has_table)
    found: dict[str, int] = {}
    for _, case in find_breaking_cases(captured.assumptions, part):
        if not part.affords(case):
            axis = max(case.sizes, key=case.size)
            found[axis] = min(case.size(axis), found.get(axis, case.size(axis)))
    return found


def _drop_unenforced_limit(part: PartPlan, has_table: bool) -> PartPlan:
    """Drop the limit on the total length unless a position table enforces it."""
    return part if has_table else replace(part, longest={axis: n for axis, n in part.longest.items() if axis != TOTAL})


def run_references(oracle: Oracle, part: PartPlan, cases: list[Case]) -> Iterator[ReferenceRun]:
    """Run PyTorch on each case. If the axes were found by probing, skip the sizes that the model itself refuses."""
    for case in cases:
        try:
            yield ReferenceRun(case, *oracle.run_case(part, case))
        except Error:
            if not part.is_guessed or case == part.checks[0]:
                raise


def verify_graph(
    oracle: Oracle,
    references: Iterable[ReferenceRun],
    runner: Runner,
    captured: Captured,
    min_tolerances: Mapping[str, float],
) -> Iterator[Check]:
    """Run the graph on each reference's inputs, and yield its check. Raise `GraphMismatch` at the first that fails."""
    part = captured.part
    for reference in references:
        case, inputs, expected = reference
        progress.report(f"the {part.name} at {case}")
        try:
            actual = runner.run(inputs)
        except Error as error:
            finding = error.finding if isinstance(error, RuntimeFailure) else str(error)
            raise _explain_mismatch(captured, case, finding) from error
        checks = [_compare_output(part, reference, each, actual[each.name], min_tolerances) for each in part.outputs]
        if any(needs_float64_check(check.error, check.allowed) for check in checks):
            real = {each.name: drop_padding(expected[each.name], each, part, case) for each in part.outputs}
            own = oracle.measure_rounding(part, case, inputs, real)
            checks = [
                _compare_output(part, reference, each, actual[each.name], min_tolerances, own) for each in part.outputs
            ]
        if failed := [check for check in checks if not check.error <= check.allowed]:
            raise _explain_mismatch(captured, case, _describe_first_failure(failed, runner.model.graph))
        yield find_worst_check(checks)


def compute_pooled_tolerances(references: Iterable[ReferenceRun]) -> dict[str, float]:
    """Compute a tolerance for each narrow output, such as a single score, from all test cases together.

    One score near zero does not show how large the sums behind it were, and so how much rounding to expect.
    """
    pools: dict[str, list[np.ndarray]] = {}
    for name, array in (pair for reference in references for pair in reference.outputs.items()):
        if is_narrow(array):
            pools.setdefault(name, []).append(array.ravel())
    return {name: compute_tolerance(np.concatenate(pool)) for name, pool in pools.items()}


def fails_at(case: Case, oracle: Oracle, runner: Runner, captured: Captured) -> bool:
    """Check whether the graph differs from PyTorch at one test case."""
    try:
        references = list(run_references(oracle, captured.part, [*list_test_cases(captured, has_table=True)[0], case]))
        list(verify_graph(oracle, references[-1:], runner, captured, compute_pooled_tolerances(references)))
    except Error as error:
        return isinstance(error, GraphMismatch)
    return False


def _compare_output(
    part: PartPlan, reference: ReferenceRun, output: PortPlan, actual: np.ndarray, *min_tolerances: Mapping[str, float]
) -> Check:
    """Compare one output at its unpadded positions, with the largest of the usual tolerance and the given ones."""
    case, expected = reference.case, reference.outputs[output.name]
    if actual.shape != expected.shape or (np.isnan(actual).any() and not np.isnan(expected).any()):
        return Check(part.name, case, output.name, np.inf, 0.0)
    actual, expected = drop_padding(actual, output, part, case), drop_padding(expected, output, part, case)
    tolerance = max(compute_tolerance(expected), *(each.get(output.name, 0) for each in min_tolerances))
    return Check(part.name, case, output.name, float(absolute_errors(actual, expected).max(initial=0)), tolerance)


def _describe_first_failure(failed: list[Check], graph: ir.Graph) -> str:
    """Describe the failed output that the graph computes first, with its module and source line."""
    by_output = {check.output: check for check in failed}
    node, check = next((node, by_output[out.name]) for node in graph for out in node.outputs if out.name in by_output)
    fault = f"is off by {check.error:.2g}, where the tolerance is {check.allowed:.2g}"
    if check.error == np.inf:
        fault = "has the wrong shape, or is not finite"
    return f"{check.output} {fault}. The fault lies at or before {format_location(module_of(node), source_of(node))}."


def _explain_mismatch(captured: Captured, case: Case, finding: str) -> GraphMismatch:
    """Build the error for a failed test case, and name an assumption of the trace that the case breaks, if any."""
    broken = [each for each in captured.assumptions if each.source and not each.holds(case)]
    # transformers' shared code often checks whether a size is 1, to no effect. Prefer a condition of the model's own.
    broken.sort(key=lambda each: each.source.startswith("transformers/") and "/models/" not in each.source)
    cause = f" Tracing assumed {broken[0]}, which does not hold here." if broken else ""
    name = captured.part.name
    return GraphMismatch(f"The {name} does not match PyTorch at {case}: {finding}{cause} {PATCH_ADVICE}", name, case)
