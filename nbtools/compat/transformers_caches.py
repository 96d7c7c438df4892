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
"""Each layer's tensors, by `Port.entry`. A layer may have any kinds of them, or none."""

_STATES = {"convolution": "conv_states", "recurrent": "recurrent_states"}
_ATTENTION_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_OTHER_LAYERS = ("LinearAttentionLayer", "DummyLayer")
_COMPRESSED_LAYERS = ("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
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
    """Check that a decoder's cache is made of layers whose state can be read and rebuilt.

    An encoder that also serves as a decoder, such as RemBERT, wraps its cache with an empty one for cross-attention.
    """
    if isinstance(cache, _HybridCache):
        return True
    own, *cross = _split_cache(cache)
    is_known = _holds_only(own, (*_ATTENTION_LAYERS, *_OTHER_LAYERS, *_MIXED_LAYERS, *_COMPRESSED_LAYERS))
    return is_known and not any(_read_layer(layer) for each in cross for layer in each.layers)


def _holds_only(cache: Any, layer_types: Sequence[str]) -> bool:
    def is_known(layer: Any) -> bool:
        keys = getattr(layer, "keys", None)
        return type(layer).__name__ in layer_types and (keys is None or keys.ndim == 4)

    return type(cache) is DynamicCache and all(map(is_known, cache.layers)) and any(map(_read_layer, cache.layers))


def _split_cache(cache: object) -> list[Cache]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _read_layer(layer: Any) -> dict[str, torch.Tensor]:
    tensors = {
        f"{kind}.{index}" if index else kind: state
        for kind, name in _STATES.items()
        for index, state in getattr(layer, name, {}).items()
    }
    tensors |= {"key": getattr(layer, "keys", None), "value": getattr(layer, "values", None)}
    for name, each in getattr(layer, "compressed_states", {}).items():
        tensors[f"compressed.{name}"] = each if isinstance(layer, _CompressedLayer) else each[:, None]
    tensors |= {f"tail.{name}": each for name, each in getattr(layer, "compression_tails", {}).items()}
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


class _CompressedLayer(getattr(cache_utils, "DynamicCompressedLayer", DynamicLayer)):  # type: ignore[misc]
    """A layer of sparse attention, whose compressed keys are stored like a KV cache with one head.

    transformers packs them at the start of each row, without the padding. Here a group's key lies at the position of
    its last token, so that a step only appends, and beam search and a roll back need not know about groups.
    """

    def update_compressed_states(
        self,
        states: torch.Tensor,
        counts: torch.Tensor,
        length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Append the new groups' `states`, and return all groups', packed. `counts` is the running count of tokens."""
        if tail is not None:
            self.compression_tails[name] = tail
        first = counts.shape[1] - length
        new_groups = (counts[:, first:] - 1).clamp_min(0) // group_size - counts[:, first - 1, None] // group_size
        new = _take_rows(states, new_groups)[:, None]
        self.compressed_states[name] = torch.cat([self.compressed_states[name], new], dim=2)
        by_position = self.compressed_states[name][:, 0]
        group_ends = (torch.arange((by_position.shape[1] + group_size - 1) // group_size) + 1) * group_size
        return _take_rows(by_position, torch.searchsorted(counts, group_ends.repeat(counts.shape[0], 1)) - 1)


def _take_rows(states: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Index the second axis of (batch, entries, size). An index outside it is that of an entry that is never read."""
    within = indices.clamp(0, states.shape[1] - 1)
    return states.gather(1, within[..., None].expand(-1, -1, states.shape[2]))


class _HybridCache(DynamicCache):
    """A cache in which some layers have state other than keys and values, or nothing at all."""

    def __init__(self, layers: Layers) -> None:
        Cache.__init__(self, layers=list(map(_build_layer, layers)))

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Go by an attention layer, since a state has no length. A model with none has no use for positions."""
        layers = (each for each in (*self.layers[layer_idx:], *self.layers) if isinstance(each, DynamicLayer))
        return next((DynamicLayer.get_seq_length(layer) for layer in layers), 0)


def _build_layer(tensors: Mapping[str, torch.Tensor]) -> Any:
    layer: Any
    entries = [(kind, label, tensor) for entry, tensor in tensors.items() for kind, _, label in [entry.partition(".")]]
    if states := [(_STATES[kind], int(label or 0), tensor) for kind, label, tensor in entries if kind in _STATES]:
        layer = (_StateAndAttentionLayer if "key" in tensors else _StateLayer)(1 + max(each[1] for each in states))
        for name, index, tensor in states:
            getattr(layer, name)[index] = tensor
            getattr(layer, f"is_{name}_initialized")[index] = layer.has_previous_state[index] = True
    elif any(kind == "compressed" for kind, _, _ in entries):
        layer = _CompressedLayer()
        layer.compressed_states = {label: tensor for kind, label, tensor in entries if kind == "compressed"}
        layer.compression_tails = {label: tensor for kind, label, tensor in entries if kind == "tail"}
    else:
        layer = DynamicLayer() if tensors else cache_utils.DummyLayer()
    if "key" in tensors:
        layer.update(tensors["key"], tensors["value"])
    return layer
