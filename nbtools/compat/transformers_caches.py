"""Build and read transformers' KV cache classes, which change often."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

ARGUMENT = "cache"
"""The name of the KV cache among a model's arguments and outputs."""

KeysAndValues = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""One (key, value) pair for each layer."""


def build_cache(self_attention: KeysAndValues, cross_attention: KeysAndValues | None = None) -> Cache:
    """Build a cache that holds these tensors. With `cross_attention`, even if empty, it is an encoder-decoder cache.

    The cache gets no config on purpose. With one, a sliding-window layer branches on the length, and a trace would
    keep only one branch. Without one, the model's attention mask still applies the window.
    """
    cache = DynamicCache(list(self_attention))
    return cache if cross_attention is None else EncoderDecoderCache(cache, DynamicCache(list(cross_attention)))


def read_cache(cache: Cache) -> tuple[KeysAndValues, KeysAndValues]:
    """Return the self-attention and the cross-attention tensors. A decoder-only model has none of the latter."""
    own, *cross = ([(layer.keys, layer.values) for layer in each.layers] for each in _split_cache(cache))
    return own, cross[0] if cross else []


def holds_keys_and_values(cache: object) -> bool:
    """Check that the cache holds 4-D keys and values and nothing else, such as a recurrent state."""
    return all(
        type(each) is DynamicCache
        and bool(each.layers)
        and all(_is_plain(layer) and layer.keys is not None and layer.keys.ndim == 4 for layer in each.layers)
        for each in _split_cache(cache)
    )


def _split_cache(cache: object) -> list[Cache]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _is_plain(layer: object) -> bool:
    return type(layer) is DynamicLayer or type(layer).__name__ == "DynamicSlidingWindowLayer"
