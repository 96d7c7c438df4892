"""Qwen2-Audio, which runs its audio encoder inside `forward` and has no method for that alone."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nbtools.compat.audio_models import count_qwen2_audio_frames
from nbtools.models.multimodal import family
from nbtools.models.multimodal.tiny import build_tiny_qwen2_audio


def encode(model: Any, input_features: torch.Tensor, feature_attention_mask: torch.Tensor) -> torch.Tensor:
    """Encode the recordings, and keep the embeddings of their real frames."""
    base = model.base_model
    heard, kept = count_qwen2_audio_frames(base.audio_tower, feature_attention_mask.sum(dim=-1))
    positions = base.audio_tower.config.max_source_positions
    is_padding = torch.arange(positions) >= heard[:, None]
    mask = (is_padding * torch.finfo(input_features.dtype).min)[:, None, None].expand(-1, 1, positions, -1)
    features = base.multi_modal_projector(base.audio_tower(input_features, attention_mask=mask).last_hidden_state)
    return features[torch.arange(features.shape[1]) < kept[:, None]]


FAMILY = replace(
    family.FAMILY,
    name="qwen2_audio",
    matches=lambda config, classes: config.model_type == "qwen2_audio" and family.matches(config, classes),
    plan=partial(family.plan, encode=encode),
    tiny={"qwen2_audio": build_tiny_qwen2_audio},
)
