"""The inputs of the file, as `convert_generation` named them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.surgery.builder import (
    FLOAT,
    Dims,
    Symbol,
    branch,
    constant,
    graph_input,
    op,
    section,
    site,
)
from nbtools.surgery.in_graph.search_op.plan import Plan
from nbtools.surgery.in_graph.tensors import fresh_seed, size

INT32 = ir.DataType.INT32
SEEDS = 2**31 - 1
"""The modulus of the operator's generator, which takes 0 for 1."""

_FRESH_BITS = 30
_BATCH, _LENGTH = "batch_size", "sequence_length"


@dataclass(frozen=True)
class Given:
    """What the file was given, with the defaults filled in."""

    source: Symbol
    """Token ids or audio features."""
    numbers: dict[str, Symbol]
    """`max_length` and its like, each of shape [1]."""
    mask: Symbol | None
    prompt: Symbol | None
    """Whisper's."""
    width: Symbol
    """How many tokens of each sequence are not generated."""
    allowed: Symbol | None
    allowed_first: Symbol | None
    present: Symbol | None
    seed: Symbol | None
    is_mask_derived: Symbol | None
    """Whether `mask` was read off the pad tokens. `None` if it never is."""


@section("inputs")
def declare(plan: Plan, features: Dims) -> Given:
    """`features` is the shape of one recording, for Whisper."""
    form, variant, per_row = plan.contracts.form, plan.variant, (_BATCH, plan.vocab_size)
    if form == "whisper":
        source = _input("input_features", FLOAT, [_BATCH, *features])
    else:
        source = _input("input_ids", INT32, [_BATCH, _LENGTH])
    counts = ["max_length", "min_length", *["num_beams", "num_return_sequences"] * plan.has_beams]
    penalties = [*["length_penalty"] * plan.has_beams, "repetition_penalty"]
    numbers = {name: _input(name, INT32 if name in counts else FLOAT, [1]) for name in (*counts, *penalties)}
    allowed = _input("vocab_mask", INT32, [plan.vocab_size]) if variant.vocab_mask else None
    allowed_first = _input("prefix_vocab_mask", INT32, per_row) if variant.prefix_vocab_mask else None
    mask, is_mask_derived = (None, None) if form == "whisper" else _mask(plan, source)
    present = _input("presence_mask", INT32, per_row) if variant.presence_mask else None
    seed = _seed(variant.seed) if plan.operator == "Sampling" else None
    prompt = _prompt(plan, source) if form == "whisper" else None

    allowed = _without(allowed, plan.settings.banned, plan.vocab_size)
    allowed_first = _without(allowed_first, set(plan.settings.begin_suppress_tokens), plan.vocab_size)
    if allowed_first is not None:
        allowed_first = op.Expand(allowed_first, op.Concat(size(source, [0]), [plan.vocab_size], axis=0))
    width = constant([1]) if form == "t5" else size(source if prompt is None else prompt, [1])
    return Given(source, numbers, mask, prompt, width, allowed, allowed_first, present, seed, is_mask_derived)


def _input(name: str, dtype: ir.DataType, dims: Dims, default: Any = None) -> Symbol:
    site().taken.discard(name)
    return graph_input(name, dtype, dims, default)


def _mask(plan: Plan, ids: Symbol) -> tuple[Symbol, Symbol | None]:
    """The mask, and whether it was derived from the ids."""
    if plan.variant.custom_attention_mask:
        return (_input("attention_mask", INT32, [_BATCH, _LENGTH]) > 0).to(INT32), None
    is_real = ~op.Equal(ids, -1 if plan.padding is None else plan.padding)
    # A row of nothing but pad tokens is a prompt all the same: GPT-2 starts a text from its end token.
    is_last = op.Equal(op.CumSum(op.Expand(constant(1), op.Shape(ids)), 1), size(ids, [1]))
    derived = (is_real | (is_last & op.Equal(op.ReduceSum(is_real.to(INT32), [1]), 0))).to(INT32)
    if plan.variant.custom_attention_mask is False:
        return derived, constant(True)
    given = _input("attention_mask", INT32, ["mask_rows", "mask_length"], np.zeros((0, 0)))
    is_given = op.Size(given) > 0
    return branch(is_given, lambda: (given > 0).to(INT32), derived), ~is_given


def _seed(choice: bool | int | None) -> Symbol:
    """Left alone, the operator draws the same text on every run."""
    fresh = fresh_seed(_FRESH_BITS, INT32) + constant([1], INT32)
    if choice is False:
        return fresh
    given = _input("seed", INT32, [1], None if choice is True else [-1 if choice is None else choice])
    return op.Where(given < 0, fresh, op.Where(op.Equal(given, 0), SEEDS - 1, given))


def _prompt(plan: Plan, features: Symbol) -> Symbol:
    given = _input("decoder_input_ids", INT32, ["prompt_rows", "prompt_length"], [plan.prompt])
    return op.Expand(given, op.Concat(size(features, [0]), [1], axis=0))


def _without(mask: Symbol | None, tokens: set[int], vocab_size: int) -> Symbol | None:
    if not tokens:
        return mask
    kept = constant(~np.isin(np.arange(vocab_size), list(tokens)), INT32)
    return kept if mask is None else mask * kept
