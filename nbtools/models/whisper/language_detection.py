"""What Whisper's own `generate` does before the search: choosing to sample, and detecting the language."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtools.base.errors import Error
from nbtools.surgery.builder import Symbol, branch, constant, op, section
from nbtools.surgery.in_graph.loop.decoder import LoopDecoder
from nbtools.surgery.in_graph.tensors import filled, size, some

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
def detect_language(prompt: Symbol, decoder: LoopDecoder, start: int, languages: list[int]) -> Symbol:
    """`prompt` with the language in place of each `DETECT`: the likeliest of its tokens after the start token alone."""

    def detected() -> Symbol:
        rows = size(prompt, 0)
        logits, _ = decoder.step(decoder.start(filled(start, rows, 1), filled(1, rows, 1)), constant(0))
        best = op.ArgMax(op.Gather(logits, sorted(languages), axis=1), axis=1)
        return op.Where(prompt < 0, op.Gather(sorted(languages), best), prompt)

    return branch(some(prompt < 0), detected, prompt)
