"""Compare a graph with the unpatched PyTorch model, at sizes that were not traced."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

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
from nbtools.conversion.oracle import Oracle
from nbtools.conversion.plan import BATCH, LENGTH, TOTAL, Case, PartPlan, Plan, PortPlan
from nbtools.conversion.samples import at_real_tokens, sample
from nbtools.conversion.whereabouts import place
from nbtools.graph.provenance import module_of, source_of
from nbtools.runtime.decoding import Decoding, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Runner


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
    """What was too large to try."""


def cases_for(captured: Captured, has_table: bool) -> tuple[list[Case], list[str]]:
    """The sizes to try, and a note for each that is too large. With no position table a graph runs at any length."""
    part = captured.part
    part = part if has_table else replace(part, longest={axis: n for axis, n in part.longest.items() if axis != TOTAL})
    wanted = [("", case) for case in part.checks]
    wanted += [(f" Tracing assumed {each}.", case) for each, case in breaking_cases(captured.assumptions, part)]
    notes = [
        f"Not verified at {case}, which is too large to try.{why}" for why, case in wanted if not case.is_affordable
    ]
    return [case for _, case in wanted if case.is_affordable], notes


def verify(oracle: Oracle, runner: Runner, captured: Captured, cases: list[Case]) -> Iterator[Check]:
    part = captured.part
    for case in cases:
        inputs, expected = oracle.answer(part, case)
        progress.report(f"the {part.name} at {case}")
        try:
            actual = runner.run(inputs)
        except Error as error:
            raise _failure(captured, case, str(error)) from error
        checks = [_check(part, case, each, actual[each.name], expected[each.name]) for each in part.outputs]
        if failed := [check for check in checks if not check.error <= check.allowed]:
            raise _failure(captured, case, _first_departure(failed, runner.model.graph))
        yield max(checks, key=lambda check: check.error / (check.allowed or 1))


def verify_together(oracle: Oracle, engine: Engine, plan: Plan) -> Check:
    """The finished graphs as generation drives them, against one whole pass of the model."""
    first = plan.parts[0]
    case = Case({**first.traced.sizes, BATCH: 3, LENGTH: 4}, padded=True)
    source = sample(first, case)
    tokens = np.random.default_rng(0).integers(0, plan.text.vocab_size, (3, 4))
    expected = oracle.logits(**source, decoder_input_ids=tokens)
    decoding = Decoding(engine, encode(engine, *source.values()))
    steps = [decoding.step(tokens[:, decoding.length : end]) for end in (2, 3, 4)]
    error, allowed = float(errors(np.concatenate(steps, axis=1), expected).max()), allowed_error(expected)
    if not error <= allowed:
        raise Error(
            f"Each part matches PyTorch, but together their logits are off by {error:.2g}, where rounding explains "
            f"{allowed:.2g}. The decoder needs more of the source than its keys and values: try layout='monolith'."
        )
    return Check("all together", case, "logits", error, allowed)


def has_position_table(runner: Runner, part: PartPlan, facts: TextFacts) -> bool:
    """Whether the graph ends at the config's number of positions. With rotary embeddings it runs on, like PyTorch."""
    positions = next((each.name for each in part.inputs if each.port.role == Role.POSITIONS), None)
    if positions is None or facts.declared_positions is None:
        return facts.declared_positions is not None
    inputs = sample(part, part.traced)
    inputs[positions][:, -1] = facts.declared_positions
    try:
        runner.run(inputs)
    except Error:
        return True
    return False


def _check(part: PartPlan, case: Case, output: PortPlan, actual: np.ndarray, expected: np.ndarray) -> Check:
    if actual.shape != expected.shape or (np.isnan(actual).any() and not np.isnan(expected).any()):
        return Check(part.name, case, output.name, np.inf, 0.0)
    actual, expected = at_real_tokens(actual, output, part, case), at_real_tokens(expected, output, part, case)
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
