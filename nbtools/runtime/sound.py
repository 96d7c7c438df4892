"""The graphs of a model that makes sound from text: a step at a time, or as one pass of the PyTorch model."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.bundle.bundle import DECODER, ENCODER
from nbtools.bundle.specs import AudioSpec, ForwardSpec
from nbtools.data.inputs import Arrays, attention_mask, cache_arrays
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward_pass import validate_inputs
from nbtools.runtime.memory import CACHE_COPIES

POSTNET, VOCODER, CODEC = "postnet", "vocoder", "codec"
PAST, PRESENT = "past_key_values.", "present."
POSITIONS = "total_sequence_length"
"""The axis whose limit is the decoder's position table."""
_PAST_LENGTH = "past_sequence_length"


def facts_of(engine: Engine) -> tuple[ForwardSpec, AudioSpec]:
    spec = engine.bundle.forward_spec
    assert spec is not None and spec.audio is not None
    return spec, spec.audio


def run_part(engine: Engine, part: str, is_step: bool = False, /, **known: np.ndarray) -> Arrays:
    names = map(name_of, required_inputs(engine.bundle[part].graph))
    return engine.runner(part).run({name: np.ascontiguousarray(known[name]) for name in names}, is_step=is_step)


def encode(engine: Engine, input_ids: np.ndarray, mask: np.ndarray) -> tuple[Arrays, Arrays]:
    """What the decoder needs of a text, and the encoder's other outputs."""
    cross, others = _split(run_part(engine, ENCODER, input_ids=input_ids, attention_mask=mask))
    return {**cross, "attention_mask": mask}, others


class Steps:
    """Feeds the decoder, and keeps the keys and values of what it has seen."""

    def __init__(self, engine: Engine, context: Arrays) -> None:
        self._engine, self._context = engine, context
        self.spec, _ = facts_of(engine)
        self._rows = len(context["attention_mask"])
        self.length = 0
        self.cache = {
            name: np.zeros([self._rows, *(dim if isinstance(dim, int) else 0 for dim in dims[1:])], np.float32)
            for value in engine.bundle[DECODER].graph.inputs
            for name, dims in [(name_of(value), dims_of(value) or [])]
            if name.startswith(PAST) and name not in context
        }

    def step(self, count: int, mask: Any = None, **inputs: np.ndarray) -> Arrays:
        """`inputs` are for `count` new positions. `mask` covers the past too."""
        total = self.length + count
        check_positions(self.spec, total, "Give the decoder fewer.")
        mask = attention_mask("decoder_attention_mask", mask, (self._rows, total))
        known = {**self._context, **self.cache, **inputs, "decoder_attention_mask": mask}
        results = run_part(self._engine, DECODER, count == 1, **known)
        (self.cache, others), self.length = _split(results), total
        return others

    def resume(self, cache: Any) -> None:
        if arrays := cache_arrays(cache, len(self.cache), self._rows):
            self.cache, self.length = dict(zip(self.cache, arrays, strict=True)), arrays[0].shape[2]


def check_positions(spec: ForwardSpec, count: int, advice: str) -> None:
    longest = spec.axes[POSITIONS].longest
    if longest and count > longest:
        raise Error(f"This needs {count} positions, and the decoder's position table holds {longest}. {advice}")


def check_cache(engine: Engine, rows: int, positions: int) -> None:
    """Refuse a generation whose cache would outgrow the memory on the way."""
    pasts = (value for value in engine.bundle[DECODER].graph.inputs if name_of(value).startswith(PAST))
    growing = [dims for value in pasts if (dims := dims_of(value)) and dims[2] == _PAST_LENGTH]
    numbers = sum(math.prod(dim for dim in dims[1:] if isinstance(dim, int)) for dims in growing)
    if engine.runtime_options.device == "cpu":
        asked = f"The cache for {rows:,} sequences of {positions:,} steps"
        check_memory(CACHE_COPIES * 4 * numbers * rows * positions, asked, "Pass fewer texts, or lower max_new_tokens.")


