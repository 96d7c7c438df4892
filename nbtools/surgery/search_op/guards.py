"""Checks inside the file, for inputs that would crash an operator or pass it in silence."""

from __future__ import annotations

from nbtools.surgery.search_op.inputs import Given
from nbtools.surgery.search_op.plan import Plan
from nbtools.surgery.single_file.builder import FLOAT, INT64, Symbol, op, section
from nbtools.surgery.single_file.guards import Rules, of_a_mask, of_an_input, passed_through, within, within_positions
from nbtools.surgery.single_file.tensors import size

_LARGEST_DIVISOR = 1e30


@section("checks")
def guarded_max_length(plan: Plan, given: Given) -> Symbol:
    """The operator reads it, and so has to wait for the checks."""
    rules = [*_of_the_prompts(plan, given), *_of_the_masks(given), *_of_the_numbers(plan, given)]
    return passed_through(given.numbers["max_length"], rules)


def _of_the_prompts(plan: Plan, given: Given) -> Rules:
    source, prompt, facts = given.source, given.prompt, plan.facts
    if prompt is None:
        yield from of_an_input("input_ids", source, (facts.source and facts.source.vocab_size) or facts.vocab_size)
        return
    yield from of_an_input("input_features", source, None)
    yield from of_an_input("decoder_input_ids", prompt, facts.vocab_size)
    yield "decoder_input_ids needs one row, or one for each recording", size(prompt, 0) > size(source, 0)


def _of_the_masks(given: Given) -> Rules:
    if given.mask is not None:
        yield from of_a_mask("input_ids", given.mask, given.source)
    for name, allowed in ("vocab_mask", given.allowed), ("prefix_vocab_mask", given.allowed_first):
        if allowed is not None:
            yield f"{name} must allow a token", op.ReduceSum(op.Abs(allowed), [-1]) < 1
    if given.allowed is not None and given.allowed_first is not None:
        both = op.Abs(given.allowed * given.allowed_first)
        yield "vocab_mask and prefix_vocab_mask must allow a token in common", op.ReduceSum(both, [-1]) < 1
    if given.present is not None:
        yield "presence_mask needs a row for each prompt", ~op.Equal(size(given.present, [0]), size(given.source, [0]))


def _of_the_numbers(plan: Plan, given: Given) -> Rules:
    numbers, facts = given.numbers, plan.facts
    max_length = numbers["max_length"]
    yield "min_length must not be above max_length", numbers["min_length"] > max_length
    if plan.encoder_takes_a_step:
        yield "max_length must leave room for two new tokens", max_length.to(INT64) < given.width + 2
    if plan.has_beams:
        yield within("num_return_sequences", numbers["num_return_sequences"], 1, numbers["num_beams"], "num_beams")
        divisor = op.Abs(max_length.to(FLOAT)) ** op.Abs(numbers["length_penalty"])
        yield "max_length to the power of length_penalty must fit a float", ~(divisor < _LARGEST_DIVISOR)
    if facts.has_position_table and (positions := facts.declared_positions):
        real = given.width if facts.source else op.ReduceSum(given.mask, [1]).to(INT64)
        yield within_positions("max_length", real, max_length.to(INT64) - given.width, positions)
