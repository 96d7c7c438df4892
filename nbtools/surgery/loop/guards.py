"""Checks inside the file, for callers that have only ONNX Runtime.

ONNX has no assertion. A `Gather` beyond its table fails, though, and the message quotes the name of the node.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from nbtools.bundle.bundle import TextFacts
from nbtools.surgery.loop.ports import Inputs, Knobs
from nbtools.surgery.loop.settings import MOST_ROWS
from nbtools.surgery.loop.tensors import every
from nbtools.surgery.single_file.builder import INT64, Symbol, op, section


@section("checks")
def guarded(inputs: Inputs, facts: TextFacts, least_id: int) -> Inputs:
    """The same inputs, but made to wait for the checks, so that no work starts on wrong ones."""
    rules = {**_of_the_prompt(inputs, facts, least_id), **_of_the_settings(inputs.knobs)}
    zero = reduce(op.Add, (_zero_if(holds, demand) for demand, holds in rules.items()))
    counts = {name: knob + zero for name, knob in inputs.knobs.items() if name.startswith(("num_", "max_"))}
    source = None if inputs.source is None else inputs.source + zero.to(inputs.source.dtype)
    return replace(inputs, source=source, prompt=inputs.prompt + zero, knobs={**inputs.knobs, **counts})


def _zero_if(holds: Symbol, demand: str) -> Symbol:
    with section(f"checks/{demand}"):
        return op.Gather([0], (~holds).to(INT64))


def _of_the_prompt(inputs: Inputs, facts: TextFacts, least_id: int) -> dict[str, Symbol]:
    sides: list[tuple[str, Symbol, Symbol | None, int | None, int]]
    sides = [("prompt", inputs.prompt, inputs.prompt_mask, facts.vocab_size, least_id)]
    if facts.source and inputs.source is not None:
        sides.append(("source", inputs.source, inputs.source_mask, facts.source.vocab_size, 0))
    rules = {}
    for side, ids, mask, vocab_size, least in sides:
        rules[f"the {side} must not be empty"] = op.Size(ids) > 0
        if vocab_size:
            rules[f"the {side} must hold ids below {vocab_size}"] = ~_any((ids < least) | (ids >= vocab_size))
        if mask is not None:
            fits = every(op.Equal(op.Shape(mask), op.Shape(ids, end=2)))
            rules[f"the {side}'s mask must have its shape, and a 1 in each row"] = fits & ~_any(_tokens(mask) < 1)
    if facts.has_position_table and facts.declared_positions:
        # The last new token is never fed back, so it needs no position.
        room = facts.declared_positions + 1 - inputs.knobs["max_new_tokens"]
        demand = f"the prompt and max_new_tokens must fit into {facts.declared_positions} positions"
        rules[demand] = ~_any(_tokens(inputs.prompt_mask) > room)
    return rules


def _of_the_settings(knobs: Knobs) -> dict[str, Symbol]:
    rules = {f"{name} must be above 0": knobs[name] > 0 for name in ("max_new_tokens", "repetition_penalty")}
    if "num_return_sequences" in knobs:
        returned, most = knobs["num_return_sequences"], knobs.get("num_beams", MOST_ROWS)
        demand = f"num_return_sequences must be from 1 to {'num_beams' if 'num_beams' in knobs else MOST_ROWS}"
        rules[demand] = (returned > 0) & (returned <= most)
    if "num_beams" in knobs:
        rules[f"num_beams must be from 2 to {MOST_ROWS}"] = (knobs["num_beams"] > 1) & (knobs["num_beams"] <= MOST_ROWS)
        rules["early_stopping must be 0, 1 or 2"] = (knobs["early_stopping"] >= 0) & (knobs["early_stopping"] <= 2)
    if "do_sample" in knobs:
        rules["temperature must be above 0"] = knobs["temperature"] > 0
        rules["top_k must be 0 or more"] = knobs["top_k"] >= 0
        rules["top_p must be from 0 to 1"] = (knobs["top_p"] >= 0) & (knobs["top_p"] <= 1)
    return rules


def _tokens(mask: Symbol) -> Symbol:
    return op.ReduceSum(mask, [1])


def _any(flags: Symbol) -> Symbol:
    """By a sum, which is defined for an empty tensor too."""
    return op.ReduceSum(flags.to(INT64), keepdims=0) > 0
