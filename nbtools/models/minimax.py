"""MiniMax-Text and MiniMax-M1, whose lightning attention is a recurrence with a cache class of its own."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch
import transformers

from nbtools.compat import transformers_caches
from nbtools.graph.analysis.recurrence import Rule
from nbtools.models import decoder
from nbtools.models.common.recurrence import LOOP_REASON, recur
from nbtools.patching import Patch

_SOURCE = "transformers.models.minimax.modeling_minimax"


def call_with_own_cache(model: transformers.PreTrainedModel, **arguments: Any) -> dict[str, Any]:
    """Move the states from a usual cache into MiniMax's own, run the model, and move them back."""
    if not arguments["use_cache"]:
        return dict(model(**arguments))
    own = importlib.import_module(_SOURCE).MiniMaxCache()
    if (given := arguments.pop(transformers_caches.ARGUMENT, None)) is not None:
        for layer, tensors in enumerate(transformers_caches.read_cache(given)[0]):
            if "recurrent" in tensors:
                own.set_linear_cache(layer, tensors["recurrent"])
            else:
                own.update(tensors["key"], tensors["value"], layer)
    logits = model(**arguments, **{transformers_caches.ARGUMENT: own}).logits
    attention = transformers_caches.read_cache(own)[0]
    layers = [
        {"recurrent": own.get_linear_cache(layer)} if layer_type == "linear_attention" else attention[layer]
        for layer, layer_type in enumerate(model.config.layer_types)
    ]
    return {"logits": logits, transformers_caches.ARGUMENT: transformers_caches.build_cache(layers)}


def lightning_attention(
    self: Any, hidden_states: Any, position_embeddings: Any, attention_mask: Any, cache: Any = None, **_: Any
) -> tuple[Any, Any]:
    """Lightning attention is the gated rule, with a constant decay for each head."""
    rows, length, _width = hidden_states.shape
    heads, size = self.num_attention_heads, self.head_dim
    projected = self.act_fn(self.qkv_proj(hidden_states))
    projected = importlib.import_module(_SOURCE).apply_mask_to_padding_states(projected, attention_mask)
    query, key, value = projected.unflatten(-1, (heads, 3, size)).unbind(3)
    past = None if cache is None else cache.get_linear_cache(self.layer_idx)
    state = value.new_zeros(rows, heads, size, size) if past is None else past
    log_decay = -self.slope_rate.flatten().expand(rows, length, heads)
    state, outputs = recur(Rule.GATED, state, query, key, value, log_decay)
    if cache is not None:
        cache.set_linear_cache(self.layer_idx, state)
    return self.out_proj(torch.sigmoid(self.output_gate(hidden_states)) * self.norm(outputs.flatten(2))), state


def patches(model: transformers.PreTrainedModel) -> list[Patch]:
    target = f"{_SOURCE}.MiniMaxLightningAttention.forward"
    return [*decoder.patches(model), Patch(target, lightning_attention, LOOP_REASON, name="lightning_attention")]


FAMILY = decoder.derive_family(
    "minimax", plan=partial(decoder.plan, call=call_with_own_cache), patches=patches, tiny={}
)
