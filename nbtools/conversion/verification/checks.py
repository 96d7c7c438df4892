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
from nbtools.conversion.plan import TOTAL, Case, PartPlan, PortPlan, at_real_tokens
from nbtools.conversion.precision import is_in_doubt
from nbtools.conversion.source_location import place
from nbtools.conversion.tracing.assumptions import breaking_cases
from nbtools.conversion.tracing.capture import PATCH_ADVICE, Captured
from nbtools.conversion.verification.oracle import Oracle
from nbtools.data.metrics import absolute_errors, compute_tolerance, is_narrow
from nbtools.graph.provenance import module_of, source_of
from nbtools.runtime.runner import Runner, RuntimeOptions

FOR_A_FEW_RUNS = RuntimeOptions(packs_weights=False)
"""ONNX Runtime then reads the weights where they are, and holds no copy of them."""


class Mismatch(Error):
    def __init__(self, message: str, part: str, case: Case) -> None:
        super().__init__(message)
        self.part, self.case = part, case


class Answer(NamedTuple):
    case: Case
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]


@dataclass(frozen=True)
class Check:
    """One case, by the output that came closest to its bound."""

    part: str
    case: Case
    output: str
    error: float
    allowed: float


@dataclass(frozen=True, repr=False)
class Verification(Displayable):
    checks: tuple[Check, ...]
    notes: tuple[str, ...]
    """What was too large to try, or could not be compared."""

    def joined_with(self, other: Verification) -> Verification:
        return Verification((*self.checks, *other.checks), (*self.notes, *other.notes))


def cases_for(captured: Captured, has_table: bool) -> tuple[list[Case], list[str]]:
    """The sizes to try, and a note for each that is too large. With no position table a graph runs at any length."""
    part = _with_true_limits(captured.part, has_table)
    wanted = [("", case) for case in part.checks]
    wanted += [(f" Tracing assumed {each}.", case) for each, case in breaking_cases(captured.assumptions, part)]
    wanted += [("", case) for case in part.large_checks]
    notes = [
        f"Not verified at {case}, which is too large to try.{why}" for why, case in wanted if not part.affords(case)
    ]
    return list({str(case): case for _, case in wanted if part.affords(case)}.values()), notes


def find_untried_sizes(captured: Captured, has_table: bool) -> dict[str, int]:
    """For each axis, the smallest size that breaks an assumption of the trace and is too large to try."""
    part, found = _with_true_limits(captured.part, has_table), dict[str, int]()
    for _, case in breaking_cases(captured.assumptions, part):
        if not part.affords(case):
            axis = max(case.sizes, key=case.size)
            found[axis] = min(case.size(axis), found.get(axis, case.size(axis)))
    return found


def _with_true_limits(part: PartPlan, has_table: bool) -> PartPlan:
    return part if has_table else replace(part, longest={axis: n for axis, n in part.longest.items() if axis != TOTAL})


def answers_for(oracle: Oracle, part: PartPlan, cases: list[Case]) -> Iterator[Answer]:
    """Where the axes were only guessed, a size that PyTorch refuses too is no fault of the graph."""
    for case in cases:
        try:
            yield Answer(case, *oracle.answer(part, case))
        except Error:
            if not part.is_guessed or case == part.checks[0]:
                raise


def verify(
    oracle: Oracle, answers: Iterable[Answer], runner: Runner, captured: Captured, floors: Mapping[str, float]
) -> Iterator[Check]:
    part = captured.part
    for answer in answers:
        case, inputs, expected = answer
        progress.report(f"the {part.name} at {case}")
        try:
            actual = runner.run(inputs)
        except Error as error:
            raise _failure(captured, case, str(error)) from error
        checks = [_check(part, answer, each, actual[each.name], floors) for each in part.outputs]
        if any(is_in_doubt(check.error, check.allowed) for check in checks):
            real = {each.name: at_real_tokens(expected[each.name], each, part, case) for each in part.outputs}
            own = oracle.rounding(part, case, inputs, real)
            checks = [_check(part, answer, each, actual[each.name], floors, own) for each in part.outputs]
        if failed := [check for check in checks if not check.error <= check.allowed]:
            raise _failure(captured, case, _first_departure(failed, runner.model.graph))
        yield max(checks, key=lambda check: check.error / (check.allowed or 1))


def pooled_rounding(answers: Iterable[Answer]) -> dict[str, float]:
    """One score near zero says nothing of the sums that made it. All the samples together do."""
    pools: dict[str, list[np.ndarray]] = {}
    for name, array in (pair for answer in answers for pair in answer.outputs.items()):
        if is_narrow(array):
            pools.setdefault(name, []).append(array.ravel())
    return {name: compute_tolerance(np.concatenate(pool)) for name, pool in pools.items()}


def is_wrong_at(case: Case, oracle: Oracle, runner: Runner, captured: Captured) -> bool:
    try:
        answers = list(answers_for(oracle, captured.part, [*cases_for(captured, has_table=True)[0], case]))
        list(verify(oracle, answers[-1:], runner, captured, pooled_rounding(answers)))
    except Error as error:
        return isinstance(error, Mismatch)
    return False


def _check(part: PartPlan, answer: Answer, output: PortPlan, actual: np.ndarray, *floors: Mapping[str, float]) -> Check:
    case, expected = answer.case, answer.outputs[output.name]
    if actual.shape != expected.shape or (np.isnan(actual).any() and not np.isnan(expected).any()):
        return Check(part.name, case, output.name, np.inf, 0.0)
    actual, expected = at_real_tokens(actual, output, part, case), at_real_tokens(expected, output, part, case)
    allowed = max(compute_tolerance(expected), *(each.get(output.name, 0) for each in floors))
    return Check(part.name, case, output.name, float(absolute_errors(actual, expected).max(initial=0)), allowed)


def _first_departure(failed: list[Check], graph: ir.Graph) -> str:
    by_output = {check.output: check for check in failed}
    node, check = next((node, by_output[out.name]) for node in graph for out in node.outputs if out.name in by_output)
    fault = f"is off by {check.error:.2g}, where rounding explains {check.allowed:.2g}"
    if check.error == np.inf:
        fault = "has the wrong shape, or is not finite"
    return f"{check.output} {fault}. The fault lies at or before {place(module_of(node), source_of(node))}."


def _failure(captured: Captured, case: Case, finding: str) -> Mismatch:
    broken = [each for each in captured.assumptions if each.source and not each.holds(case)]
    # Library code asks in many places whether a size is 1, to no effect; the model's own conditions say more.
    broken.sort(key=lambda each: each.source.startswith("transformers/") and "/models/" not in each.source)
    cause = f" Tracing assumed {broken[0]}, which does not hold here." if broken else ""
    name = captured.part.name
    return Mismatch(f"The {name} does not match PyTorch at {case}: {finding}{cause} {PATCH_ADVICE}", name, case)
