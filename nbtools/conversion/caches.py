"""All of the export's contact with transformers' cache classes, which change often."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from nbtools.bundle.roles import Port, Role

ARGUMENT = "cache"


def pack(entries: Mapping[Port, Any]) -> Any:
    """A cache that holds these tensors.

    It gets no config on purpose. With one, a sliding-window layer branches on the length, and the trace would keep
    one branch. Without, the model's mask still applies the window.
    """
    ordered = [entries[port] for port in sorted(entries, key=lambda port: port.slot)]
    return DynamicCache(list(zip(ordered[::2], ordered[1::2], strict=True)))


def unpack(cache: Any) -> dict[Port, Any]:
    return {
        port: tensor
        for index, layer in enumerate(cache.layers)
        for port, tensor in (
            (Port(Role.PRESENT, index, "key"), layer.keys),
            (Port(Role.PRESENT, index, "value"), layer.values),
        )
    }


def holds_keys_and_values(cache: Any) -> bool:
    """Whether that is all it holds. A recurrent model keeps other state, which has no ports here."""
    return (
        type(cache) is DynamicCache
        and bool(cache.layers)
        and all(_is_plain(layer) and layer.keys is not None and layer.keys.ndim == 4 for layer in cache.layers)
    )


def _is_plain(layer: Any) -> bool:
    return type(layer) is DynamicLayer or type(layer).__name__ == "DynamicSlidingWindowLayer"
