"""Falcon: rotary or alibi, with one shared key head or several groups."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from nbtools.models.common.rope import list_rope_patches
from nbtools.models.common.tiny import build_tiny_decoder
from nbtools.models.decoder import derive_family
from nbtools.patching import Patch

_ALIBI_REASON = (
    "Falcon multiplies its alibi slopes and positions in bfloat16, for which ONNX Runtime has no CPU kernel. "
    "Plain float32 would drift from PyTorch as the text grows, so the patch keeps each rounding and multiplies in "
    "float32."
)


def alibi_in_float32(slopes: torch.Tensor, attention_mask: torch.Tensor, num_heads: int, dtype: torch.dtype) -> Any:
    """Compute Falcon's alibi bias in float32, with the roundings of its bfloat16 original."""
    positions = (attention_mask.cumsum(dim=-1) - 1) * attention_mask
    bias = _round_to_bfloat16(slopes.view(-1, 1) * _round_to_bfloat16(positions.float())[:, None, :])
    return bias.reshape(attention_mask.shape[0] * num_heads, 1, -1).to(dtype)


def _round_to_bfloat16(x: torch.Tensor) -> Any:
    return x.bfloat16().float()


def patches(model: torch.nn.Module) -> list[Patch]:
    if not model.config.alibi:
        return list_rope_patches(model)
    # Only now, since every export imports this file.
    from transformers.models.falcon import modeling_falcon

    # At position 1, each head's bias is its slope.
    heads = model.config.num_attention_heads
    slopes = modeling_falcon.build_alibi_tensor(torch.ones(1, 2, dtype=torch.long), heads, torch.float32)[:, 0, 1]
    replacement = partial(alibi_in_float32, slopes.clone())
    return [Patch((modeling_falcon, "build_alibi_tensor"), replacement, _ALIBI_REASON, name="alibi_in_float32")]


FAMILY = derive_family("falcon", patches=patches, tiny={"falcon": partial(build_tiny_decoder, "falcon")})
