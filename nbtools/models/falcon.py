"""Falcon: rotary or alibi, with one shared key head or several groups."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from nbtools.models.common.rope import list_rope_patches
from nbtools.models.common.tiny import small_decoder
from nbtools.models.decoder import particular
from nbtools.patching import Patch

_ALIBI_REASON = (
    "Falcon multiplies its alibi slopes and positions in bfloat16, for which ONNX Runtime has no CPU kernel. "
    "Plain float32 would drift from PyTorch as the text grows, so the patch keeps each rounding and multiplies in "
    "float32."
)


def alibi_in_float32(slopes: Any, attention_mask: Any, num_heads: int, dtype: Any) -> Any:
    positions = (attention_mask.cumsum(dim=-1) - 1) * attention_mask
    bias = _rounded(slopes.view(-1, 1) * _rounded(positions.float())[:, None, :])
    return bias.reshape(attention_mask.shape[0] * num_heads, 1, -1).to(dtype)


def _rounded(x: Any) -> Any:
    return x.bfloat16().float()


def patches(model: Any) -> list[Patch]:
    if not model.config.alibi:
        return list_rope_patches(model)
    # Only now, since every export imports this file.
    from transformers.models.falcon import modeling_falcon

    # At position 1, each head's bias is its slope.
    heads = model.config.num_attention_heads
    slopes = modeling_falcon.build_alibi_tensor(torch.ones(1, 2, dtype=torch.long), heads, torch.float32)[:, 0, 1]
    replacement = partial(alibi_in_float32, slopes.clone())
    return [Patch((modeling_falcon, "build_alibi_tensor"), replacement, _ALIBI_REASON, name="alibi_in_float32")]


FAMILY = particular("falcon", patches=patches, tiny={"falcon": partial(small_decoder, "falcon")})
