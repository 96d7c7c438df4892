"""Longformer and LED: attention within a window, and to and from a few global tokens."""

from __future__ import annotations

from typing import Any

import torch

from nbtools.patching import Patch


def attend(
    attention: Any, hidden_states: torch.Tensor, is_index_masked: Any, is_index_global_attn: Any, **_: Any
) -> tuple[torch.Tensor]:
    """Compute the layer's self-attention, in memory that grows with the length and not with its square."""
    is_padding, is_global = is_index_masked, is_index_global_attn
    positions = torch.arange(hidden_states.shape[1])
    # The first position always counts as a candidate, so that there is at least one.
    is_candidate = is_global.any(0) | (positions == 0)
    candidates = is_candidate.nonzero()[:, 0]

    def project(name: str, states: torch.Tensor) -> torch.Tensor:
        heads: torch.Tensor = getattr(attention, name)(states).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        return heads * attention.head_dim**-0.5 if name.startswith("query") else heads

    query, key, value = (project(name, hidden_states) for name in ("query", "key", "value"))
    reach = attention.one_sided_attn_window_size
    local = _attend_locally(query, key, value, ~is_padding & ~is_global, is_global, candidates, reach)
    scores = project("query_global", hidden_states[:, candidates]) @ project("key_global", hidden_states).mT
    overall = _hide(scores, ~is_padding[:, None, None]).softmax(-1) @ project("value_global", hidden_states)
    mixed = torch.where(is_global[:, None, :, None], overall[:, :, is_candidate.long().cumsum(0) - 1], local)
    return (mixed.transpose(1, 2).flatten(2).masked_fill(is_padding[..., None], 0),)


def _attend_locally(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    is_local: torch.Tensor,
    is_global: torch.Tensor,
    candidates: torch.Tensor,
    reach: int,
) -> torch.Tensor:
    """Let each block of `reach` queries attend to three blocks of keys, and to the global tokens."""
    length = query.shape[2]
    positions = torch.arange(length)
    # One block more than needed, since the tracer would take a single block for a constant.
    starts = torch.arange(length // reach + 2)[:, None] * reach
    own, near = torch.arange(reach), torch.arange(-reach, 2 * reach)
    queries, keys = (starts + own).clamp(max=length - 1), (starts + near).clamp(0, length - 1)
    is_seen = (is_local[:, keys] & (keys == starts + near))[:, None, :, None] & ((own[:, None] - near).abs() <= reach)
    blocks = query[:, :, queries]
    near_scores = _hide(blocks @ key[:, :, keys].mT, is_seen)
    far_scores = _hide(blocks @ key[:, :, None, candidates].mT, is_global[:, None, None, None, candidates])
    weights = torch.cat([near_scores, far_scores], dim=-1).softmax(-1)
    far_weights = weights.index_select(-1, torch.arange(candidates.shape[0]) + 3 * reach)
    mixed = weights[..., : 3 * reach] @ value[:, :, keys] + far_weights @ value[:, :, None, candidates]
    return mixed.flatten(2, 3)[:, :, positions]


def _hide(scores: torch.Tensor, is_seen: torch.Tensor) -> torch.Tensor:
    return torch.where(is_seen, scores, torch.finfo(scores.dtype).min)


def _leave_unpadded(_encoder: Any, pad_token_id: int, **inputs: Any) -> tuple[Any, ...]:
    return 0, *inputs.values()


def list_patches(source: str) -> list[Patch]:
    encoder, attention = (
        ("LEDEncoder", "LEDEncoderSelfAttention")
        if source.endswith("led")
        else ("LongformerModel", "LongformerSelfAttention")
    )
    return [
        Patch(
            f"{source}.{attention}.forward",
            attend,
            "The attention cuts its input into overlapping views and branches on the global tokens, which a trace "
            "cannot follow. The patch gathers each window, and finds the global tokens in the graph.",
            name="gathered_windows",
        ),
        Patch(
            f"{source}.{encoder}._pad_to_window_size",
            _leave_unpadded,
            "The model pads only if the length asks for it. The patched attention takes any length.",
            name="no_window_padding",
        ),
    ]
