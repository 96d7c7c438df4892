"""Tiny decoders that read images or audio, each with its processor if that needs no further package."""

from __future__ import annotations

from typing import Any

import transformers

from nbtools.models.common.tiny import build_byte_tokenizer, build_seeded, build_tiny_config

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}PLACEHOLDER{% endif %}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_IMAGE_SIZE, _PATCH_SIZE = 32, 8
_MEL_BINS = 16
_AUDIO_SIZES = {"num_mel_bins": _MEL_BINS, "max_source_positions": 100}


def _build_tokenizer(**special: str) -> Any:
    """Build the byte tokenizer with further tokens, which a processor finds under the names of the keywords."""
    plain = build_byte_tokenizer()
    names = {name: getattr(plain, name) for name in ("pad_token", "bos_token", "eos_token")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, **names, **special, chat_template=plain.chat_template
    )


def _build_text_config(model_type: str, tokenizer: Any, **settings: Any) -> dict[str, Any]:
    sizes = {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "max_position_embeddings": 1024}
    return dict(build_tiny_config(model_type, **{**sizes, **settings}).to_dict())


def _build_vision_config(model_type: str) -> dict[str, Any]:
    return dict(build_tiny_config(model_type, image_size=_IMAGE_SIZE, patch_size=_PATCH_SIZE).to_dict())


def build_tiny_smolvlm(**settings: Any) -> Any:
    """Build the architecture of SmolVLM-256M, which is Idefics3. `settings` go to the decoder's config."""
    tokenizer = _build_tokenizer()
    image_processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 2 * _IMAGE_SIZE}, max_image_size={"longest_edge": _IMAGE_SIZE}
    )
    template = _TEMPLATE.replace("PLACEHOLDER", "<image>")
    processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=4, chat_template=template)
    config = transformers.Idefics3Config(
        text_config=_build_text_config("llama", tokenizer, **settings),
        vision_config=_build_vision_config("idefics3_vision"),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return build_seeded(lambda: transformers.Idefics3ForConditionalGeneration(config), processor)


def build_tiny_gemma3(**settings: Any) -> Any:
    tokenizer = _build_tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image>")
    image_processor = transformers.Gemma3ImageProcessorPil(size={"height": _IMAGE_SIZE, "width": _IMAGE_SIZE})
    template = _TEMPLATE.replace("PLACEHOLDER", tokenizer.boi_token)
    processor = transformers.Gemma3Processor(image_processor, tokenizer, chat_template=template, image_seq_length=4)
    layers = {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    config = transformers.Gemma3Config(
        text_config=_build_text_config("gemma3_text", tokenizer, **{**layers, **settings}),
        vision_config=_build_vision_config("siglip_vision_model"),
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return build_seeded(lambda: transformers.Gemma3ForConditionalGeneration(config), processor)


def build_tiny_qwen2_5_vl(**settings: Any) -> Any:
    """Its processor needs torchvision, so this model carries only a tokenizer."""
    names = ("image", "video", "vision_start", "vision_end")
    tokenizer = _build_tokenizer(**{f"{name}_token": f"<|{name}|>" for name in names})
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_build_text_config("qwen2_5_vl_text", tokenizer, **{"rope_parameters": rope, **settings}),
        vision_config={**vision, "patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names},
    )
    return build_seeded(lambda: transformers.Qwen2_5_VLForConditionalGeneration(config), tokenizer)


def build_tiny_qwen2_audio(**settings: Any) -> Any:
    tokenizer = _build_tokenizer(audio_token="<|AUDIO|>", audio_bos_token="<|audio|>", audio_eos_token="<|/audio|>")
    extractor = transformers.WhisperFeatureExtractor(feature_size=_MEL_BINS, chunk_length=2)
    template = _TEMPLATE.replace("PLACEHOLDER", "<|audio|><|AUDIO|><|/audio|>")
    processor = transformers.Qwen2AudioProcessor(extractor, tokenizer, chat_template=template)
    config = transformers.Qwen2AudioConfig(
        text_config=_build_text_config("qwen2", tokenizer, **settings),
        audio_config=build_tiny_config("qwen2_audio_encoder", d_model=32, **_AUDIO_SIZES).to_dict(),
        audio_token_index=tokenizer.audio_token_id,
    )
    return build_seeded(lambda: transformers.Qwen2AudioForConditionalGeneration(config), processor)


def build_tiny_voxtral(**settings: Any) -> Any:
    """Its processor needs mistral-common, so this model carries only a tokenizer."""
    tokenizer = _build_tokenizer(audio_token="[AUDIO]")
    # The projector reads `intermediate_size` features at once, which are those of several frames.
    config = transformers.VoxtralConfig(
        text_config=_build_text_config("llama", tokenizer, **settings),
        audio_config=build_tiny_config("voxtral_encoder", intermediate_size=128, **_AUDIO_SIZES).to_dict(),
        audio_token_id=tokenizer.audio_token_id,
    )
    return build_seeded(lambda: transformers.VoxtralForConditionalGeneration(config), tokenizer)


TINY_MODELS = {
    "idefics3": build_tiny_smolvlm,
    "gemma3": build_tiny_gemma3,
    "qwen2_5_vl": build_tiny_qwen2_5_vl,
    "voxtral": build_tiny_voxtral,
}
