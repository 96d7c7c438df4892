"""PEGASUS-X, whose encoder attends within blocks of tokens, and to a few learned global ones."""

from __future__ import annotations

import pkgutil
from typing import Any

import torch

from nbtools.patching import Patch, apply_patches

_UNPADDED = "The encoder pads only if the length asks for it. The patched attention takes any length."


def attend(
    attention: Any, token_hidden_states: Any, global_hidden_states: Any, attention_mask: Any, **_: Any
) -> tuple[torch.Tensor, torch.Tensor, None]:
    """Return the results for the tokens and for the global states. `attention_mask` is added to the scores."""

    def project(states: torch.Tensor) -> list[torch.Tensor]:
        projected = attention.q_proj(states) * attention.scaling, attention.k_proj(states), attention.v_proj(states)
        return [each.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for each in projected]

    query, key, value = project(token_hidden_states)
    global_query, global_key, global_value = project(global_hidden_states)
    length, size, count = query.shape[2], attention.block_size, global_key.shape[2]
    scores = [global_query @ global_key.mT, global_query @ key.mT + attention_mask[:, None, None]]
    overall = torch.cat(scores, dim=-1).softmax(-1) @ torch.cat([global_value, value], dim=2)
    # One block more than needed, since the tracer would take a single block for a constant.
    places = torch.arange(length // size + 2)[:, None] * size + torch.arange(size)
    tokens = places.clamp(max=length - 1)
    bias = torch.where(places < length, attention_mask[:, tokens], torch.finfo(query.dtype).min)[:, None, :, None]
    blocks = query[:, :, tokens]
    weights = torch.cat([blocks @ global_key[:, :, None].mT, blocks @ key[:, :, tokens].mT + bias], -1).softmax(-1)
    local = weights[..., :count] @ global_value[:, :, None] + weights[..., count:] @ value[:, :, tokens]
    results = local.flatten(2, 3)[:, :, torch.arange(length)], overall
    local, overall = (attention.out_proj(each.transpose(1, 2).flatten(2)) for each in results)
    return local, overall, None


def list_patches(source: str) -> list[Patch]:
    original = pkgutil.resolve_name(f"{source}.PegasusXEncoder").forward

    def encode_unpadded(encoder: Any, *args: Any, **kwargs: Any) -> Any:
        with apply_patches([Patch((encoder.config, "block_size"), 1, _UNPADDED)]):
            return original(encoder, *args, **kwargs)

    return [
        Patch(
            f"{source}.PegasusXGlobalLocalAttention.forward",
            attend,
            "The attention reshapes the tokens into blocks, whose number a trace would fix. The patch gathers them.",
            name="gathered_windows",
        ),
        Patch(f"{source}.PegasusXEncoder.forward", encode_unpadded, _UNPADDED, name="no_window_padding"),
    ]
