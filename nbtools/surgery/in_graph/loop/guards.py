"""What the file checks before its loop starts."""

from __future__ import annotations

from dataclasses import replace

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import TextSpec
from nbtools.surgery.builder import constant, op, section
from nbtools.surgery.in_graph.guards import (
    Rule,
    Rules,
    of_a_mask,
    of_an_input,
    of_right_padding,
    passed_through,
    within,
    within_positions,
    within_verified_limits,
)
from nbtools.surgery.in_graph.loop.ports import Inputs, Knobs
from nbtools.surgery.in_graph.loop.settings import MOST_ROWS
from nbtools.surgery.in_graph.tensors import size

# Beyond any limit, and far from overflowing a sum.
_FAR = 2**40


@section("checks")
def guarded(inputs: Inputs, bundle: Bundle, least_id: int, imitates_cache: bool) -> Inputs:
    """The same inputs, but made to wait for the checks, so that no work starts on wrong ones.

    `imitates_cache` says that the decoder has no KV cache, while the settings ask for the tokens of one that has.
    """
    spec = bundle.text_spec
    assert spec is not None
    rules = [*_of_the_prompt(inputs, spec, least_id), *_of_the_settings(inputs.knobs)]
    rules += [*_of_the_sizes(inputs, spec), *of_right_padding(inputs.prompt_mask, bundle)]
    if imitates_cache and spec.rope_changes_after:
        rules.append(_before_rope_changes(inputs, spec, spec.rope_changes_after))
    zero = op.Squeeze(passed_through(constant([0]), rules))
    counts = {name: knob + zero for name, knob in inputs.knobs.items() if name.startswith(("num_", "max_"))}
    source = None if inputs.source is None else inputs.source + zero.to(inputs.source.dtype)
    return replace(inputs, source=source, prompt=inputs.prompt + zero, knobs={**inputs.knobs, **counts})


def _of_the_prompt(inputs: Inputs, spec: TextSpec, least_id: int) -> Rules:
    if spec.encoder_input and inputs.source is not None:
        yield from of_an_input("the source", inputs.source, spec.encoder_input.vocab_size)
        if inputs.source_mask is not None:
            yield from of_a_mask("the source", inputs.source_mask, inputs.source)
    yield from of_an_input("the prompt", inputs.prompt, spec.vocab_size, least_id)
    yield from of_a_mask("the prompt", inputs.prompt_mask, inputs.prompt)
    if spec.has_position_table and spec.declared_positions:
        real = op.ReduceSum(inputs.prompt_mask, [1])
        yield within_positions("max_new_tokens", real, inputs.knobs["max_new_tokens"], spec.declared_positions)


def _of_the_sizes(inputs: Inputs, spec: TextSpec) -> Rules:
    knobs = inputs.knobs
    rows = size(inputs.prompt, 0) * knobs.get("num_beams", knobs.get("num_return_sequences", constant(1)))
    length = size(inputs.prompt, 1) + op.Min(knobs["max_new_tokens"], _FAR) - 1
    return within_verified_limits(spec, rows, length, inputs.source)


def _before_rope_changes(inputs: Inputs, spec: TextSpec, threshold: int) -> Rule:
    """A KV cache keeps each key under the RoPE frequencies of its own step, and a pass over the whole text cannot."""
    width, new = size(inputs.prompt, 1), inputs.knobs["max_new_tokens"]
    longest = width
    if spec.generate_positions == "mask":
        longest = op.ReduceMax(op.ReduceSum(inputs.prompt_mask, [1]), keepdims=0)
    differs = (new > 1) & (new > threshold + 1 - longest)
    if not spec.has_dynamic_rope:
        differs &= longest <= threshold
        if spec.rebuilds_cache_after == threshold:
            differs &= longest < width
    return f"without a KV cache, the text must end before the RoPE frequencies change at {threshold} tokens", differs


def _of_the_settings(knobs: Knobs) -> Rules:
    for name in ("max_new_tokens", "repetition_penalty", "temperature"):
        if name in knobs:
            yield f"{name} must be above 0", ~(knobs[name] > 0)
    if "num_beams" in knobs:
        yield within("num_beams", knobs["num_beams"], 2, MOST_ROWS)
        yield within("num_return_sequences", knobs["num_return_sequences"], 1, knobs["num_beams"], "num_beams")
        yield within("early_stopping", knobs["early_stopping"], 0, 2)
    elif "num_return_sequences" in knobs:
        yield within("num_return_sequences", knobs["num_return_sequences"], 1, MOST_ROWS)
    if "do_sample" in knobs:
        yield "top_k must be 0 or more", knobs["top_k"] < 0
        yield within("top_p", knobs["top_p"], 0, 1)
