"""All of the export's contact with transformers' cache classes, which change often."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

from nbtools.bundle.roles import Port, Role

ARGUMENT = "cache"


def pack(entries: Mapping[Port, Any], with_cross: bool) -> Any:
    """A cache that holds these tensors.

    It gets no config on purpose. With one, a sliding-window layer branches on the length, and the trace would keep
    one branch. Without, the model's mask still applies the window.
    """

    def filled(role: Role) -> Any:
        ordered = [entries[port] for port in sorted(entries, key=lambda port: port.slot) if port.role == role]
        return DynamicCache(list(zip(ordered[::2], ordered[1::2], strict=True)))

    return EncoderDecoderCache(filled(Role.PAST), filled(Role.CROSS)) if with_cross else filled(Role.PAST)


def unpack(cache: Any) -> dict[Port, Any]:
    return {
        port: tensor
        for role, half in _halves(cache).items()
        for index, layer in enumerate(half.layers)
        for port, tensor in ((Port(role, index, "key"), layer.keys), (Port(role, index, "value"), layer.values))
    }


def holds_keys_and_values(cache: Any) -> bool:
    """Whether that is all it holds. A recurrent model keeps other state, which has no ports here."""
    return all(
        type(half) is DynamicCache
        and bool(half.layers)
        and all(_is_plain(layer) and layer.keys is not None and layer.keys.ndim == 4 for layer in half.layers)
        for half in _halves(cache).values()
    )


def _halves(cache: Any) -> dict[Role, Any]:
    if isinstance(cache, EncoderDecoderCache):
        return {Role.PRESENT: cache.self_attention_cache, Role.CROSS: cache.cross_attention_cache}
    return {Role.PRESENT: cache}


def _is_plain(layer: Any) -> bool:
    return type(layer) is DynamicLayer or type(layer).__name__ == "DynamicSlidingWindowLayer"
