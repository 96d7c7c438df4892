"""HY-V4-VL, whose vision encoder resizes its position embeddings by a factor that it computes in Python."""

from __future__ import annotations

from typing import Any

import torch

from nbtools.patching import Patch


def resize_position_embeddings(module: Any, embeddings: torch.Tensor, height: Any, width: Any) -> torch.Tensor:
    """Sample the table at the centres of a grid that is, as in the original, a tenth of a patch larger."""
    side = module.position_edge
    table = module.position_embedding.weight[1:].T.reshape(1, -1, side, side)
    places = torch.arange(embeddings.shape[0])
    centres = [(places % width + 0.5) / (width + 0.1), (places // width + 0.5) / (height + 0.1)]
    grid = 2 * torch.stack(centres, dim=-1)[None, None] - 1
    sampled = torch.nn.functional.grid_sample(table, grid, module.config.interpolate_mode, "border", False)
    return sampled[:, :, 0].transpose(1, 2)


def list_patches(source: str) -> list[Patch]:
    reason = "A trace would fix the factor. The patch samples the table at coordinates, which are tensors."
    return [Patch(f"{source}.HYV4VLVisionPatchEmbed.interpolate_pos_encoding", resize_position_embeddings, reason)]
