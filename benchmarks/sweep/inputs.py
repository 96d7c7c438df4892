"""The sweep's test cases: padded batches, at shapes that the export neither traces nor verifies."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch

from nbtools.bundle.specs import TextSpec
from nbtools.data.dummy_media import draw_item, draw_prompts
from nbtools.models import qwen2_audio
from nbtools.models.common.tiny import TOKENS
from nbtools.models.multimodal.encoder import encode_with_model, find_media

# The number of tokens in each row. The first case crosses the tiny models' windows and chunks.
_LENGTHS = ((21, 13, 6), (7,))
# As `draw_item` takes them. The export verifies at none of these.
_IMAGE_SIZES = ((5, 2), (2, 6))
_IMAGE_BATCHES = (5, 1)
_FIRST_BYTE = 3


def make_test_cases(mapping: str, model: Any) -> list[dict[str, Any]]:
    """Make the keywords of each call to `generate` or `forward`."""
    rng = torch.Generator().manual_seed(0)
    if mapping == "image-classification":
        return [_make_images(model, rows, rng) for rows in _IMAGE_BATCHES]
    if reads_images(mapping, model):
        return _make_image_prompts(model, rng)
    if find_media_kind(mapping, model) == "audio":
        return _make_media_prompts(model, "audio", rng)
    pads_left = mapping != "masked-lm" and not model.config.is_encoder_decoder
    return [_make_tokens(lengths, pads_left, rng) for lengths in _LENGTHS]


def reads_images(mapping: str, model: Any) -> bool:
    """The image-text mapping also has a plain language model, whose config has nothing nested and no patch size."""
    return mapping == "image-text" and bool(model.config.sub_configs or hasattr(model.config, "patch_size"))


def find_media_kind(mapping: str, model: Any) -> str | None:
    """Say what a decoder has to read beside text. Those in the seq2seq mapping read audio."""
    if model.config.is_encoder_decoder:
        return None
    return "image" if reads_images(mapping, model) else "audio" if mapping == "seq2seq" else None


def _make_image_prompts(model: Any, rng: torch.Generator) -> list[dict[str, Any]]:
    if model.main_input_name == "flattened_patches":
        width = model.config.vision_config.patch_embed_hidden_size + 2
        return [{"flattened_patches": torch.rand(rows, 11, width, generator=rng) * 4} for rows in _IMAGE_BATCHES]
    if model.main_input_name == "pixel_values":
        return [_make_images(model, rows, rng) for rows in _IMAGE_BATCHES]
    return _make_media_prompts(model, "image", rng)


def _make_media_prompts(model: Any, kind: Any, rng: torch.Generator) -> list[dict[str, Any]]:
    """Make prompts with images or recordings, and one of text alone.

    Where the layout of those inputs is unknown, there is only the latter. That shows whether PyTorch runs the model, so
    that it counts against the export.
    """
    text = _make_tokens(_LENGTHS[0], not model.config.is_encoder_decoder, rng)
    try:
        prompts = _draw_media_prompts(model, kind)
        model(**prompts)
    except Exception:
        return [text]
    return [text, prompts]


def _draw_media_prompts(model: Any, kind: Any) -> dict[str, torch.Tensor]:
    """Draw a batch with two items in one row, and one in the other."""
    encode = qwen2_audio.encode if model.config.model_type == "qwen2_audio" else partial(encode_with_model, kind)
    media = find_media(model, kind, getattr(model.config, f"{kind}_token_id"), encode)
    items = (draw_item(media, size, np.random.default_rng(0)) for size in _IMAGE_SIZES)
    counts = [len(encode(model, **_to_tensors(item))) for item in items]
    keywords = signature(model.forward).parameters
    media = replace(
        media,
        dummy_items=tuple((*size, count) for size, count in zip(_IMAGE_SIZES, counts, strict=True)),
        token_type_inputs=tuple(name for name in ("token_type_ids", "mm_token_type_ids") if name in keywords),
        reserved_token_ids=(*range(_FIRST_BYTE), media.token_id),
    )
    return _to_tensors(draw_prompts(TextSpec(TOKENS["vocab_size"], media=media), [2, 1]))


def _to_tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _make_tokens(lengths: tuple[int, ...], pads_left: bool, rng: torch.Generator) -> dict[str, Any]:
    token_ids = torch.randint(_FIRST_BYTE, TOKENS["vocab_size"], (len(lengths), max(lengths)), generator=rng)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if pads_left else mask
    return {"input_ids": token_ids.masked_fill(mask == 0, TOKENS["pad_token_id"]), "attention_mask": mask}


def _make_images(model: Any, rows: int, rng: torch.Generator) -> dict[str, Any]:
    if model.main_input_name == "input_ids":
        return {"input_ids": _make_tokens((21,) * rows, False, rng)["input_ids"]}
    config = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", model.config)
    size = getattr(config, "image_size", None) or 224
    height, width = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.randn(rows, 3, height, width, generator=rng)}
