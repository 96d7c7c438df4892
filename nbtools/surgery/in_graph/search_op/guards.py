"""Checks inside the file, for inputs that would crash an operator or pass it in silence."""

from __future__ import annotations

from nbtools.bundle.bundle import Bundle
from nbtools.models.whisper.prompt import DETECT
from nbtools.surgery.builder import FLOAT, INT64, Symbol, op, section
from nbtools.surgery.in_graph.guards import (
    Rules,
    of_a_mask,
    of_an_input,
    of_right_padding,
    passed_through,
    within,
    within_positions,
    within_verified_limits,
)
from nbtools.surgery.in_graph.search_op.inputs import Given
from nbtools.surgery.in_graph.search_op.plan import Plan
from nbtools.surgery.in_graph.tensors import cut, size

_LARGEST_DIVISOR = 1e30


@section("checks")
def guarded_max_length(plan: Plan, given: Given, parts: Bundle) -> Symbol:
    """The operator reads it, and so has to wait for the checks."""
    rules = [*_of_the_prompts(plan, given), *_of_the_masks(plan, given), *_of_the_numbers(plan, given)]
    if given.mask is not None:
        rules += of_right_padding(given.mask, parts)
    return passed_through(given.numbers["max_length"], rules)


def _of_the_prompts(plan: Plan, given: Given) -> Rules:
    source, prompt, spec = given.source, given.prompt, plan.spec
    if prompt is None:
        yield from of_an_input(
            "input_ids", source, (spec.encoder_input and spec.encoder_input.vocab_size) or spec.vocab_size
        )
        return
    yield from of_an_input("input_features", source, None)
    yield from of_an_input("decoder_input_ids", prompt, spec.vocab_size, DETECT if plan.detects_language else 0)
    yield "decoder_input_ids must start with ids of the vocabulary", cut(prompt, 0, 1) < 0
    yield "decoder_input_ids needs one row, or one for each recording", size(prompt, 0) > size(source, 0)


def _of_the_masks(plan: Plan, given: Given) -> Rules:
    if given.mask is not None:
        yield from of_a_mask("input_ids", given.mask, given.source)
    if given.mask is not None and given.is_mask_derived is not None and plan.pads_with_end_token:
        follows_text = op.Equal(given.mask, 0) & (op.CumSum(given.mask, 1) > 0)
        demand = f"token {plan.padding} after a prompt's start may be padding or text, so it needs an attention_mask"
        yield demand, follows_text & given.is_mask_derived
    for name, allowed in ("vocab_mask", given.allowed), ("prefix_vocab_mask", given.allowed_first):
        if allowed is not None:
            yield f"{name} must allow a token", op.ReduceSum(op.Abs(allowed), [-1]) < 1
    if given.allowed is not None and given.allowed_first is not None:
        both = op.Abs(given.allowed * given.allowed_first)
        yield "vocab_mask and prefix_vocab_mask must allow a token in common", op.ReduceSum(both, [-1]) < 1
    if given.present is not None:
        yield "presence_mask needs a row for each prompt", ~op.Equal(size(given.present, [0]), size(given.source, [0]))


def _of_the_numbers(plan: Plan, given: Given) -> Rules:
    numbers, spec = given.numbers, plan.spec
    max_length = numbers["max_length"]
    yield "min_length must not be above max_length", numbers["min_length"] > max_length
    if plan.encoder_takes_a_step:
        yield "max_length must leave room for two new tokens", max_length.to(INT64) < given.width + 2
    if plan.has_beams:
        yield within("num_return_sequences", numbers["num_return_sequences"], 1, numbers["num_beams"], "num_beams")
        divisor = op.Abs(max_length.to(FLOAT)) ** op.Abs(numbers["length_penalty"])
        yield "max_length to the power of length_penalty must fit a float", ~(divisor < _LARGEST_DIVISOR)
    rows = size(given.source, [0]) * (numbers["num_beams"].to(INT64) if plan.has_beams else 1)
    yield from within_verified_limits(spec, rows, max_length - 1, given.source if spec.encoder_input else None)
    if threshold := spec.rebuilds_cache_after:
        demand = (
            f"max_length must be at most {threshold + 1} for a prompt of up to {threshold} tokens, "
            "since the model rebuilds its KV cache there and the operator cannot"
        )
        yield demand, (given.width <= threshold) & (max_length > threshold + 1)
    if spec.has_position_table and (positions := spec.declared_positions):
        real = given.width if spec.encoder_input else op.ReduceSum(given.mask, [1]).to(INT64)
        yield within_positions("max_length", real, max_length.to(INT64) - given.width, positions)
