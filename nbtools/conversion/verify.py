"""Compare a graph with the unpatched PyTorch model, at sizes that were not traced."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.display import Displayable
from nbtools.base.errors import Error
from nbtools.base.rounding import allowed_error, errors
from nbtools.bundle.bundle import TextFacts
from nbtools.bundle.roles import Role
from nbtools.conversion.assumptions import breaking_cases
from nbtools.conversion.capture import PATCH_ADVICE, Captured
from nbtools.conversion.plan import LENGTH, PAST, Case, PartPlan, PortPlan
from nbtools.conversion.samples import at_real_tokens, sample
from nbtools.conversion.whereabouts import following, place
from nbtools.conversion.wrapper import FlatModel
from nbtools.graph.provenance import module_of, source_of
from nbtools.runtime.runner import Runner

_LONGEST_FILL = 16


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


def verify(model: Any, runner: Runner, captured: Captured, vocab_size: int) -> Iterator[Check]:
    part = captured.part
    oracle = FlatModel(model, part)
    for case in (*part.checks, *breaking_cases(captured.assumptions, part)):
        with following(model, "running PyTorch", f"The model itself cannot run at {case}."):
            inputs = {**sample(part, case, vocab_size), **_real_cache(oracle, case, vocab_size)}
            expected = oracle.run(inputs)
        progress.report(f"the {part.name} at {case}")
        try:
            actual = runner.run(inputs)
        except Error as error:
            raise _failure(captured, case, str(error)) from error
        checks = [_check(part, case, each, actual[each.name], expected[each.name]) for each in part.outputs]
        if failed := [check for check in checks if not check.error <= check.allowed]:
            raise _failure(captured, case, _first_departure(failed, runner.model.graph))
        yield max(checks, key=lambda check: check.error / (check.allowed or 1))


def has_position_table(runner: Runner, part: PartPlan, facts: TextFacts) -> bool:
    """Whether the graph ends at the config's number of positions. With rotary embeddings it runs on, like PyTorch."""
    positions = next((each.name for each in part.inputs if each.port.role == Role.POSITIONS), None)
    if positions is None or facts.declared_positions is None:
        return facts.declared_positions is not None
    inputs = sample(part, part.traced, facts.vocab_size)
    inputs[positions][:, -1] = facts.declared_positions
    try:
        runner.run(inputs)
    except Error:
        return True
    return False


def _real_cache(oracle: FlatModel, case: Case, vocab_size: int) -> dict[str, np.ndarray]:
    """Keys and values that the model made, repeated to the length. Random ones upset it, and magnify rounding."""
    if not (past := case.sizes.get(PAST)):
        return {}
    part = oracle.part
    made = oracle.run(sample(part, Case({**case.sizes, LENGTH: min(past, _LONGEST_FILL), PAST: 0}), vocab_size))
    entries = {each.port.slot: made[each.name] for each in part.outputs if each.port.role == Role.PRESENT}
    repeated = np.arange(past) % _LONGEST_FILL
    return {each.name: entries[each.port.slot].take(repeated, 2) for each in part.inputs if each.port.role == Role.PAST}


def _check(part: PartPlan, case: Case, output: PortPlan, actual: np.ndarray, expected: np.ndarray) -> Check:
    if actual.shape != expected.shape or (np.isnan(actual).any() and not np.isnan(expected).any()):
        return Check(part.name, case, output.name, np.inf, 0.0)
    actual, expected = at_real_tokens(actual, output, case), at_real_tokens(expected, output, case)
    return Check(part.name, case, output.name, float(errors(actual, expected).max()), allowed_error(expected))


def _first_departure(failed: list[Check], graph: ir.Graph) -> str:
    by_output = {check.output: check for check in failed}
    node, check = next((node, by_output[out.name]) for node in graph for out in node.outputs if out.name in by_output)
    fault = f"is off by {check.error:.2g}, where rounding explains {check.allowed:.2g}"
    if check.error == np.inf:
        fault = "has the wrong shape, or is not finite"
    return f"{check.output} {fault}. The fault lies at or before {place(module_of(node), source_of(node))}."


def _failure(captured: Captured, case: Case, finding: str) -> Error:
    broken = [each for each in captured.assumptions if each.source and not each.holds(case)]
    # Library code asks in many places whether a size is 1, to no effect; the model's own conditions say more.
    broken.sort(key=lambda each: each.source.startswith("transformers/") and "/models/" not in each.source)
    cause = f" Tracing assumed {broken[0]}, which does not hold here." if broken else ""
    return Error(f"The {captured.part.name} does not match PyTorch at {case}: {finding}{cause} {PATCH_ADVICE}")
