"""One forward pass, with the keywords and defaults of the PyTorch model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, explained, unknown
from nbtools.bundle.bundle import DECODER, TextFacts
from nbtools.bundle.roles import Role
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.runtime import inputs
from nbtools.runtime.decoding import Decoding, Slot
from nbtools.runtime.engine import Engine

_DECODER_KEYWORDS = ("input_ids", "attention_mask", "position_ids", "cache", "past_key_values", "use_cache")


def forward(engine: Engine, given: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    if engine.bundle.text:
        return _run_decoder(engine, engine.bundle.text, given)
    (part,) = engine.bundle
    feeds = feeds_for(engine.bundle[part].graph, given)
    return engine.runner(part).run(feeds)


def feeds_for(graph: ir.Graph, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`given` as the arrays that `graph` takes, by its own names."""
    values = {name_of(value): value for value in graph.inputs}
    if stray := [name for name in given if name not in values]:
        raise unknown("input", stray[0], values)
    if missing := [f"{value.name} {dims_of(value)}" for value in required_inputs(graph) if value.name not in given]:
        raise Error(f"The graph also needs {', '.join(missing)}. Pass each by keyword.")
    return {name: _converted(values[name], inputs.as_array(name, array)) for name, array in given.items()}


def _converted(value: ir.Value, array: np.ndarray) -> np.ndarray:
    if value.dtype is None:
        return array
    with explained(f"{value.name} must be {value.dtype.name.lower()}", "Convert it first."):
        return array.astype(value.dtype.numpy(), order="C", casting="same_kind", copy=False)


def _run_decoder(engine: Engine, facts: TextFacts, given: Mapping[str, Any]) -> dict[str, Any]:
    if stray := [name for name in given if name not in _DECODER_KEYWORDS]:
        raise unknown("input", stray[0], _DECODER_KEYWORDS)
    if "input_ids" not in given:
        raise Error("run() needs input_ids=. To start from text, use generate().")
    tokens = inputs.token_ids("input_ids", given["input_ids"], facts.vocab_size)
    cache = _cache_entries(engine, given.get("cache", given.get("past_key_values")))
    past = next(iter(cache.values())).shape[-2] if cache else 0
    mask = inputs.attention_mask("attention_mask", given.get("attention_mask"), (len(tokens), past + tokens.shape[1]))
    positions = _positions(engine, facts, given.get("position_ids"), mask, past)
    inputs.check_length(facts, int(positions.max()) + 1, "This input", "Shorten it.")
    wants_cache = given.get("use_cache", bool(cache))
    if wants_cache and not engine.bundle.named(DECODER, Role.PRESENT):
        raise Error("use_cache=True is not possible, since this graph has no cache. Leave it out.")
    decoding = Decoding(engine)
    decoding.cache = cache
    results: dict[str, Any] = {"logits": decoding.step(tokens, mask, positions), **decoding.outputs}
    if wants_cache:
        entries = [decoding.cache[slot] for slot in sorted(decoding.cache)]
        results["cache"] = list(zip(entries[::2], entries[1::2], strict=True))
    return results


def _positions(engine: Engine, facts: TextFacts, given: Any, mask: np.ndarray, past: int) -> np.ndarray:
    has_port = bool(engine.bundle.named(DECODER, Role.POSITIONS))
    if given is not None:
        if not has_port:
            raise Error("This model takes no position_ids; it counts positions itself. Leave them out.")
        return inputs.position_ids(given, mask[:, past:].shape)
    if facts.default_positions is None:
        raise Error("This model has a rule of its own for default positions. Pass position_ids=.")
    counted = mask if facts.default_positions == "mask" else np.ones_like(mask)
    return inputs.positions_from(counted)[:, past:]


def _cache_entries(engine: Engine, cache: Any) -> dict[Slot, np.ndarray]:
    """A transformers cache, or the (key, value) pairs that an earlier run returned."""
    if cache is None:
        return {}
    with explained("cache is not a cache", "Pass a transformers Cache, or a (key, value) pair for each layer."):
        tensors = [tensor for layer in cache for tensor in (layer[0], layer[1]) if tensor is not None]
    slots = sorted(port.slot for port in engine.bundle.named(DECODER, Role.PAST).values())
    arrays = [inputs.as_array("cache", tensor) for tensor in tensors]
    if arrays and (len(arrays) != len(slots) or any(array.ndim != 4 for array in arrays)):
        raise Error(f"cache needs {len(slots) // 2} pairs of shape (batch, heads, length, head size), one per layer.")
    return dict(zip(slots, arrays, strict=False))
