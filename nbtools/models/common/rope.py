"""A traceable form of the rotary embeddings whose frequencies depend on the length: longrope and dynamic RoPE."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nbtools.models.common.complex_rotation import list_complex_rotation_patches
from nbtools.patching import Patch
from nbtools.patching.rope_state import find_stateful_rope_modules

_REASON = (
    "Longrope and dynamic RoPE keep their frequencies in the module, and update them from the largest position. "
    "A graph has no state, so it computes them in each pass, as a freshly loaded model does."
)


def list_rope_patches(model: torch.nn.Module) -> list[Patch]:
    """List a patch for each class of rotary embedding that updates its frequencies, or uses complex numbers."""
    classes = dict.fromkeys(type(module) for module in find_stateful_rope_modules(model))
    # A forward without transformers' decorator updates its frequencies in a way that is not known here.
    stateless = [_patch_forward(kind) for kind in classes if _has_update_decorator(kind.forward)]
    return [*stateless, *list_complex_rotation_patches(model)]


def _has_update_decorator(forward: Any) -> bool:
    def is_update(function: Any) -> bool:
        return bool(function.__code__.co_qualname.startswith("dynamic_rope_update."))

    return is_update(inspect.unwrap(forward, stop=is_update))


def _patch_forward(kind: type[torch.nn.Module]) -> Patch:
    undecorated = inspect.unwrap(kind.forward)

    def forward(self: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
        prefix, keywords = (f"{layer_type}_", {"layer_type": layer_type}) if layer_type else ("", {})
        frequencies = _compute_frequencies(self, position_ids.max() + 1, layer_type)
        return undecorated(_ModuleView(self, {f"{prefix}inv_freq": frequencies}), x, position_ids, **keywords)

    return Patch((kind, "forward"), forward, _REASON, name="stateless_rope")


def _compute_frequencies(module: Any, length: torch.Tensor, layer_type: str | None) -> torch.Tensor:
    rope_type = module.rope_type[layer_type] if layer_type else module.rope_type
    original: torch.Tensor = getattr(module, f"{layer_type}_original_inv_freq" if layer_type else "original_inv_freq")
    if rope_type == "longrope":
        parameters = module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters
        threshold = parameters["original_max_position_embeddings"]
        scaled_for = threshold + 1
    elif "dynamic" in rope_type:
        threshold, scaled_for = module.original_max_seq_len, length
    else:
        return original
    scaled, _ = ROPE_INIT_FUNCTIONS[rope_type](module.config, seq_len=scaled_for, layer_type=layer_type)
    return torch.where(length > threshold, scaled, original)


class _ModuleView:
    """Reads like `module`, except for the attributes in `overrides`. Tracing must not write to the user's model."""

    def __init__(self, module: torch.nn.Module, overrides: dict[str, torch.Tensor]) -> None:
        vars(self).update(overrides, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
