"""Checks inside the file, for inputs that would crash an operator or pass it in silence."""

from __future__ import annotations

from collections.abc import Iterator

from nbtools.surgery.search_op.inputs import INT32, Given, size
from nbtools.surgery.search_op.plan import Plan
from nbtools.surgery.single_file.builder import FLOAT, INT64, Symbol, op, section

Rules = Iterator[tuple[str, Symbol]]
"""Each rule in words, and where it is broken."""

_LARGEST_DIVISOR = 1e30


@section("checks")
def guarded_max_length(plan: Plan, given: Given) -> Symbol:
    """`max_length`, passed through each check in turn. The operator has to wait for it.

    ONNX has no assertion. A `Gather` out of bounds fails, though, and ONNX Runtime's error quotes the node's name.
    """
    max_length = given.numbers["max_length"]
    for rule, is_broken in (*_of_the_prompts(plan, given), *_of_the_masks(given), *_of_the_numbers(plan, given)):
        breaches = op.ReduceSum(op.Reshape(is_broken.to(INT32), [-1]))
        with section(f"checks/{rule}"):
            max_length = op.Gather(max_length, breaches)
    return max_length


def _of_the_prompts(plan: Plan, given: Given) -> Rules:
    source, prompt, facts = given.source, given.prompt, plan.facts
    yield f"{source.value.name} must not be empty", op.Size(source) < 1
    if prompt is not None:
        yield "decoder_input_ids must not be empty", op.Size(prompt) < 1
        yield "decoder_input_ids needs one row, or one for each recording", size(prompt, 0) > size(source, 0)
        yield "decoder_input_ids must hold ids of the vocabulary", (prompt < 0) | (prompt >= facts.vocab_size)
    else:
        known = (facts.source.vocab_size if facts.source else None) or facts.vocab_size
        yield "input_ids must hold ids of the vocabulary", (source < 0) | (source >= known)


def _of_the_masks(given: Given) -> Rules:
    if given.mask is not None:
        yield "attention_mask must have the shape of input_ids", ~op.Equal(op.Shape(given.mask), op.Shape(given.source))
        yield "attention_mask must keep a token in each row", op.ReduceSum(given.mask, [1]) < 1
    for name, allowed in ("vocab_mask", given.allowed), ("prefix_vocab_mask", given.allowed_first):
        if allowed is not None:
            yield f"{name} must allow a token", op.ReduceSum(op.Abs(allowed), [-1]) < 1
    if given.allowed is not None and given.allowed_first is not None:
        both = op.Abs(given.allowed * given.allowed_first)
        yield "vocab_mask and prefix_vocab_mask must allow a token in common", op.ReduceSum(both, [-1]) < 1
    if given.present is not None:
        yield "presence_mask needs a row for each prompt", ~op.Equal(size(given.present, 0), size(given.source, 0))


def _of_the_numbers(plan: Plan, given: Given) -> Rules:
    numbers, facts = given.numbers, plan.facts
    max_length = numbers["max_length"]
    yield "min_length must not be above max_length", numbers["min_length"] > max_length
    if plan.encoder_takes_a_step:
        yield "max_length must leave room for two new tokens", max_length.to(INT64) < given.width + 2
    if plan.has_beams:
        returned = numbers["num_return_sequences"]
        yield "num_return_sequences must be from 1 to num_beams", (returned < 1) | (returned > numbers["num_beams"])
        divisor = op.Abs(max_length.to(FLOAT)) ** op.Abs(numbers["length_penalty"])
        yield "max_length to the power of length_penalty must fit a float", ~(divisor < _LARGEST_DIVISOR)
    if facts.has_position_table and (positions := facts.declared_positions):
        real = given.width if facts.source else op.ReduceSum(given.mask, [1]).to(INT64)
        # The last new token is never fed back, so it needs no position.
        needed = real + max_length.to(INT64) - given.width - 1
        yield f"max_length must stay within the model's {positions} positions", needed > positions
