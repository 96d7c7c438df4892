"""Patches for the vision encoders that take an image of any size as a list of patches, as Qwen-VL's do."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import generic

from nbtools.patching import Patch


def list_packed_image_patches(model: torch.nn.Module) -> list[Patch]:
    """List the patches, if the model has an attention that takes the borders of images or of their windows."""
    modules = [
        each
        for each in model.modules()
        if type(each).__name__.endswith("Attention") and "cu_seqlens" in inspect.signature(each.forward).parameters
    ]
    configs = [each.config for each in modules if hasattr(each, "config")]
    if not configs:
        return []
    find_attention = ALL_ATTENTION_FUNCTIONS.get_interface

    def passes_borders(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        return any(config is each for each in configs) or generic.is_flash_attention_requested(config, *args, **kwargs)

    bags = Patch("torch.nn.functional.embedding_bag", _sum_bags, "The original fixes the number of bags.")
    has_bags = any("embedding_bag" in inspect.unwrap(type(each).forward).__code__.co_names for each in model.modules())
    return [
        *[bags] * has_bags,
        Patch(
            "transformers.utils.generic.is_flash_attention_requested",
            passes_borders,
            "The vision attention loops over the windows of an image in Python. This takes its other path, which "
            "hands their borders to one call.",
            name="window_borders",
        ),
        Patch(
            (ALL_ATTENTION_FUNCTIONS, "get_interface"),
            lambda _, *args: _with_window_mask(find_attention(*args)),
            "Those borders become an attention mask, so that the graph takes any number of windows.",
            name="window_mask",
        ),
        Patch(
            "transformers.vision_utils.get_vision_window_index",
            _order_by_window,
            "The original makes Python numbers of the image's size. This sorts its patches by window with tensors.",
            name="window_order",
        ),
    ]


def _with_window_mask(attend: Callable[..., Any]) -> Callable[..., Any]:
    def attend_within_windows(module: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if (borders := kwargs.pop("cu_seq_lens_q", None)) is not None:
            windows = (torch.arange(query.shape[2])[:, None] >= borders).sum(dim=1)
            is_hidden = windows[:, None] != windows
            kwargs["attention_mask"] = (is_hidden * torch.finfo(query.dtype).min)[None, None]
        return attend(module, query, *args, **kwargs)

    return attend_within_windows


def _sum_bags(indices: torch.Tensor, table: torch.Tensor, per_sample_weights: torch.Tensor, mode: str) -> torch.Tensor:
    """Interpolate position embeddings, as a weighted sum of rows of the table."""
    return (table[indices] * per_sample_weights[..., None]).sum(dim=1)


def _order_by_window(
    grid_thw: torch.Tensor, spatial_merge_size: int, window_size: int, patch_size: int, kwargs: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Order one image's merged patches window by window. Return that order, and the borders between the windows."""
    side = window_size // spatial_merge_size // patch_size
    height, width = grid_thw[0, 1] // spatial_merge_size, grid_thw[0, 2] // spatial_merge_size
    places = torch.arange((height * width).item())
    per_row = width // side + 1
    windows = places // width // side * per_row + places % width // side
    order = (windows * height * width + places).argsort()
    numbers = torch.arange(((height // side + 1) * per_row + 1).item())
    return order, (windows < numbers[:, None]).sum(dim=1) * spatial_merge_size**2
