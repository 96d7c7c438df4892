"""The inputs of a `generation_op` file, named as `convert_generation` names them, and the checks on them.

The checks catch inputs that would crash an operator, or for which it would silently return nonsense.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.surgery.builder import FLOAT, INT64, Dims, Symbol, branch, constant, graph_input, op, section, site
from nbtools.surgery.in_graph import guards
from nbtools.surgery.in_graph.guards import Rules
from nbtools.surgery.in_graph.hooks import PLACEHOLDER
from nbtools.surgery.in_graph.search_op.contract import INT32
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan
from nbtools.surgery.in_graph.tensors import draw_seed, size, slice_axis

SEED_MODULUS = 2**31 - 1
"""The modulus of the operator's random number generator, which treats a seed of 0 as 1."""

_SEED_BITS = 30
_BATCH, _LENGTH = "batch_size", "sequence_length"
_LARGEST_LENGTH_DIVISOR = 1e30


@dataclass(frozen=True)
class OperatorInputs:
    """The inputs of the file, with their defaults filled in. Those that the file lacks are `None`.

    Attributes:
        main_input: `input_ids`, or `input_features`.
        settings: `max_length` and the other numbers, by name. Each has the shape [1].
        attention_mask: The mask of `input_ids`, as given or as derived from the pad tokens.
        is_mask_derived: Whether `attention_mask` was derived in this run. `None` if it never is.
        decoder_prompt: `decoder_input_ids`, with a row for each input, for a model that reads features.
        prompt_length: How many tokens of each sequence are not generated.
        vocab_mask: 0 for each token that is banned, by the input or by the settings.
        prefix_vocab_mask: The same for the first new token of each row.
        presence_mask: 1 for each token that `presence_penalty` applies to.
        seed: The seed to give to `Sampling`.
    """

    main_input: Symbol
    settings: dict[str, Symbol]
    attention_mask: Symbol | None
    is_mask_derived: Symbol | None
    decoder_prompt: Symbol | None
    prompt_length: Symbol
    vocab_mask: Symbol | None
    prefix_vocab_mask: Symbol | None
    presence_mask: Symbol | None
    seed: Symbol | None


@section("inputs")
def declare_inputs(plan: OperatorPlan, feature_shape: Dims) -> OperatorInputs:
    """Add the file's inputs. `feature_shape` is that of one row, for a model that reads features."""
    variant, reads_features = plan.variant, plan.model_type.reads_features
    per_row = (_BATCH, plan.vocab_size)
    if reads_features:
        main = _declare("input_features", FLOAT, [_BATCH, *feature_shape])
    else:
        main = _declare("input_ids", INT32, [_BATCH, _LENGTH])
    counts = ["max_length", "min_length", *["num_beams", "num_return_sequences"] * plan.has_beams]
    penalties = [*["length_penalty"] * plan.has_beams, "repetition_penalty"]
    settings = {name: _declare(name, INT32 if name in counts else FLOAT, [1]) for name in (*counts, *penalties)}
    vocab_mask = _declare("vocab_mask", INT32, [plan.vocab_size]) if variant.vocab_mask else None
    prefix_mask = _declare("prefix_vocab_mask", INT32, per_row) if variant.prefix_vocab_mask else None
    mask, is_mask_derived = (None, None) if reads_features else _declare_attention_mask(plan, main)
    presence_mask = _declare("presence_mask", INT32, per_row) if variant.presence_mask else None
    seed = _declare_seed(variant.seed) if plan.operator == "Sampling" else None
    prompt = _declare_decoder_prompt(plan, main) if reads_features else None

    vocab_mask = _ban_tokens(vocab_mask, plan.settings.banned, plan.vocab_size)
    prefix_mask = _ban_tokens(prefix_mask, set(plan.settings.begin_suppress_tokens), plan.vocab_size)
    if prefix_mask is not None:
        prefix_mask = op.Expand(prefix_mask, op.Concat(size(main, [0]), [plan.vocab_size], axis=0))
    if prompt is not None:
        length = size(prompt, [1])
    else:
        length = constant([1]) if plan.model_type.has_encoder else size(main, [1])
    return OperatorInputs(
        main, settings, mask, is_mask_derived, prompt, length, vocab_mask, prefix_mask, presence_mask, seed
    )


def _declare(name: str, dtype: ir.DataType, dims: Dims, default: Any = None) -> Symbol:
    """Add an input with exactly this name, even if the name is reserved for a subgraph's input too."""
    site().taken.discard(name)
    return graph_input(name, dtype, dims, default)


def _declare_attention_mask(plan: OperatorPlan, input_ids: Symbol) -> tuple[Symbol, Symbol | None]:
    """Return the mask, and whether it was derived from the pad tokens in `input_ids`."""
    if plan.variant.custom_attention_mask:
        return (_declare("attention_mask", INT32, [_BATCH, _LENGTH]) > 0).to(INT32), None
    is_real = ~op.Equal(input_ids, -1 if plan.pad_token_id is None else plan.pad_token_id)
    # A row of nothing but pad tokens is a prompt all the same: GPT-2 starts a text from its end token.
    is_last = op.Equal(op.CumSum(op.Expand(constant(1), op.Shape(input_ids)), 1), size(input_ids, [1]))
    derived = (is_real | (is_last & op.Equal(op.ReduceSum(is_real.to(INT32), [1]), 0))).to(INT32)
    if plan.variant.custom_attention_mask is False:
        return derived, constant(True)
    given = _declare("attention_mask", INT32, ["mask_rows", "mask_length"], np.zeros((0, 0)))
    is_given = op.Size(given) > 0
    return branch(is_given, lambda: (given > 0).to(INT32), derived), ~is_given


