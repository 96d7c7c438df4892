"""Verify the export of a model that generates text: each graph, then all together, and then `generate`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import Limit, TextSpec
from nbtools.conversion.plan import BATCH, LENGTH, SOURCE_LENGTH, Case, PartPlan, build_inputs
from nbtools.conversion.tracing.capture import Captured
from nbtools.conversion.verification.checks import (
    FOR_A_FEW_RUNS,
    Check,
    Verification,
    find_untried_sizes,
    list_test_cases,
    run_references,
    verify_graph,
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
    """Verify each graph, their chain and `generate`. Return the checks, and the bundle with its verified limits."""
    oracle, plan, captured, finished = export.oracle, export.plan, export.captured, export.finished
    engine = Engine(export.traced, FOR_A_FEW_RUNS)
    checks: list[Check] = []
    notes: list[str] = []
    has_table = _has_position_table(engine.runner(plan.parts[-1].name), plan.parts[-1], finished.text_spec)
    for name, each in captured.items():
        cases, untried = list_test_cases(each, has_table)
        checks += verify_graph(oracle, run_references(oracle, each.part, cases), engine.runner(name), each, {})
        notes += untried
    if finished is not export.traced:
        engine = Engine(finished, FOR_A_FEW_RUNS)
    if finished.text_spec.encoder_input and len(finished) > 1:
        checks.append(_verify_together(oracle, engine, plan.parts[0], finished.text_spec))
    text = replace(
        finished.text_spec, has_position_table=has_table, verified_limits=_find_verified_limits(captured, has_table)
    )
    generation = verify_generation(oracle, engine, plan.parts[0], text, create_generator)
    return Verification(tuple(checks), tuple(notes)).joined_with(generation), replace(finished, spec=text)


def _find_verified_limits(captured: Mapping[str, Captured], has_table: bool) -> dict[Limit, int]:
    """Find the sizes beyond which the model may take a branch that was not traced. The runtime refuses those."""
    limits: dict[Limit, int] = {}
    # The limits are on tokens. Of an image's size that was too large to try, there is a note.
    for each in (each for each in captured.values() if each.part.inputs[0].role != Role.MEDIA):
        for axis, size in find_untried_sizes(each, has_table).items():
            name = _LIMIT_NAMES.get(axis, "length")
            limits[name] = min(size - 1, limits.get(name, size))
    return limits


def _verify_together(oracle: Oracle, engine: Engine, first: PartPlan, spec: TextSpec) -> Check:
    """Run the finished graphs as generation does, and compare with one whole pass of the model."""
    rows = 3 if spec.encoder_input and spec.encoder_input.is_masked else 2
    case = Case({**first.traced.sizes, BATCH: rows, LENGTH: 4}, padded=True)
    encoder_inputs = build_inputs(first, case)
    token_ids = np.random.default_rng(0).integers(0, spec.vocab_size, (rows, 4))
    expected = oracle.compute_logits(**encoder_inputs, decoder_input_ids=token_ids)
    decoder = Decoder(engine, encode(engine, *encoder_inputs.values()))
    steps = [decoder.step(token_ids[:, decoder.length : end]) for end in (2, 3, 4)]
    error = float(absolute_errors(np.concatenate(steps, axis=1), expected).max())
    tolerance = compute_tolerance(expected)
    if not error <= tolerance:
        raise Error(
            f"Each graph matches PyTorch, but together their logits are off by {error:.2g}, where the tolerance is "
            f"{tolerance:.2g}. The decoder needs more than the encoder's keys and values: try layout='monolith'."
        )
    return Check("all together", case, "logits", error, tolerance)


def _has_position_table(runner: Runner, part: PartPlan, spec: TextSpec) -> bool:
    """Check whether the graph fails beyond the config's number of positions. With RoPE it runs on, as PyTorch does."""
    positions = next((each.name for each in part.inputs if each.role == Role.POSITIONS), None)
    if positions is None or spec.declared_positions is None:
        return spec.declared_positions is not None
    inputs = build_inputs(part, part.traced)
    inputs[positions][:, -1] = spec.declared_positions
    try:
        runner.run(inputs)
    except Error:
        return True
    return False
