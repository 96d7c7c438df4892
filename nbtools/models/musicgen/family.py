"""MusicGen from text to music: a text encoder, a cached decoder over all codebooks, and EnCodec's decoder.

A stereo model has twice the codebooks, left and right in turn. Its codec runs once for each channel.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from nbtools.bundle.specs import AudioSpec, Axis, InputSpec
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, LENGTH, Plan
from nbtools.data.inputs import LONGEST_SOURCE
from nbtools.models.common.audio_plan import (
    ENCODED,
    FRAMES,
    TextToAudioPlanner,
    build_decoder_keywords,
    compute_cross_cache,
)
from nbtools.models.common.forward_family import ForwardFamily, match_classes
from nbtools.models.common.forward_plan import BATCH_AXIS
from nbtools.models.common.tiny import build_byte_tokenizer, build_seeded, build_tiny_config
from nbtools.models.musicgen import encodec
from nbtools.models.musicgen.forward import CODEC
from nbtools.models.musicgen.parity import MusicCase

_CODES, _CODEBOOKS = 64, 4
_SMALL_TEXT = {"d_model": 24, "d_kv": 8, "d_ff": 48, "num_layers": 1, "relative_attention_num_buckets": 8}
_SMALL_CODEC = {
    "hidden_size": 16,
    "num_filters": 4,
    "upsampling_ratios": [160],
    "sampling_rate": 8000,
    "target_bandwidths": [1.2],
    "use_causal_conv": False,
    "use_conv_shortcut": False,
}


def plan(model: PreTrainedModel, options: Options) -> Plan:
    """Plan the text encoder, the decoder and the codec."""
    config, text = model.config.decoder, model.config.text_encoder
    planner = TextToAudioPlanner(model, _layers(model), text.vocab_size, LONGEST_SOURCE, config.max_position_embeddings)
    codebooks = config.num_codebooks

    def codes(*shape: int | str, last: int = config.vocab_size) -> InputSpec:
        """Describe an input of audio codes. The id after the last code is the padding."""
        return InputSpec("ids", shape, "int64", (0, last))

    channel = codes(
        BATCH, codebooks // config.audio_channels, FRAMES, last=model.config.audio_encoder.codebook_size - 1
    )
    parts = [
        planner.plan_encoder(model.text_encoder, _encode),
        planner.plan_decoder({"input_codes": codes(BATCH, codebooks, LENGTH)}, ["logits"], _decode),
        planner.plan_postprocessor(CODEC, {"audio_codes": channel}, "audio_values", _run_codec),
    ]
    audio = AudioSpec("music", model.config.audio_encoder.sampling_rate, codebooks)
    inputs, rows = {"decoder_input_ids": codes("codebook_rows", LENGTH)}, Axis(BATCH_AXIS.typical * codebooks)
    return planner.plan(parts, inputs, "logits", _run_whole_model, audio, codebook_rows=rows)


def _layers(model: Any) -> Any:
    return model.decoder.model.decoder.layers


def _encode(model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Mapping[str, Any]:
    states = model.text_encoder(input_ids=input_ids, attention_mask=attention_mask, return_dict=True).last_hidden_state
    projected = model.enc_to_dec_proj(states) if hasattr(model, "enc_to_dec_proj") else states
    return {ENCODED: states, **compute_cross_cache(_layers(model), projected * attention_mask[..., None])}


def _decode(
    model: Any,
    input_codes: torch.Tensor,
    attention_mask: torch.Tensor,
    decoder_attention_mask: torch.Tensor,
    cache: Any,
) -> Mapping[str, Any]:
    result = model.decoder(
        input_codes.flatten(0, 1), decoder_attention_mask, **build_decoder_keywords(cache, attention_mask)
    )
    return {**result, "logits": result.logits.unflatten(0, input_codes.shape[:2])}


def _run_codec(model: Any, audio_codes: torch.Tensor) -> Mapping[str, Any]:
    return {"audio_values": model.audio_encoder.decode(audio_codes[None], [None], return_dict=True).audio_values}


def _run_whole_model(model: Any, **inputs: Any) -> Mapping[str, Any]:
    return dict(model(**inputs, use_cache=False, return_dict=True))


def build_tiny(**settings: Any) -> PreTrainedModel:
    """Build a tiny MusicGen that samples with guidance, as real ones do. `settings` go to the decoder's config."""
    codes, channels = settings.get("vocab_size", _CODES), settings.get("audio_channels", 1)
    ids = {"vocab_size": codes, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = transformers.MusicgenConfig(
        text_encoder=build_tiny_config("t5", **_SMALL_TEXT).to_dict(),
        audio_encoder=transformers.EncodecConfig(**_SMALL_CODEC, codebook_size=codes).to_dict(),
        decoder=build_tiny_config(
            "musicgen_decoder", **{**ids, "num_codebooks": _CODEBOOKS * channels, **settings}
        ).to_dict(),
    )

    # Set afterwards, since the config warns of an id beyond the codes, though the real checkpoints have it there.
    config.decoder.pad_token_id = config.decoder.bos_token_id = codes

    def build() -> Any:
        model = transformers.MusicgenForConditionalGeneration(config)
        for layer in model.audio_encoder.quantizer.layers:
            torch.nn.init.normal_(layer.codebook.embed)
        return model

    model = build_seeded(build, build_byte_tokenizer())
    for name, weight in model.audio_encoder.named_parameters():
        # The magnitudes of weight-normalized convolutions. With small ones, the audio would be the biases alone.
        if name.endswith("original0"):
            weight.data.fill_(1)
    model.generation_config.update(do_sample=True, guidance_scale=3.0, max_length=50, decoder_start_token_id=codes)
    return model


FAMILY = ForwardFamily(
    name="musicgen",
    tasks=("text-to-audio",),
    class_name="MusicgenForConditionalGeneration",
    matches=match_classes("musicgen", "MusicgenForConditionalGeneration"),
    plan=plan,
    patches=encodec.patches,
    test_case=MusicCase,
    tiny={"musicgen": build_tiny},
)
