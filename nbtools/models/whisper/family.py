"""How Whisper is exported, and its tiny test model.

The encoder always reads one window of 30 seconds, so only the batch is dynamic there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import transformers

from nbtools.bundle.specs import EncoderInputSpec
from nbtools.conversion.family import Family, has_head
from nbtools.conversion.options import Options
from nbtools.conversion.plan import Plan
from nbtools.models.common.encoder_decoder import EncoderDecoder
from nbtools.models.common.tiny import BYTES, build_seeded, build_tiny_config

_LANGUAGES = ("<|en|>", "<|zh|>", "<|de|>")
# In Whisper's own order, since its code finds some of them by their distance from others.
_SPECIAL = (
    "<|endoftext|>",
    "<|startoftranscript|>",
    *_LANGUAGES,
    "<|translate|>",
    "<|transcribe|>",
    "<|startofprev|>",
    "<|nospeech|>",
    "<|notimestamps|>",
)
_POSITIONS_PER_SECOND = 50


def matches(config: transformers.PreTrainedConfig, classes: Sequence[str]) -> bool:
    return config.model_type == "whisper" and has_head(transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, config, classes)


def plan(model: transformers.PreTrainedModel, options: Options) -> Plan:
    """Plan the export of an encoder-decoder whose encoder takes one window of mel frames."""
    encoder = model.get_encoder()
    frames = model.config.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0]
    features = EncoderInputSpec("input_features", "audio", is_masked=False)
    return EncoderDecoder(model, features, [model.config.num_mel_bins, frames]).plan(options.layout)


def build_tiny_whisper(**settings: Any) -> transformers.PreTrainedModel:
    """Build a random Whisper with a one-second window, and with languages, timestamps and alignment heads."""
    ids = {symbol: index for index, symbol in enumerate([*BYTES, *_SPECIAL])}
    end = ids["<|endoftext|>"]
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": end + 1}
    sizes = {"num_mel_bins": 8, "max_source_positions": _POSITIONS_PER_SECOND, "max_target_positions": 128}
    vocabulary = {"vocab_size": len(ids) + _POSITIONS_PER_SECOND + 1, "begin_suppress_tokens": None}
    config = build_tiny_config("whisper", **{**tokens, **sizes, **vocabulary, **settings})
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[], extra_special_tokens=list(_SPECIAL[1:]))
    extractor = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins, chunk_length=1)
    processor = transformers.WhisperProcessor(extractor, tokenizer)
    model = build_seeded(lambda: transformers.WhisperForConditionalGeneration(config), processor)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=24,
        is_multilingual=True,
        lang_to_id={name: ids[name] for name in _LANGUAGES},
        task_to_id={name: ids[f"<|{name}|>"] for name in ("translate", "transcribe")},
        prev_sot_token_id=ids["<|startofprev|>"],
        no_timestamps_token_id=ids["<|notimestamps|>"],
        suppress_tokens=[ids[name] for name in _SPECIAL[1:-1]],
        begin_suppress_tokens=[end],
        max_initial_timestamp_index=5,
        alignment_heads=[[config.decoder_layers - 1, 0], [0, 1]],
    )
    return model


FAMILY = Family(
    name="whisper",
    tasks=("automatic-speech-recognition", "automatic-speech-recognition-with-past"),
    auto_class=transformers.AutoModelForSpeechSeq2Seq,
    matches=matches,
    plan=plan,
    patches=lambda model: [],
    tiny={"whisper": build_tiny_whisper},
)
