"""The sweep's test cases: padded batches, at shapes that the export neither traces nor verifies."""

from __future__ import annotations

from typing import Any

import torch

from nbtools.models.common.tiny import TOKENS

# The number of tokens in each row. The first case crosses the tiny models' windows and chunks.
_LENGTHS = ((21, 13, 6), (7,))
_IMAGE_BATCHES = (5, 1)
_FIRST_BYTE = 3


def make_test_cases(mapping: str, model: Any) -> list[dict[str, Any]]:
    """Make the keywords of each call to `generate` or `forward`."""
    rng = torch.Generator().manual_seed(0)
    if mapping == "image-classification":
        return [_make_images(model, rows, rng) for rows in _IMAGE_BATCHES]
    if mapping == "image-text":
        raise NotImplementedError("The sweep cannot make an image input for it.")
    pads_left = mapping != "masked-lm" and not model.config.is_encoder_decoder
    return [_make_tokens(lengths, pads_left, rng) for lengths in _LENGTHS]


def _make_tokens(lengths: tuple[int, ...], pads_left: bool, rng: torch.Generator) -> dict[str, Any]:
    token_ids = torch.randint(_FIRST_BYTE, TOKENS["vocab_size"], (len(lengths), max(lengths)), generator=rng)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if pads_left else mask
    return {"input_ids": token_ids.masked_fill(mask == 0, TOKENS["pad_token_id"]), "attention_mask": mask}


def _make_images(model: Any, rows: int, rng: torch.Generator) -> dict[str, Any]:
    if model.main_input_name == "input_ids":
        return {"input_ids": _make_tokens((21,) * rows, False, rng)["input_ids"]}
    size = getattr(getattr(model.config, "vision_config", model.config), "image_size", None) or 224
    height, width = (size, size) if isinstance(size, int) else size
    return {model.main_input_name: torch.randn(rows, 3, height, width, generator=rng)}
