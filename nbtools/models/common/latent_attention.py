"""The patch for multi-head latent attention, which DeepSeek-V2 brought and many later decoders share."""

from __future__ import annotations

from typing import Any

import torch

from nbtools.patching import Patch

_REASON = (
    "Latent attention writes the two halves of its keys into an empty tensor, which exports as two scatters over the "
    "whole cache. The patch concatenates them."
)


def expand_latents(attention: Any, latent: torch.Tensor, rotated: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute each head's keys and values from the cached latents and the rotated keys that all heads share."""
    sizes = [attention.qk_nope_head_dim, attention.v_head_dim]
    heads = attention.kv_b_proj(latent).view(latent.shape[0], latent.shape[2], -1, sum(sizes)).transpose(1, 2)
    key, value = heads.split(sizes, dim=-1)
    return torch.cat([key, rotated.expand(-1, key.shape[1], -1, -1)], dim=-1), value


def list_latent_attention_patches(model: torch.nn.Module) -> list[Patch]:
    """List a patch for each of transformers' latent attention classes that the model has."""
    kinds = dict.fromkeys(type(module) for module in model.modules() if hasattr(module, "expand_kv"))
    own = [kind for kind in kinds if kind.__module__.startswith("transformers.models.")]
    names = ["concatenated_keys", *(f"concatenated_keys_{number}" for number in range(2, len(own) + 1))]
    return [Patch((kind, "expand_kv"), expand_latents, _REASON, name) for kind, name in zip(own, names, strict=False)]
