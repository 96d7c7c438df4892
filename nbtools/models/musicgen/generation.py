"""Generate with MusicGen's own `generate`, for its delay pattern and guidance, on an adapter that runs the graphs."""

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
from nbtools.compat.audio_models import GenerateLengthHook
from nbtools.generation.adapter import to_numpy
from nbtools.generation.configs import Configs
from nbtools.generation.result import Sound
from nbtools.generation.settings import effective_settings, without_tuning
from nbtools.generation.text_to_audio import merge_inputs, take_text
from nbtools.models.musicgen.forward import decode_codes, run_codec, split_codebooks
from nbtools.patching import Patch, apply_patches
from nbtools.runtime.audio import check_cache_memory, check_positions
from nbtools.runtime.decoder import Decoder, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward_pass import validate_inputs
from nbtools.runtime.role_runner import ENCODER_MASK, ArraysByPort


class _DelayPattern:
    """Stands in for the decoder module, of which `generate` needs only the delay pattern."""

    build_delay_pattern_mask = MusicgenForCausalLM.build_delay_pattern_mask
    apply_delay_pattern_mask = staticmethod(MusicgenForCausalLM.apply_delay_pattern_mask)

    def __init__(self, config: Any) -> None:
        self.config, self.num_codebooks = config, config.num_codebooks


class _TextEncoderAdapter(torch.nn.Module):
    """Runs the encoder graph and keeps its outputs.

    As hidden states it returns row numbers from 1. The zeros that guidance appends mark the unconditional rows.
    """

    main_input_name = "input_ids"

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> BaseModelOutput:
        progress.report("encoding")
        self._context = encode(self._engine, input_ids.numpy(), attention_mask.numpy())
        return BaseModelOutput(last_hidden_state=torch.arange(len(input_ids)) + 1)

    def select_context(self, rows: np.ndarray) -> ArraysByPort:
        """Gather the encoder's state for the row numbers `rows`.

        An unconditional row has keys and values of zero. Its mask is all ones, since some kernels return NaN otherwise.
        """
        return {
            port: np.concatenate([np.full_like(array[:1], port == ENCODER_MASK), array])[rows]
            for port, array in self._context.items()
        }


class MusicGenAdapter(GenerateLengthHook, MusicgenForConditionalGeneration):
    """A MusicGen with no weights, whose text encoder, decoder and codec run the graphs."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, engine: Engine, configs: Configs) -> None:
        PreTrainedModel.__init__(self, configs.model)
        self.generation_config = configs.generation
        self.text_encoder = _TextEncoderAdapter(engine)
        self.decoder = _DelayPattern(configs.model.decoder)
        self.audio_encoder = SimpleNamespace(decode=self._decode)
        self._engine = engine

    def get_encoder(self, modality: str | None = None) -> _TextEncoderAdapter:
        return self.text_encoder

    def forward(
        self,
        decoder_input_ids: torch.Tensor,
        encoder_outputs: Any,
        decoder_attention_mask: torch.Tensor | None = None,
        cache: Decoder | None = None,
        use_cache: bool = True,
        **_: Any,
    ) -> Any:
        decoder = cache or Decoder(self._engine, self.text_encoder.select_context(encoder_outputs[0].numpy()))
        count = decoder_input_ids.shape[1]
        progress.report(f"step {decoder.length + count}")
        codes = decoder_input_ids.numpy().reshape(-1, self.decoder.num_codebooks, count)
        logits = decode_codes(self._engine, decoder, codes, to_numpy(decoder_attention_mask))["logits"]
        return Seq2SeqLMOutput(logits=torch.from_numpy(logits).flatten(0, 1), cache=decoder if use_cache else None)

    def _decode(self, codes: torch.Tensor, **_: Any) -> Any:
        progress.report("decoding the audio")
        values = run_codec(self._engine, codes[0].numpy())
        return SimpleNamespace(audio_values=torch.from_numpy(values))

    def check_max_length(self, generation_config: Any, rows: int) -> None:
        # The last new token is never fed back, so it needs no position.
        check_positions(self._engine.bundle.forward_spec, generation_config.max_length - 1, "Lower max_new_tokens.")
        # Guidance runs each row a second time, without its text.
        copies = 2 if (generation_config.guidance_scale or 1) > 1 else 1
        check_cache_memory(self._engine, rows * copies, generation_config.max_length)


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
    """Generate music, with the arguments of the PyTorch model's `generate`."""
    arguments = build_arguments(engine.bundle.forward_spec, configs, inputs, keywords)
    with progress.task("Generating"):
        return generate_music(MusicGenAdapter(engine, configs), arguments)


def build_arguments(spec: ForwardSpec, configs: Configs, inputs: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the arguments of `generate` before any work starts, and tokenize any text."""
    inputs, given = merge_inputs(inputs, keywords)
    for reason, names in _REFUSED.items():
        if refused := [name for name in names if given.pop(name, None) is not None]:
            raise Error(f"The setting {refused[0]} is not supported: {reason}. Leave it out.")
    prompt = {name: value for name in _DECODER_INPUTS if (value := given.pop(name, None)) is not None}
    own = {name: value for name, value in given.items() if name not in ("input_ids", "attention_mask")}
    _validate_settings(effective_settings(configs.generation, own, configs.model.decoder.vocab_size, ()))
    arrays = validate_inputs(spec, {**take_text(spec, configs, inputs, given), **prompt})
    rows, codebooks = len(arrays["input_ids"]), configs.model.decoder.num_codebooks
    if "decoder_input_ids" in arrays:
        split_codebooks(arrays["decoder_input_ids"], rows, codebooks)
    return {
        **without_tuning(configs.generation, given),
        **{name: torch.tensor(array) for name, array in arrays.items()},
    }


def _validate_settings(settings: Mapping[str, Any]) -> None:
    for name in ("num_beams", "num_return_sequences"):
        if settings.get(name, 1) != 1:
            raise Error(
                f"The setting {name} is not supported: MusicGen makes one piece for each text. Repeat the text."
            )
    scale = settings.get("guidance_scale", 1)
    if not isinstance(scale, int | float) or not 1 <= scale < np.inf:
        raise Error(f"guidance_scale must be a number of 1 (no guidance) or more, not {scale!r}.")


def generate_music(model: Any, arguments: Mapping[str, Any]) -> Sound:
    """Call `generate` on the adapter or the PyTorch model. It returns no codes, so they are recorded at the codec."""
    channels: list[np.ndarray] = []
    recorder = Patch(
        (model.audio_encoder, "decode"),
        partial(_record_codes, model.audio_encoder.decode, channels),
        "To keep the codes.",
    )
    # `generate` would add its guidance to the caller's own list.
    processors = {"logits_processor": transformers.LogitsProcessorList(arguments.get("logits_processor") or [])}
    with apply_patches([recorder]), explain_errors("Generation failed", "Check the settings that were passed."):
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


def _record_codes(decode: Any, channels: list[np.ndarray], codes: torch.Tensor, **more: Any) -> Any:
    channels.append(codes[0].numpy())
    return decode(codes, **more)
