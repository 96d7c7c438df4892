"""Image-to-text encoder-decoders: TrOCR, every other `VisionEncoderDecoderModel`, and Pix2Struct."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import transformers

from nbtools.bundle.specs import EncoderInputSpec
from nbtools.conversion.family import Family, has_head
from nbtools.conversion.options import Options
from nbtools.conversion.plan import SOURCE_LENGTH, Plan
from nbtools.models.common.encoder_decoder import EncoderDecoder
from nbtools.models.common.plans import get_height_and_width
from nbtools.models.common.tiny import TOKENS, build_byte_tokenizer, build_seeded, build_tiny_config

_IMAGE_SIZE = 16
_PATCH_SIZE = 4


def matches(config: transformers.PreTrainedConfig, classes: Sequence[str]) -> bool:
    is_known = config.model_type in ("vision-encoder-decoder", "pix2struct")
    return is_known and has_head(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, config, classes)


def plan(model: transformers.PreTrainedModel, options: Options) -> Plan:
    config = model.get_encoder().config
    if model.config.model_type == "pix2struct":
        # Any number of patches, each led by its row and its column.
        source = EncoderInputSpec("flattened_patches", "image", is_masked=True)
        return EncoderDecoder(model, source, [SOURCE_LENGTH, 2 + config.patch_embed_hidden_size]).plan(options.layout)
    source = EncoderInputSpec("pixel_values", "image", is_masked=False)
    return EncoderDecoder(model, source, [config.num_channels, *get_height_and_width(config.image_size)]).plan(
        options.layout
    )


def load_processor(name: str, **options: Any) -> Any:
    """Load the processor. If the checkpoint names no class, TrOCR's pairs its image processor and tokenizer."""
    found = transformers.AutoProcessor.from_pretrained(name, **options)
    return found if hasattr(found, "image_processor") else transformers.TrOCRProcessor.from_pretrained(name, **options)


def build_tiny_vision_encoder_decoder(decoder_type: str, **settings: Any) -> transformers.PreTrainedModel:
    """Build a tiny ViT encoder with a decoder of `decoder_type`, whose config takes `settings`."""
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        build_tiny_config("vit", image_size=_IMAGE_SIZE, patch_size=_PATCH_SIZE),
        build_tiny_config(decoder_type, **settings),
    )
    pixels = transformers.ViTImageProcessorPil(size={"height": _IMAGE_SIZE, "width": _IMAGE_SIZE})
    processor = transformers.TrOCRProcessor(pixels, build_byte_tokenizer())
    model = build_seeded(lambda: transformers.VisionEncoderDecoderModel(config), processor)
    model.generation_config.decoder_start_token_id = TOKENS["bos_token_id"]
    return model


def build_tiny_pix2struct(**settings: Any) -> transformers.PreTrainedModel:
    """Build a tiny Pix2Struct. `settings` go to the decoder's config."""
    sizes = {"d_kv": 8, "d_ff": 48}
    vision = build_tiny_config("pix2struct_vision_model", **sizes, patch_embed_hidden_size=3 * _PATCH_SIZE**2)
    distances = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
    text = build_tiny_config("pix2struct_text_model", **{**sizes, **distances, **settings})
    config = transformers.Pix2StructConfig(text_config=text.to_dict(), vision_config=vision.to_dict())
    patches = transformers.Pix2StructImageProcessorPil(patch_size={"height": _PATCH_SIZE, "width": _PATCH_SIZE})
    processor = transformers.Pix2StructProcessor(patches, build_byte_tokenizer())
    return build_seeded(lambda: transformers.Pix2StructForConditionalGeneration(config), processor)


FAMILY = Family(
    name="vision_to_text",
    tasks=("image-to-text", "image-to-text-with-past", "image-text-to-text"),
    auto_class=transformers.AutoModelForImageTextToText,
    matches=matches,
    plan=plan,
    patches=lambda model: [],
    load_processor=load_processor,
    tiny={
        "trocr": partial(build_tiny_vision_encoder_decoder, "trocr"),
        "vision-encoder-decoder": partial(build_tiny_vision_encoder_decoder, "gpt2"),
        "pix2struct": build_tiny_pix2struct,
    },
)