def _declare_seed(setting: bool | int | None) -> Symbol:
    """Return the given seed, or a random one. Without a seed, the operator would draw the same text on every run."""
    random_seed = draw_seed(_SEED_BITS, INT32) + constant([1], INT32)
    if setting is False:
        return random_seed
    given = _declare("seed", INT32, [1], None if setting is True else [-1 if setting is None else setting])
    return op.Where(given < 0, random_seed, op.Where(op.Equal(given, 0), SEED_MODULUS - 1, given))


def _declare_decoder_prompt(plan: OperatorPlan, features: Symbol) -> Symbol:
    given = _declare("decoder_input_ids", INT32, ["prompt_rows", "prompt_length"], [plan.decoder_prompt])
    return op.Expand(given, op.Concat(size(features, [0]), [1], axis=0))


def _ban_tokens(mask: Symbol | None, token_ids: set[int], vocab_size: int) -> Symbol | None:
    if not token_ids:
        return mask
    allowed = constant(~np.isin(np.arange(vocab_size), list(token_ids)), INT32)
    return allowed if mask is None else mask * allowed


@section("checks")
def validate_inputs(plan: OperatorPlan, inputs: OperatorInputs, graphs: Bundle) -> Symbol:
    """Add the checks, and return a copy of `max_length` that depends on them, so that the operator waits for them."""
    rules = [
        *_require_valid_prompts(plan, inputs),
        *_require_valid_masks(plan, inputs),
        *_require_valid_settings(plan, inputs),
    ]
    if inputs.attention_mask is not None:
        rules += guards.require_short_right_padding(inputs.attention_mask, graphs)
    return guards.enforce_rules(inputs.settings["max_length"], rules)


def _require_valid_prompts(plan: OperatorPlan, inputs: OperatorInputs) -> Rules:
    main, prompt, spec = inputs.main_input, inputs.decoder_prompt, plan.spec
    if prompt is None:
        vocab_size = (spec.encoder_input and spec.encoder_input.vocab_size) or spec.vocab_size
        yield from guards.require_valid_input("input_ids", main, vocab_size)
        return
    lowest_id = PLACEHOLDER if plan.has_placeholder else 0
    yield from guards.require_valid_input("input_features", main, None)
    yield from guards.require_valid_input("decoder_input_ids", prompt, spec.vocab_size, lowest_id)
    yield "decoder_input_ids must start with ids of the vocabulary", slice_axis(prompt, 0, 1) < 0
    yield "decoder_input_ids needs one row, or one for each recording", size(prompt, 0) > size(main, 0)


def _require_valid_masks(plan: OperatorPlan, inputs: OperatorInputs) -> Rules:
    mask = inputs.attention_mask
    if mask is not None:
        yield from guards.require_valid_mask("input_ids", mask, inputs.main_input)
    if mask is not None and inputs.is_mask_derived is not None and plan.pads_with_end_token:
        follows_text = op.Equal(mask, 0) & (op.CumSum(mask, 1) > 0)
        yield (
            f"token {plan.pad_token_id} after a prompt's start may be padding or text, so it needs an attention_mask",
            follows_text & inputs.is_mask_derived,
        )
    for name, allowed in ("vocab_mask", inputs.vocab_mask), ("prefix_vocab_mask", inputs.prefix_vocab_mask):
        if allowed is not None:
            yield f"{name} must allow a token", op.ReduceSum(op.Abs(allowed), [-1]) < 1
    if inputs.vocab_mask is not None and inputs.prefix_vocab_mask is not None:
        both = op.Abs(inputs.vocab_mask * inputs.prefix_vocab_mask)
        yield "vocab_mask and prefix_vocab_mask must allow a token in common", op.ReduceSum(both, [-1]) < 1
    if inputs.presence_mask is not None:
        rows_differ = ~op.Equal(size(inputs.presence_mask, [0]), size(inputs.main_input, [0]))
        yield "presence_mask needs a row for each prompt", rows_differ


def _require_valid_settings(plan: OperatorPlan, inputs: OperatorInputs) -> Rules:
    settings, spec = inputs.settings, plan.spec
    max_length, prompt_length = settings["max_length"], inputs.prompt_length
    yield "min_length must not be above max_length", settings["min_length"] > max_length
    if plan.encoder_runs_prefill:
        yield "max_length must leave room for two new tokens", max_length.to(INT64) < prompt_length + 2
    if plan.has_beams:
        num_beams = settings["num_beams"]
        yield guards.require_range("num_return_sequences", settings["num_return_sequences"], 1, num_beams, "num_beams")
        divisor = op.Abs(max_length.to(FLOAT)) ** op.Abs(settings["length_penalty"])
        yield "max_length to the power of length_penalty must fit a float", ~(divisor < _LARGEST_LENGTH_DIVISOR)
    rows = size(inputs.main_input, [0]) * (settings["num_beams"].to(INT64) if plan.has_beams else 1)
    encoder_input = inputs.main_input if spec.encoder_input else None
    yield from guards.require_verified_sizes(spec, rows, max_length - 1, encoder_input)
    if threshold := spec.rebuilds_cache_after:
        message = (
            f"max_length must be at most {threshold + 1} for a prompt of up to {threshold} tokens, "
            "since the model rebuilds its KV cache there and the operator cannot"
        )
        yield message, (prompt_length <= threshold) & (max_length > threshold + 1)
    if spec.has_position_table and (positions := spec.declared_positions):
        lengths = prompt_length if spec.encoder_input else op.ReduceSum(inputs.attention_mask, [1]).to(INT64)
        yield guards.require_enough_positions("max_length", lengths, max_length.to(INT64) - prompt_length, positions)
