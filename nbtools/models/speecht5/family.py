"""SpeechT5 from text to speech: an encoder, a cached decoder step, the postnet, and the vocoder if there is one.

The prenet's dropout is on at inference by design. Its mask is an input of the decoder.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from nbtools.bundle.specs import AudioSpec, InputSpec
from nbtools.compat import transformers_caches
from nbtools.conversion.options import Options
from nbtools.conversion.plan import BATCH, LENGTH, Plan
from nbtools.models.common.audio_plan import (
    ENCODED,
    FRAMES,
    TextToAudioPlanner,
    build_decoder_keywords,
    compute_cross_cache,
)
from nbtools.models.common.forward_family import ForwardFamily, match_classes
from nbtools.models.common.tiny import build_byte_tokenizer, build_seeded, build_tiny_config
from nbtools.models.speecht5.forward import POSTNET, VOCODER
from nbtools.models.speecht5.parity import SpeechCase
from nbtools.models.speecht5.prenet import patch_dropout
from nbtools.models.speecht5.vocoder import attach_vocoder, get_vocoder_origin
from nbtools.patching import Patch, apply_patches

_NO_VOCODER = "No vocoder was given, so generate() ends at the spectrogram. For audio, export with vocoder=."
_SMALL = {
    "encoder_layers": 1,
    "num_mel_bins": 16,
    "speaker_embedding_dim": 12,
    "speech_decoder_prenet_units": 16,
    "speech_decoder_postnet_layers": 2,
    "speech_decoder_postnet_units": 16,
    "encoder_max_relative_position": 6,
    "max_text_positions": 100,
    "max_speech_positions": 1000,
}
_SMALL_VOCODER = {
    "upsample_initial_channel": 8,
    "upsample_rates": [16, 16],
    "upsample_kernel_sizes": [32, 32],
    "resblock_kernel_sizes": [3],
    "resblock_dilation_sizes": [[3]],
}
# A bias for the stop logits, with which a tiny model generates for a while.
_RARE_STOP = -1.2


def plan(model: PreTrainedModel, options: Options) -> Plan:
    """Plan the encoder, the decoder, the postnet and, if the model has one, the vocoder."""
    config = model.config
    vocoder, origin = getattr(model, "vocoder", None), get_vocoder_origin(model)
    planner = TextToAudioPlanner(
        model, _layers(model), config.vocab_size, config.max_text_positions, config.max_speech_positions
    )
    mask_shape = config.speech_decoder_prenet_layers, LENGTH, config.speech_decoder_prenet_units
    inputs = {
        "decoder_input_values": InputSpec("values", (BATCH, LENGTH, config.num_mel_bins)),
        "speaker_embeddings": InputSpec("values", (BATCH, config.speaker_embedding_dim)),
        "prenet_mask": InputSpec("ids", mask_shape, "int64", (0, 1)),
    }
    positions = InputSpec("ids", (LENGTH,), "int64", (0, config.max_speech_positions - 1))
    mels = InputSpec("values", (BATCH, FRAMES, config.num_mel_bins))
    parts = [
        planner.plan_encoder(model.speecht5.encoder, _encode),
        planner.plan_decoder({**inputs, "decoder_position_ids": positions}, ("frames", "stop_logits"), _decode),
        planner.plan_postprocessor(POSTNET, {"frames": mels}, "spectrogram", _run_postnet),
        *([planner.plan_postprocessor(VOCODER, {"spectrogram": mels}, "waveform", _run_vocoder)] if vocoder else []),
    ]
    audio = AudioSpec(
        "speech",
        vocoder.config.sampling_rate if vocoder else None,
        keep_rate=config.speech_decoder_prenet_dropout,
        vocoder_id=origin.hub_id,
        vocoder_revision=origin.revision,
    )
    return replace(
        planner.plan(parts, inputs, "spectrogram", _run_whole_model, audio), notes=() if vocoder else (_NO_VOCODER,)
    )


def _layers(model: Any) -> Any:
    return model.speecht5.decoder.wrapped_decoder.layers


def _encode(model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Mapping[str, Any]:
    states = model.speecht5.encoder(input_ids, attention_mask, return_dict=True).last_hidden_state
    return {ENCODED: states, **compute_cross_cache(_layers(model), states)}


def _decode(model: Any, cache: Any, attention_mask: Any, **inputs: Any) -> Mapping[str, Any]:
    """transformers runs the prenet over all earlier frames, only to count positions. Here those are an input."""
    decoder, heads = model.speecht5.decoder, model.speech_decoder_postnet

    def add_positions(self: Any, states: Any) -> Any:
        return states + self.alpha * self.pe.index_select(1, inputs["decoder_position_ids"])

    positions_patch = Patch(
        (decoder.prenet.encode_positions, "forward"), add_positions, "A step does not start at position 0."
    )
    with apply_patches([positions_patch, patch_dropout(model, inputs["prenet_mask"])]):
        states = decoder(
            inputs["decoder_input_values"],
            inputs["decoder_attention_mask"],
            speaker_embeddings=inputs["speaker_embeddings"],
            **build_decoder_keywords(cache, attention_mask),
        ).last_hidden_state
    frames = heads.feat_out(states).view(states.shape[0], -1, model.config.num_mel_bins)
    return {"frames": frames, "stop_logits": heads.prob_out(states), transformers_caches.ARGUMENT: cache}


def _run_postnet(model: Any, frames: torch.Tensor) -> Mapping[str, Any]:
    return {"spectrogram": model.speech_decoder_postnet.postnet(frames)}


def _run_vocoder(model: Any, spectrogram: torch.Tensor) -> Mapping[str, Any]:
    return {"waveform": model.vocoder(spectrogram)}


def _run_whole_model(model: Any, prenet_mask: torch.Tensor, **inputs: Any) -> Mapping[str, Any]:
    with apply_patches([patch_dropout(model, prenet_mask)]):
        return dict(model(**inputs, use_cache=False, return_dict=True))


def build_tiny(**settings: Any) -> PreTrainedModel:
    """Build a tiny SpeechT5 that rarely stops. Its vocoder is the attribute `.vocoder`, and not a submodule."""
    config = build_tiny_config("speecht5", **{**_SMALL, **settings})
    model = build_seeded(lambda: transformers.SpeechT5ForTextToSpeech(config), build_byte_tokenizer())
    model.speech_decoder_postnet.prob_out.bias.data.fill_(_RARE_STOP)
    # Otherwise attention would make all positions alike, and the speech one constant frame.
    model.speecht5.decoder.prenet.encode_positions.alpha.data.fill_(3)
    for layer in _layers(model):
        for attention in (layer.self_attn, layer.encoder_attn):
            attention.out_proj.weight.data.mul_(0.3)
    vocoder_config = transformers.SpeechT5HifiGanConfig(model_in_dim=config.num_mel_bins, **_SMALL_VOCODER)
    vars(model)["vocoder"] = build_seeded(lambda: transformers.SpeechT5HifiGan(vocoder_config), None)
    return model


class _SpeechFamily(ForwardFamily):
    """Attaches the vocoder to the model before it is traced."""

    def completed(self, model: Any, options: Options) -> Any:
        vocoder = options.get_family_option("vocoder", getattr(model, "vocoder", None))
        return model if vocoder is None else attach_vocoder(model, vocoder, Options(cache_dir=options.cache_dir))


FAMILY = _SpeechFamily(
    name="speecht5",
    tasks=("text-to-speech", "text-to-audio"),
    class_name="SpeechT5ForTextToSpeech",
    matches=match_classes("speecht5", "SpeechT5ForTextToSpeech"),
    plan=plan,
    own_options={"vocoder": "SpeechT5"},
    test_case=SpeechCase,
    tiny={"speecht5": build_tiny},
)
