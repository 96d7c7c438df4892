"""What verification adds for a model that generates text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import Limit, TextSpec
from nbtools.conversion.plan import BATCH, LENGTH, SOURCE_LENGTH, Case, PartPlan, sample
from nbtools.conversion.tracing.capture import Captured
from nbtools.conversion.verification.checks import (
    FOR_A_FEW_RUNS,
    Check,
    Verification,
    answers_for,
    cases_for,
    find_untried_sizes,
    verify,
)
from nbtools.conversion.verification.generation import verify_generation
from nbtools.conversion.verification.oracle import Oracle
from nbtools.conversion.verification.verifier import TracedExport
from nbtools.data.metrics import absolute_errors, compute_tolerance
from nbtools.generation.generator import GeneratorFactory
from nbtools.runtime.decoder import Decoder, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Runner

_LIMIT_NAMES: dict[str, Limit] = {BATCH: "rows", SOURCE_LENGTH: "source_length"}


def verify_text(export: TracedExport, create_generator: GeneratorFactory) -> tuple[Verification, Bundle]:
    oracle, plan, captured, traced, finished = (
        export.oracle,
        export.plan,
        export.captured,
        export.traced,
        export.finished,
    )
    engine, checks, notes = Engine(traced, FOR_A_FEW_RUNS), list[Check](), list[str]()
    has_table = _has_position_table(engine.runner(plan.parts[-1].name), plan.parts[-1], finished.text_spec)
    for name, each in captured.items():
        cases, untried = cases_for(each, has_table)
        checks += verify(oracle, answers_for(oracle, each.part, cases), engine.runner(name), each, {})
        notes += untried
    if finished is not traced:
        engine = Engine(finished, FOR_A_FEW_RUNS)
    if len(finished) > 1:
        checks.append(_verify_together(oracle, engine, plan.parts[0], finished.text_spec))
    text = replace(
        finished.text_spec, has_position_table=has_table, verified_limits=_find_verified_limits(captured, has_table)
    )
    generation = verify_generation(oracle, engine, plan.parts[0], text, create_generator)
    return Verification(tuple(checks), tuple(notes)).joined_with(generation), replace(finished, spec=text)


def _find_verified_limits(captured: Mapping[str, Captured], has_table: bool) -> dict[Limit, int]:
    """The graph has only the traced side of a branch, so the runtime refuses sizes that may take the other."""
    limits: dict[Limit, int] = {}
    for each in captured.values():
        for axis, size in find_untried_sizes(each, has_table).items():
            name = _LIMIT_NAMES.get(axis, "length")
            limits[name] = min(size - 1, limits.get(name, size))
    return limits


def _verify_together(oracle: Oracle, engine: Engine, first: PartPlan, spec: TextSpec) -> Check:
    """The finished graphs as generation drives them, against one whole pass of the model."""
    rows = 3 if spec.encoder_input and spec.encoder_input.is_masked else 2
    case = Case({**first.traced.sizes, BATCH: rows, LENGTH: 4}, padded=True)
    source = sample(first, case)
    tokens = np.random.default_rng(0).integers(0, spec.vocab_size, (rows, 4))
    expected = oracle.logits(**source, decoder_input_ids=tokens)
    decoding = Decoder(engine, encode(engine, *source.values()))
    steps = [decoding.step(tokens[:, decoding.length : end]) for end in (2, 3, 4)]
    error, allowed = float(absolute_errors(np.concatenate(steps, axis=1), expected).max()), compute_tolerance(expected)
    if not error <= allowed:
        raise Error(
            f"Each part matches PyTorch, but together their logits are off by {error:.2g}, where rounding explains "
            f"{allowed:.2g}. The decoder needs more of the source than its keys and values: try layout='monolith'."
        )
    return Check("all together", case, "logits", error, allowed)


def _has_position_table(runner: Runner, part: PartPlan, spec: TextSpec) -> bool:
    """Whether the graph ends at the config's number of positions. With rotary embeddings it runs on, like PyTorch."""
    positions = next((each.name for each in part.inputs if each.role == Role.POSITIONS), None)
    if positions is None or spec.declared_positions is None:
        return spec.declared_positions is not None
    inputs = sample(part, part.traced)
    inputs[positions][:, -1] = spec.declared_positions
    try:
        runner.run(inputs)
    except Error:
        return True
    return False
