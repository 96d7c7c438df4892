"""Convert between a graph's state tensors and the cache object that a transformers model takes and returns."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from transformers import Cache

from nbtools.bundle.roles import Port, Role
from nbtools.compat.transformers_caches import Layers, build_cache, read_cache


def pack_cache(entries: Mapping[Port, torch.Tensor], with_cross: bool) -> Cache:
    """Build a cache object from the past states and, if `with_cross`, the cross-attention keys and values."""

    def list_layers(role: Role) -> Layers:
        ports = [port for port in entries if port.role == role]
        depth = max((port.slot[0] + 1 for port in ports), default=0)
        return [{port.entry: entries[port] for port in ports if port.layer == layer} for layer in range(depth)]

    return build_cache(list_layers(Role.PAST), list_layers(Role.CROSS) if with_cross else None)


def unpack_cache(cache: Cache) -> dict[Port, torch.Tensor]:
    """Return each tensor of a cache object under the graph output that it becomes."""
    return {
        Port(role, number, entry): tensor
        for role, layers in zip((Role.PRESENT, Role.CROSS), read_cache(cache), strict=True)
        for number, layer in enumerate(layers)
        for entry, tensor in layer.items()
    }