def prenet_mask(engine: Engine, length: int) -> np.ndarray:
    """A draw of SpeechT5's dropout. Where torch is in use it is PyTorch's own draw, so `torch.manual_seed` holds."""
    spec, sound = facts_of(engine)
    layers, _, units = spec.inputs["prenet_mask"].shape
    if (torch := sys.modules.get("torch")) is None:
        return np.random.default_rng().binomial(1, sound.keep_rate, (int(layers), length, int(units))).astype(np.int64)
    draws = [torch.bernoulli(torch.empty(length, units), p=sound.keep_rate).numpy() for _ in range(int(layers))]
    return np.stack(draws).astype(np.int64)


def run_whole(engine: Engine, given: Mapping[str, Any]) -> dict[str, Any]:
    """One pass, with the keywords and the output names of the PyTorch model."""
    (spec, sound), given = facts_of(engine), dict(given)
    cache = given.pop("cache", given.pop("past_key_values", None))
    wants_cache = given.pop("use_cache", cache is not None)
    arrays = validate_inputs(spec, given)
    one_pass, *needed = _PASSES[sound.kind]
    if missing := [name for name in ("input_ids", *needed) if name not in arrays]:
        raise Error(f"run() needs {' and '.join(missing)}, by keyword. To start from text, use generate().")
    ids = arrays["input_ids"]
    context, encoded = encode(engine, ids, arrays.get("attention_mask", np.ones_like(ids)))
    steps = Steps(engine, context)
    steps.resume(() if cache is None else cache)
    results: dict[str, Any] = {**one_pass(engine, steps, arrays), **encoded}
    entries = list(steps.cache.values())
    return {**results, "cache": list(zip(entries[::2], entries[1::2], strict=True))} if wants_cache else results


def by_codebook(tokens: np.ndarray, rows: int, codebooks: int) -> np.ndarray:
    """transformers gives each codebook a row of the batch, and the graph gives them an axis."""
    if len(tokens) != rows * codebooks:
        raise Error(
            f"decoder_input_ids has {len(tokens)} rows. It needs {rows * codebooks}: one for each of the {codebooks} "
            "codebooks of each text."
        )
    return tokens.reshape(rows, codebooks, -1)


def _speech_pass(engine: Engine, steps: Steps, arrays: Arrays) -> Arrays:
    length = arrays["decoder_input_values"].shape[1]
    results = steps.step(
        length,
        arrays.get("decoder_attention_mask"),
        decoder_input_values=arrays["decoder_input_values"],
        speaker_embeddings=arrays["speaker_embeddings"],
        prenet_mask=arrays["prenet_mask"] if "prenet_mask" in arrays else prenet_mask(engine, length),
        # The PyTorch model's forward counts from 0, whatever its cache holds.
        decoder_position_ids=np.arange(length),
    )
    return {**run_part(engine, POSTNET, frames=results["frames"]), **results}


def _music_pass(engine: Engine, steps: Steps, arrays: Arrays) -> Arrays:
    codes = by_codebook(arrays["decoder_input_ids"], len(arrays["input_ids"]), facts_of(engine)[1].codebooks)
    results = steps.step(codes.shape[2], arrays.get("decoder_attention_mask"), input_codes=codes)
    return {**results, "logits": np.concatenate(results["logits"])}


_PASSES: dict[str, tuple[Any, ...]] = {
    "speech": (_speech_pass, "decoder_input_values", "speaker_embeddings"),
    "music": (_music_pass, "decoder_input_ids"),
}


def _split(results: Arrays) -> tuple[Arrays, Arrays]:
    """The cache entries, under the names by which the decoder takes them, and all else."""
    cache = {PAST + name.removeprefix(PRESENT): each for name, each in results.items() if name.startswith(PRESENT)}
    return cache, {name: each for name, each in results.items() if not name.startswith(PRESENT)}
