"""Convert between a graph's KV cache tensors and the cache object that a transformers model takes and returns."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from transformers import Cache

from nbtools.bundle.roles import Port, Role
from nbtools.compat.transformers_caches import KeysAndValues, build_cache, read_cache


def pack_cache(entries: Mapping[Port, torch.Tensor], with_cross: bool) -> Cache:
    """Build a cache object from the past keys and values and, if `with_cross`, the cross-attention ones."""

    def list_pairs(role: Role) -> KeysAndValues:
        ordered = [entries[port] for port in sorted(entries, key=lambda port: port.slot) if port.role == role]
        return list(zip(ordered[::2], ordered[1::2], strict=True))

    return build_cache(list_pairs(Role.PAST), list_pairs(Role.CROSS) if with_cross else None)


def unpack_cache(cache: Cache) -> dict[Port, torch.Tensor]:
    """Return each tensor of a cache object under the graph output that it becomes."""
    return {
        port: tensor
        for role, pairs in zip((Role.PRESENT, Role.CROSS), read_cache(cache), strict=True)
        for layer, (keys, values) in enumerate(pairs)
        for port, tensor in ((Port(role, layer, "key"), keys), (Port(role, layer, "value"), values))
    }
