"""RecurrentGemma, which keeps its convolution and recurrent state in its modules, and not in the cache."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import transformers

from nbtools.compat import transformers_caches, transformers_models
from nbtools.graph.analysis.recurrence import Rule
from nbtools.models import decoder
from nbtools.models.common.recurrence import LOOP_REASON, recur
from nbtools.patching import Patch, apply_patches

_STATE_REASON = "The block's state comes from the cache."


def call_with_state_in_cache(model: transformers.PreTrainedModel, **arguments: Any) -> dict[str, Any]:
    """Run the model on the states in the cache, and return the cache with the new ones."""
    if not arguments["use_cache"]:
        return dict(model(**arguments))
    cache = arguments.pop(transformers_caches.ARGUMENT, None) or transformers.DynamicCache(config=model.config)
    blocks = dict(enumerate(layer.temporal_block for layer in model.get_decoder().layers))
    recurrent = {layer: block for layer, block in blocks.items() if hasattr(block, "rg_lru")}
    with apply_patches([patch for layer, block in recurrent.items() for patch in _lend_state(block, cache, layer)]):
        logits = model(**arguments, **{transformers_caches.ARGUMENT: cache}).logits
        for layer, block in recurrent.items():
            cache.update_recurrent_state(block.rg_lru.recurrent_states[..., None, None], layer)
    return {"logits": logits, transformers_caches.ARGUMENT: cache}


def _lend_state(block: Any, cache: Any, layer: int) -> list[Patch]:
    """Give a block its state. By itself, its convolution would read the earlier inputs only in a decode step."""
    project, convolve, inputs = block.linear_x.forward, block.conv_1d.forward, []

    def project_and_store(_module: Any, hidden_states: torch.Tensor) -> Any:
        projected = project(hidden_states)
        inputs.append(cache.update_conv_state(projected.mT, layer, conv_kernel_size=block.conv1d_width - 1))
        return projected

    def convolve_after_past(_module: Any, new: torch.Tensor) -> Any:
        return convolve(inputs[0])[..., inputs[0].shape[-1] - new.shape[-1] :]

    past = cache.get_recurrent_state(layer)
    changes = {
        (block, "conv1d_state"): cache.get_conv_state(layer),
        (block.rg_lru, "recurrent_states"): None if past is None else past[..., 0, 0],
        (block.linear_x, "forward"): project_and_store,
        (block.conv_1d, "forward"): convolve_after_past,
    }
    return [
        Patch(target, value, _STATE_REASON, name=f"state_{layer}_{index}")
        for index, (target, value) in enumerate(changes.items())
    ]


def rg_lru_scan(
    _module: Any, hidden_states: Any, recurrent_gate: Any, reset: Any, recurrent_states: Any, **_: Any
) -> tuple[Any, Any]:
    """h = gate * h + x is the gated rule with a head for each channel, whose key and query are 1."""
    state = torch.zeros_like(hidden_states[:, 0]) if recurrent_states is None else recurrent_states
    values, log_decay = hidden_states[..., None], (recurrent_gate * ~reset).log()
    ones = torch.ones_like(values)
    state, outputs = recur(Rule.GATED, state[..., None, None], ones, ones, values, log_decay)
    return outputs[..., 0], state[..., 0, 0]


def patches(model: transformers.PreTrainedModel) -> list[Patch]:
    return [*decoder.patches(model), Patch(transformers_models.RG_LRU_SCAN, rg_lru_scan, LOOP_REASON, "rg_lru_scan")]


FAMILY = decoder.derive_family(
    "recurrent_gemma", plan=partial(decoder.plan, call=call_with_state_in_cache), patches=patches, tiny={}
)
