"""What Whisper's own `generate` does around the search: choosing to sample, the language, and trimming the result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbtools.base.errors import Error
from nbtools.surgery.loop.decoder import Decoder
from nbtools.surgery.loop.greedy import padding_token
from nbtools.surgery.loop.ports import Inputs, Knobs
from nbtools.surgery.single_file.builder import INT64, Symbol, branch, constant, op, section
from nbtools.surgery.single_file.tensors import column, counting, cut, filled, first_or, repeated_rows, size, some

OWN_SETTINGS = ("language", "task")


def as_whisper_reads(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Whisper samples exactly when it is given a temperature above 0, whatever `do_sample` says."""
    temperature = chosen.get("temperature")
    if temperature is None and chosen.get("do_sample") is True:
        temperature = 1.0
    if not temperature:
        return {name: value for name, value in chosen.items() if name not in ("temperature", "do_sample")}
    if chosen.get("num_beams") not in (None, 1):
        raise Error("Whisper drops its beams when it samples. Leave out either num_beams or the sampling settings.")
    return {**chosen, "do_sample": True, "temperature": temperature}


@section("language")
def with_language(inputs: Inputs, decoder: Decoder, start: int, languages: list[int]) -> Inputs:
    """The language is the likeliest of its tokens after the start token alone."""
    prompt = inputs.prompt

    def detected() -> Symbol:
        rows = size(prompt, 0)
        logits, _ = decoder.step(decoder.start(filled(start, rows, 1), filled(1, rows, 1)), constant(0))
        best = op.ArgMax(op.Gather(logits, sorted(languages), axis=1), axis=1)
        return op.Where(prompt < 0, op.Gather(sorted(languages), best), prompt)

    return replace(inputs, prompt=branch(some(prompt < 0), detected, prompt))


def for_the_best_beam(inputs: Inputs) -> Inputs:
    """Whisper searches once for each sequence that it returns, so with beams all of a recording's are the same."""
    has_beams = "num_beams" in inputs.knobs
    return replace(inputs, knobs={**inputs.knobs, "num_return_sequences": constant(1)}) if has_beams else inputs


@section("results")
def trimmed(outputs: Mapping[str, Symbol], inputs: Inputs) -> dict[str, Symbol]:
    """Whisper returns the text alone, with neither its prompt nor its end token."""
    knobs, outputs = inputs.knobs, dict(outputs)
    if "num_beams" in knobs:
        rows = repeated_rows(size(inputs.prompt, 0), knobs["num_return_sequences"])
        outputs |= {name: op.Gather(value, rows) for name, value in outputs.items() if name != "scores"}
    new, padding = cut(outputs["sequences"], size(inputs.prompt, 1)), padding_token(knobs)
    is_padding = op.Equal(new, padding) | op.Equal(new, _only_end(knobs))
    lengths = op.ReduceSum((op.CumSum((~is_padding).to(INT64), 1, reverse=1) > 0).to(INT64), [1], keepdims=0)
    text = op.Where(counting(size(new, 1)) < column(lengths), new, padding)
    longest = op.ReduceMax(lengths, keepdims=0)
    return {**outputs, "sequences": cut(text, 0, longest), "prefixed_sequences": outputs["sequences"]}


def _only_end(knobs: Knobs) -> Symbol:
    """Whisper leaves an end token in place if the model has several."""
    return op.Where(op.Size(knobs["eos_token_id"]) < 2, first_or(knobs["eos_token_id"], -1), -1)
