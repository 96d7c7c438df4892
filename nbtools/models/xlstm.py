"""xLSTM, whose mLSTM layers keep a memory matrix, a normalizer and a running maximum in a cache class of their own."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import functional

from nbtools.compat import transformers_caches
from nbtools.graph.analysis.recurrence import Rule
from nbtools.models import decoder
from nbtools.models.common.recurrence import LOOP_REASON, recur
from nbtools.patching import Patch

_SOURCE = "transformers.models.xlstm.modeling_xlstm"
_ENTRIES = ("recurrent", "recurrent.1", "recurrent.2")


def call_with_own_cache(model: transformers.PreTrainedModel, **arguments: Any) -> dict[str, Any]:
    """Move the states from a usual cache into xLSTM's own, run the model, and move them back."""
    if not arguments["use_cache"]:
        return dict(model(**arguments))
    own = importlib.import_module(_SOURCE).xLSTMCache(model.config, arguments["input_ids"].shape[0], model.dtype)
    if (given := arguments.pop(transformers_caches.ARGUMENT, None)) is not None:
        # Copies, since the model writes into them.
        layers = transformers_caches.read_cache(given)[0]
        own.rnn_state = {layer: tuple(each[entry].clone() for entry in _ENTRIES) for layer, each in enumerate(layers)}
    logits = model(**arguments, **{transformers_caches.ARGUMENT: own}).logits
    layers = [dict(zip(_ENTRIES, states, strict=True)) for states in own.rnn_state.values()]
    return {"logits": logits, transformers_caches.ARGUMENT: transformers_caches.build_cache(layers)}


def mlstm(backend: Any, *, c_initial: Any, n_initial: Any, m_initial: Any, **inputs: Any) -> tuple[Any, Any]:
    """The mLSTM is the gated rule once its running maximum is known. The normalizer is the memory of a value of 1."""
    names = ("query", "key", "value", "igate", "fgate")
    query, key, value, input_gate, forget_gate = (inputs[name].transpose(1, 2) for name in names)
    rows, _length, heads, key_size = key.shape
    value = functional.pad(value, (0, 1), value=1.0)
    if c_initial is None:
        state, first = key.new_zeros(rows, heads, key_size, value.shape[-1]), key.new_zeros(rows, 1, heads)
    else:
        state, first = torch.cat([c_initial, n_initial[..., None]], dim=-1), m_initial.transpose(1, 2)
    log_forget = functional.logsigmoid(forget_gate)
    last, maximum = recur(Rule.RUNNING_MAXIMUM, first[:, 0], log_forget, input_gate)
    log_decay = log_forget + torch.cat([first, maximum], dim=1)[:, :-1] - maximum
    key = key * (input_gate - maximum).exp()[..., None]
    state, outputs = recur(Rule.GATED, state, query * key_size**-0.5, key, value, log_decay)
    scale = torch.maximum(outputs[..., -1].abs(), (-maximum).exp()) + backend.config.eps
    hidden_states = (outputs[..., :-1] / scale[..., None]).transpose(1, 2)
    return hidden_states, (state[..., :-1], state[..., -1], last[..., None])


def patches(model: transformers.PreTrainedModel) -> list[Patch]:
    backend = type(model.base_model.blocks[0].mlstm_layer.mlstm_backend)
    return [Patch((backend, "forward"), mlstm, LOOP_REASON, name="mlstm")]


FAMILY = decoder.derive_family("xlstm", plan=partial(decoder.plan, call=call_with_own_cache), patches=patches, tiny={})
