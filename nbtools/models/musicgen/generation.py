"""A MusicGen with no weights, whose three models run the graphs.

MusicGen's own `generate`, with its delay pattern and guidance, on a model with no weights that runs the graphs.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from transformers import MusicgenForCausalLM, MusicgenForConditionalGeneration, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.specs import ForwardSpec
from nbtools.data.inputs import Arrays
from nbtools.generation.adapter import to_numpy
from nbtools.generation.configs import Configs
from nbtools.generation.result import Sound
from nbtools.generation.settings import effective_settings, without_tuning
from nbtools.generation.text_to_audio import merge_inputs, take_text
from nbtools.patching import Patch, apply_patches
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward_pass import validate_inputs
from nbtools.runtime.sound import CODEC, Steps, by_codebook, check_cache, check_positions, encode, facts_of, run_part


class _Delays:
    """As much of the decoder as `generate` asks for."""

    build_delay_pattern_mask = MusicgenForCausalLM.build_delay_pattern_mask
    apply_delay_pattern_mask = staticmethod(MusicgenForCausalLM.apply_delay_pattern_mask)

    def __init__(self, config: Any) -> None:
        self.config, self.num_codebooks = config, config.num_codebooks


class _Encoder(torch.nn.Module):
    """Its states are row numbers from 1, so the zeros that guidance adds to them mark the rows with no text."""

    main_input_name = "input_ids"

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    def forward(self, input_ids: Any, attention_mask: Any, **_: Any) -> Any:
        progress.report("encoding")
        self._context = encode(self._engine, input_ids.numpy(), attention_mask.numpy())[0]
        return BaseModelOutput(last_hidden_state=torch.arange(len(input_ids)) + 1)

    def context_of(self, rows: np.ndarray) -> Arrays:
        """No text has keys and values of zero. It gets a full mask, since some kernels make NaN of an empty one."""
        return {
            name: np.concatenate([np.full_like(array[:1], name == "attention_mask"), array])[rows]
            for name, array in self._context.items()
        }


class MusicGenAdapter(MusicgenForConditionalGeneration):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, engine: Engine, config: Any, generation_config: Any) -> None:
        PreTrainedModel.__init__(self, config)
        self.generation_config = generation_config
        self.text_encoder, self.decoder = _Encoder(engine), _Delays(config.decoder)
        self.audio_encoder = SimpleNamespace(decode=self._decode)
        self._engine = engine

    def get_encoder(self, modality: str | None = None) -> _Encoder:
        return self.text_encoder

    def forward(
        self,
        decoder_input_ids: Any,
        encoder_outputs: Any,
        decoder_attention_mask: Any = None,
        cache: Steps | None = None,
        use_cache: bool = True,
        **_: Any,
    ) -> Any:
        steps = cache or Steps(self._engine, self.text_encoder.context_of(encoder_outputs[0].numpy()))
        count = decoder_input_ids.shape[1]
        progress.report(f"step {steps.length + count}")
        codes = decoder_input_ids.numpy().reshape(-1, self.decoder.num_codebooks, count)
        logits = steps.step(count, to_numpy(decoder_attention_mask), input_codes=codes)["logits"]
        return Seq2SeqLMOutput(logits=torch.from_numpy(logits).flatten(0, 1), cache=steps if use_cache else None)

    def _decode(self, codes: Any, **_: Any) -> Any:
        progress.report("decoding the audio")
        values = run_part(self._engine, CODEC, audio_codes=codes[0].numpy())["audio_values"]
        return SimpleNamespace(audio_values=torch.from_numpy(values))

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """The call has been checked, and with better messages."""

    def _prepare_generated_length(self, **known: Any) -> Any:
        settings = super()._prepare_generated_length(**known)
        # The last new token is never fed back, so it needs no position.
        check_positions(facts_of(self._engine)[0], settings.max_length - 1, "Lower max_new_tokens.")
        # Guidance runs each text a second time, without its words.
        rows = len(known["inputs_tensor"]) * (2 if (settings.guidance_scale or 1) > 1 else 1)
        check_cache(self._engine, rows, settings.max_length)
        return settings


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

    return MusicGenAdapter(engine, configs.model, configs.generation)


def music_arguments(spec: ForwardSpec, configs: Configs, inputs: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `generate`, checked before any work starts."""
    inputs, given = merge_inputs(inputs, keywords)
    for reason, names in _REFUSED.items():
        if refused := [name for name in names if given.pop(name, None) is not None]:
            raise Error(f"The setting {refused[0]} is not supported: {reason}. Leave it out.")
    prompt = {name: value for name in _DECODER_INPUTS if (value := given.pop(name, None)) is not None}
    own = {name: value for name, value in given.items() if name not in ("input_ids", "attention_mask")}
    _check(effective_settings(configs.generation, own, configs.model.decoder.vocab_size, ()))
    arrays = validate_inputs(spec, {**take_text(spec, configs, inputs, given), **prompt})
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
    with apply_patches([noting]), explain_errors("Generation failed", "Check the settings that were passed."):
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
