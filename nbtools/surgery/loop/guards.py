"""What the file checks before its loop starts."""

from __future__ import annotations

from dataclasses import replace

from nbtools.bundle.bundle import TextFacts
from nbtools.surgery.loop.ports import Inputs, Knobs
from nbtools.surgery.loop.settings import MOST_ROWS
from nbtools.surgery.single_file.builder import constant, op, section
from nbtools.surgery.single_file.guards import Rules, of_a_mask, of_an_input, passed_through, within, within_positions


@section("checks")
def guarded(inputs: Inputs, facts: TextFacts, least_id: int) -> Inputs:
    """The same inputs, but made to wait for the checks, so that no work starts on wrong ones."""
    rules = [*_of_the_prompt(inputs, facts, least_id), *_of_the_settings(inputs.knobs)]
    zero = op.Squeeze(passed_through(constant([0]), rules))
    counts = {name: knob + zero for name, knob in inputs.knobs.items() if name.startswith(("num_", "max_"))}
    source = None if inputs.source is None else inputs.source + zero.to(inputs.source.dtype)
    return replace(inputs, source=source, prompt=inputs.prompt + zero, knobs={**inputs.knobs, **counts})


def _of_the_prompt(inputs: Inputs, facts: TextFacts, least_id: int) -> Rules:
    if facts.source and inputs.source is not None:
        yield from of_an_input("the source", inputs.source, facts.source.vocab_size)
        if inputs.source_mask is not None:
            yield from of_a_mask("the source", inputs.source_mask, inputs.source)
    yield from of_an_input("the prompt", inputs.prompt, facts.vocab_size, least_id)
    yield from of_a_mask("the prompt", inputs.prompt_mask, inputs.prompt)
    if facts.has_position_table and facts.declared_positions:
        real = op.ReduceSum(inputs.prompt_mask, [1])
        yield within_positions("max_new_tokens", real, inputs.knobs["max_new_tokens"], facts.declared_positions)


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
