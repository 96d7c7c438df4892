"""Patches for LLaVA-NeXT, which chooses a grid of tiles and the padding to cut off with Python numbers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbtools.compat.torch_export import assume
from nbtools.patching import Patch

_REASON = "The original branches on the image's size in Python. This computes the same with tensors."
# The original rounds to seven digits before it cuts the fraction off.
_ROUNDING = 5e-8


def list_anyres_patches(model: Any) -> list[Patch]:
    """List the patches, if the model's module has these functions."""
    module = sys.modules[type(model.base_model).__module__]
    if not hasattr(module, "image_size_to_num_patches"):
        return []
    encode = model.base_model.get_image_features
    given_tiles: list[int] = []

    def note_tiles(_: Any, pixel_values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        given_tiles[:] = [pixel_values.shape[1]]
        return encode(pixel_values, *args, **kwargs)

    def count_tiles(image_size: torch.Tensor, grid_pinpoints: Sequence[Sequence[int]], patch_size: int) -> Any:
        rows, columns = _choose_grid(image_size, grid_pinpoints, patch_size)
        count = (rows * columns + 1).item()
        assume(count > 1)
        assume(count <= given_tiles[0])
        return count

    replacements: dict[str, Callable[..., Any]] = {
        "get_anyres_image_grid_shape": lambda *arguments: _choose_grid(*arguments).tolist(),
        "image_size_to_num_patches": count_tiles,
        "unpad_image": _cut_padding,
    }
    return [
        Patch((model.base_model, "get_image_features"), note_tiles, "The trace has to know that no tile is missing."),
        *(Patch((module, name), function, _REASON, name=name) for name, function in replacements.items()),
    ]


def _choose_grid(image_size: torch.Tensor, grid_pinpoints: Sequence[Sequence[int]], patch_size: int) -> torch.Tensor:
    """Choose the resolution that keeps the most of the image's pixels, and among those the first of the smallest."""
    choices, size = torch.tensor(grid_pinpoints), image_size.double()
    scales = (choices / size).amin(dim=1, keepdim=True)
    scaled = (size * scales).long()
    kept = torch.minimum(scaled[:, 0] * scaled[:, 1], image_size[0] * image_size[1])
    areas = [height * width for height, width in grid_pinpoints]
    best = (kept * (max(areas) + 1) - torch.tensor(areas)).double().argmax(dim=0, keepdim=True)
    return choices[best][0] // patch_size


def _cut_padding(tensor: torch.Tensor, original_size: torch.Tensor) -> torch.Tensor:
    """Cut the rows, or else the columns, that lie outside the image once it is fitted into the grid."""
    grid = torch.stack([torch.scalar_tensor(size, dtype=torch.int64) for size in tensor.shape[1:]])
    scale = (grid / original_size.double()).amin(dim=0)
    margins = (grid - (original_size * scale + _ROUNDING).long()) // 2
    for axis, (margin, count) in enumerate(zip(margins, (grid - 2 * margins).tolist(), strict=True), 1):
        tensor = tensor.index_select(axis, torch.arange(count) + margin)
    return tensor
