"""MusicGen's own `generate`, with its delay pattern and guidance, on a model with no weights that runs the graphs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from nbtools.base import progress
from nbtools.base.errors import Error, explained
from nbtools.bundle.forward import ForwardFacts
from nbtools.generation.configs import Configs
from nbtools.generation.host import to_numpy
from nbtools.generation.result import Sound
from nbtools.generation.settings import effective_settings, without_tuning
from nbtools.generation.texts import merged, take_text
from nbtools.patching import Patch, applied
from nbtools.runtime.engine import Engine
from nbtools.runtime.feeding import checked
from nbtools.runtime.sound import by_codebook, facts_of

_DECODER_INPUTS = ("decoder_input_ids", "decoder_attention_mask")
_REFUSED = {
    "EnCodec's encoder is not exported, so pass the codes of a recording as decoder_input_ids": (
        "input_values",
        "padding_mask",
    ),
    "MusicGen's generate has no use for it": (
        "streamer",
        "prefix_allowed_tokens_fn",
        "negative_prompt_ids",
        "negative_prompt_attention_mask",
        "tokenizer",
        "stop_strings",
        "prefill_chunk_size",
    ),
}


def generate(engine: Engine, configs: Configs, inputs: Any, keywords: Mapping[str, Any]) -> Sound:
    arguments = music_arguments(facts_of(engine)[0], configs, inputs, keywords)
    with progress.task("Generating"):
        return compose(host_for(engine, configs), arguments)


def host_for(engine: Engine, configs: Configs) -> Any:
    # Its base class is slow to import, and every export imports this module.
    from nbtools.generation.music_host import MusicHost

    return MusicHost(engine, configs.model, configs.generation)


def music_arguments(facts: ForwardFacts, configs: Configs, inputs: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `generate`, checked before any work starts."""
    inputs, given = merged(inputs, keywords)
    for reason, names in _REFUSED.items():
        if refused := [name for name in names if given.pop(name, None) is not None]:
            raise Error(f"The setting {refused[0]} is not supported: {reason}. Leave it out.")
    prompt = {name: value for name in _DECODER_INPUTS if (value := given.pop(name, None)) is not None}
    own = {name: value for name, value in given.items() if name not in ("input_ids", "attention_mask")}
    _check(effective_settings(configs.generation, own, configs.model.decoder.vocab_size, ()))
    arrays = checked(facts, {**take_text(facts, configs, inputs, given), **prompt})
    rows, codebooks = len(arrays["input_ids"]), configs.model.decoder.num_codebooks
    if "decoder_input_ids" in arrays:
        by_codebook(arrays["decoder_input_ids"], rows, codebooks)
    return {
        **without_tuning(configs.generation, given),
        **{name: torch.tensor(array) for name, array in arrays.items()},
    }


def _check(settings: Mapping[str, Any]) -> None:
    for name in ("num_beams", "num_return_sequences"):
        if settings.get(name, 1) != 1:
            raise Error(
                f"The setting {name} is not supported: MusicGen makes one piece for each text. Repeat the text."
            )
    scale = settings.get("guidance_scale", 1)
    if not isinstance(scale, int | float) or not 1 <= scale < np.inf:
        raise Error(f"guidance_scale must be a number of 1 (no guidance) or more, not {scale!r}.")


def compose(model: Any, arguments: Mapping[str, Any]) -> Sound:
    """`model` is a host, or the PyTorch model. Its `generate` returns no codes, so they are noted on their way."""
    channels: list[np.ndarray] = []
    noting = Patch((model.audio_encoder, "decode"), partial(_noted, model.audio_encoder.decode, channels), "For codes.")
    # `generate` would add its guidance to the caller's own list.
    processors = {"logits_processor": transformers.LogitsProcessorList(arguments.get("logits_processor") or [])}
    with applied([noting]), explained("Generation failed", "Check the settings that were passed."):
        output = model.generate(**{**arguments, **processors, "return_dict_in_generate": True})
    audio, codes = output.sequences.numpy(), np.stack(channels, axis=2)
    return Sound(
        sequences=codes.reshape(len(audio), -1, codes.shape[-1]),
        scores=to_numpy(output.get("scores")),
        logits=to_numpy(output.get("logits")),
        audio=audio,
        sampling_rate=model.config.audio_encoder.sampling_rate,
        audio_lengths=[audio.shape[-1]] * len(audio),
        # MusicGen has no end token, so only the caller's own criteria stop it before the limit.
        reached_limit=[not (arguments.get("stopping_criteria") or arguments.get("max_time"))] * len(audio),
    )


def _noted(decode: Any, channels: list[np.ndarray], codes: Any, **more: Any) -> Any:
    channels.append(codes[0].numpy())
    return decode(codes, **more)
