"""The patch for Gemma 4's vision encoder, which averages squares of patches by their positions."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from nbtools.compat.transformers_models import POOL_BY_POSITIONS
from nbtools.patching import Patch


def list_pooling_patches(model: Any) -> list[Patch]:
    """List a patch for each module that pools in this way."""
    reason = "The original makes a Python number of the count of patches. This takes the squares' side from the config."
    return [
        Patch((module, POOL_BY_POSITIONS), partial(_pool, model.config.vision_config.pooling_kernel_size), reason)
        for module in model.modules()
        if hasattr(module, POOL_BY_POSITIONS)
    ]


def _pool(side: int, states: torch.Tensor, positions: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean of each square, and whether it has any patch. Padding is zeros, and joins the first square."""
    columns, rows = positions.clamp(min=0).unbind(dim=-1)
    per_row = (columns.amax(dim=1, keepdim=True) + 1) // side
    is_member = (rows // side * per_row + columns // side)[:, None] == torch.arange(length)[:, None]
    return (is_member.to(states.dtype) / side**2) @ states, is_member.any(dim=2)
