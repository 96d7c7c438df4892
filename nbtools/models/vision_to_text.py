"""An image in, text out: TrOCR and every other `VisionEncoderDecoderModel`, and Pix2Struct."""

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
from nbtools.models.common.plans import sides_of
from nbtools.models.common.tiny import TOKENS, built, byte_tokenizer, small_config

_SIDE = 16
_PATCH = 4


def matches(config: Any, classes: Sequence[str]) -> bool:
    is_known = config.model_type in ("vision-encoder-decoder", "pix2struct")
    return is_known and has_head(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, config, classes)


def plan(model: Any, options: Options) -> Plan:
    config = model.get_encoder().config
    if model.config.model_type == "pix2struct":
        # Any number of patches, each led by its row and its column.
        source = EncoderInputSpec("flattened_patches", "image", is_masked=True)
        return EncoderDecoder(model, source, [SOURCE_LENGTH, 2 + config.patch_embed_hidden_size]).plan(options.layout)
    source = EncoderInputSpec("pixel_values", "image", is_masked=False)
    return EncoderDecoder(model, source, [config.num_channels, *sides_of(config.image_size)]).plan(options.layout)


def load_processor(name: str, **options: Any) -> Any:
    """A checkpoint that names no processor class gives only one half. TrOCR's class is a plain pair of the two."""
    found = transformers.AutoProcessor.from_pretrained(name, **options)
    return found if hasattr(found, "image_processor") else transformers.TrOCRProcessor.from_pretrained(name, **options)


def small_reader(decoder_type: str, **settings: Any) -> Any:
    """`settings` go to the decoder."""
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        small_config("vit", image_size=_SIDE, patch_size=_PATCH), small_config(decoder_type, **settings)
    )
    pixels = transformers.ViTImageProcessorPil(size={"height": _SIDE, "width": _SIDE})
    processor = transformers.TrOCRProcessor(pixels, byte_tokenizer())
    model = built(lambda: transformers.VisionEncoderDecoderModel(config), processor)
    model.generation_config.decoder_start_token_id = TOKENS["bos_token_id"]
    return model


def small_pix2struct(**settings: Any) -> Any:
    """`settings` go to the decoder."""
    sizes = {"d_kv": 8, "d_ff": 48}
    vision = small_config("pix2struct_vision_model", **sizes, patch_embed_hidden_size=3 * _PATCH**2)
    distances = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
    text = small_config("pix2struct_text_model", **{**sizes, **distances, **settings})
    config = transformers.Pix2StructConfig(text_config=text.to_dict(), vision_config=vision.to_dict())
    patches = transformers.Pix2StructImageProcessorPil(patch_size={"height": _PATCH, "width": _PATCH})
    processor = transformers.Pix2StructProcessor(patches, byte_tokenizer())
    return built(lambda: transformers.Pix2StructForConditionalGeneration(config), processor)


FAMILY = Family(
    name="vision_to_text",
    tasks=("image-to-text", "image-to-text-with-past", "image-text-to-text"),
    auto_class=transformers.AutoModelForImageTextToText,
    matches=matches,
    plan=plan,
    patches=lambda model: [],
    load_processor=load_processor,
    tiny={
        "trocr": partial(small_reader, "trocr"),
        "vision-encoder-decoder": partial(small_reader, "gpt2"),
        "pix2struct": small_pix2struct,
    },
)
