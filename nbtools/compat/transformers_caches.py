"""Build and read transformers' cache classes, which change often."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache, cache_utils
from transformers.cache_utils import DynamicLayer, LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

ARGUMENT = "cache"
"""The name of the cache among a model's arguments and outputs."""

Layers = Sequence[Mapping[Any, torch.Tensor]]
"""Each layer's tensors, under "key", "value", "convolution" and "recurrent". A layer may have any of them, or none."""

_STATES = {"convolution": "conv_states", "recurrent": "recurrent_states"}
_ATTENTION_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_OTHER_LAYERS = ("LinearAttentionLayer", "DummyLayer")
_MIXED_LAYERS = ("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer")


def build_cache(layers: Layers, cross_attention: Layers | None = None) -> Cache:
    """Build a cache that holds these tensors. With `cross_attention`, even if empty, it is an encoder-decoder cache.

    The cache gets no config on purpose. With one, a sliding-window layer branches on the length, and a trace would
    keep only one branch. Without one, the model's attention mask still applies the window.
    """
    if any(layer.keys() != {"key", "value"} for layer in layers):
        return _HybridCache(layers)
    own, cross = ([(layer["key"], layer["value"]) for layer in each] for each in (layers, cross_attention or ()))
    return DynamicCache(own) if cross_attention is None else EncoderDecoderCache(DynamicCache(own), DynamicCache(cross))


def read_cache(cache: Cache) -> tuple[Layers, Layers]:
    """Return the decoder's own tensors, and those of its cross-attention. A decoder-only model has none of those."""
    own, *cross = ([_read_layer(layer) for layer in each.layers] for each in _split_cache(cache))
    return own, cross[0] if cross else []


def holds_keys_and_values(cache: object) -> bool:
    """Check that the cache holds 4-D keys and values and nothing else, such as a recurrent state."""
    return all(_holds_only(each, _ATTENTION_LAYERS) for each in _split_cache(cache))


def holds_known_state(cache: object) -> bool:
    """Check that each layer of a decoder's cache holds at most keys, values, one convolution and one recurrence."""
    return _holds_only(cache, (*_ATTENTION_LAYERS, *_OTHER_LAYERS, *_MIXED_LAYERS))


def _holds_only(cache: Any, layer_types: Sequence[str]) -> bool:
    def is_known(layer: Any) -> bool:
        if type(layer).__name__ not in layer_types or getattr(layer, "number_of_states", 1) != 1:
            return False
        return not isinstance(layer, DynamicLayer) or (layer.keys is not None and layer.keys.ndim == 4)

    return type(cache) is DynamicCache and all(map(is_known, cache.layers)) and any(map(_read_layer, cache.layers))


def _split_cache(cache: object) -> list[Cache]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _read_layer(layer: Any) -> dict[str, torch.Tensor]:
    tensors = {entry: getattr(layer, name, {}).get(0) for entry, name in _STATES.items()}
    tensors |= {"key": getattr(layer, "keys", None), "value": getattr(layer, "values", None)}
    return {entry: tensor for entry, tensor in tensors.items() if tensor is not None}


class _ReplacingStates:
    """Replaces a layer's states where transformers would write into them, since they are the inputs of a graph."""

    conv_states: dict[int, torch.Tensor]
    recurrent_states: dict[int, torch.Tensor]

    def update_conv_state(self, conv_states: torch.Tensor, state_idx: int = 0, **_: Any) -> torch.Tensor:
        past = self.conv_states[state_idx]
        whole = torch.cat([past, conv_states], dim=-1)
        self.conv_states[state_idx] = whole[..., -past.shape[-1] :]
        return whole

    def update_recurrent_state(self, recurrent_states: torch.Tensor, state_idx: int = 0, **_: Any) -> torch.Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


class _StateLayer(_ReplacingStates, LinearAttentionLayer):
    """A layer with a convolution or recurrent state."""


class _StateAndAttentionLayer(_ReplacingStates, LinearAttentionAndFullAttentionLayer):
    """A layer with such a state and a KV cache."""


class _HybridCache(DynamicCache):
    """A cache in which some layers have convolution or recurrent state, or nothing at all."""

    def __init__(self, layers: Layers) -> None:
        Cache.__init__(self, layers=list(map(_build_layer, layers)))

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Go by an attention layer, since a state has no length. A model with none has no use for positions."""
        layers = (each for each in (*self.layers[layer_idx:], *self.layers) if isinstance(each, DynamicLayer))
        return next((DynamicLayer.get_seq_length(layer) for layer in layers), 0)


def _build_layer(tensors: Mapping[str, torch.Tensor]) -> Any:
    layer: Any
    if tensors.keys() & _STATES.keys():
        layer = _StateAndAttentionLayer() if "key" in tensors else _StateLayer()
        layer.has_previous_state[0] = True
        for entry in tensors.keys() & _STATES.keys():
            getattr(layer, _STATES[entry])[0] = tensors[entry]
            getattr(layer, f"is_{_STATES[entry]}_initialized")[0] = True
    else:
        layer = DynamicLayer() if tensors else cache_utils.DummyLayer()
    if "key" in tensors:
        layer.update(tensors["key"], tensors["value"])
    return layer
