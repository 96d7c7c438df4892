"""One forward pass, with the keywords and defaults of the PyTorch model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.base.memory import check_memory
from nbtools.bundle.bundle import Bundle, EncoderInputSpec, TextSpec
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import ForwardSpec
from nbtools.graph.provenance import EQUAL_AXES
from nbtools.graph.renames import original_names
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.data import inputs
from nbtools.runtime.decoder import ArraysByPort, Decoder, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward_pass import run_chain, validate_inputs
from nbtools.data.inputs import cast_safely, drop_unused_inputs
from nbtools.runtime.sound import run_whole
from nbtools.runtime.padding_check import check_padding

# Keywords that the graph honours at these values only.
_DEFAULTS = {"return_dict": True, "output_attentions": False, "output_hidden_states": False, "logits_to_keep": 0}
_SEARCHES = ("BeamSearch", "WhisperBeamSearch", "GreedySearch", "Sampling")


def forward(engine: Engine, given: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    is_export = engine.bundle.text or engine.bundle.forward
    if is_export and not isinstance(given.get("use_cache", False), int | np.bool_):
        raise Error(f"use_cache must be True or False, not {given['use_cache']!r:.40}.")
    if engine.bundle.text:
        return _run_decoder(engine, engine.bundle.text, given)
    if spec := engine.bundle.forward:
        # A renamed input answers to its new name and to the model's keyword. Outputs come under their new names.
        originals = {new: old for model in engine.bundle.values() for new, old in original_names(model).items()}
        given = {originals.get(name, name): value for name, value in given.items()}
        outputs = _run_forward_model(engine.with_original_names(), spec, given)
        renames = {old: new for new, old in originals.items()}
        return {renames.get(name, name): array for name, array in outputs.items()}
    (part,) = engine.bundle
    feeds = build_feeds(engine.bundle[part].graph, given)
    _check_equal_axes(engine.bundle[part], feeds)
    return engine.runner(part).run(feeds)


def _run_forward_model(engine: Engine, spec: ForwardSpec, given: Mapping[str, Any]) -> dict[str, Any]:
    if spec.sound:
        return run_whole(engine, given)
    arrays = validate_inputs(spec, given)
    check_padding(engine, spec, arrays)
    return run_chain(engine, spec, arrays)


def build_feeds(graph: ir.Graph, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`given` as the arrays that `graph` takes, by its own names."""
    values = {name_of(value): value for value in graph.inputs}
    if stray := [name for name in given if name not in values]:
        raise unknown_name_error("input", stray[0], values)
    if missing := [f"{value.name} {dims_of(value)}" for value in required_inputs(graph) if value.name not in given]:
        raise Error(f"The graph also needs {', '.join(missing)}. Pass each by keyword.")
    feeds = {name: _converted(values[name], array) for name, array in given.items()}
    empty = [name for name, array in feeds.items() if not array.size]
    if empty and (search := next((node for node in graph.all_nodes() if node.op_type in _SEARCHES), None)):
        raise Error(f"{empty[0]} is empty, which would make {search.op_type} crash. Give it a row with a token.")
    return feeds


def _check_equal_axes(model: ir.Model, feeds: Mapping[str, np.ndarray]) -> None:
    """ONNX Runtime lets axes of one name differ, and a simplified graph would then be wrong with no complaint."""
    names, seen = model.metadata_props.get(EQUAL_AXES, "").splitlines(), dict[str, tuple[int, str]]()
    for value in (value for value in model.graph.inputs if names and value.name in feeds):
        for axis, size in zip(dims_of(value) or [], feeds[name_of(value)].shape, strict=False):
            earlier, other = seen.setdefault(str(axis), (size, name_of(value)))
            if axis in names and earlier != size:
                raise Error(
                    f"The file calls an axis of {other} and one of {value.name} {axis!r}, and simplify relied on their "
                    f"being equal, but they are {earlier} and {size}. Undo that step, or give each axis its own name."
                )


def _converted(value: ir.Value, given: Any) -> np.ndarray:
    name = name_of(value)
    return inputs.as_array(name, given) if value.dtype is None else cast_safely(name, given, value.dtype.numpy())


def _run_decoder(engine: Engine, spec: TextSpec, given: Mapping[str, Any]) -> dict[str, Any]:
    prefix, source = ("decoder_", spec.source) if spec.source else ("", None)
    ids, masks = f"{prefix}input_ids", f"{prefix}attention_mask"
    given = drop_unused_inputs(spec, given)
    given = {name: value for name, value in given.items() if not _is_default(name, value)}
    if source and source.shifted_after is not None and ids not in given and source.name in given:
        shortened = inputs.source(source, given[source.name], None)[0][:, :-1]
        given = {**given, ids: np.pad(shortened, ((0, 0), (1, 0)), constant_values=source.shifted_after)}
    required = [*([source.name] if source else []), ids]
    known = {*required, masks, "attention_mask", f"{prefix}position_ids", "cache", "past_key_values", "use_cache"}
    if stray := [name for name in given if name not in known]:
        raise unknown_name_error("input", stray[0], known)
    if missing := [name for name in required if name not in given]:
        raise Error(f"run() needs {missing[0]}=. To start from text, audio or an image, use generate().")
    tokens = inputs.token_ids(ids, given[ids], spec.vocab_size)
    cache = _cache_entries(engine.bundle, given.get("cache", given.get("past_key_values")), len(tokens))
    past = next(iter(cache.values())).shape[-2] if cache else 0
    mask = inputs.attention_mask(masks, given.get(masks), (len(tokens), past + tokens.shape[1]))
    positions = _positions(engine.bundle, spec, given.get(f"{prefix}position_ids"), mask, past)
    inputs.check_length(spec, int(positions.max()) + 1, "This input", "Shorten it.")
    wants_cache = given.get("use_cache", bool(cache))
    if wants_cache and not engine.bundle.named(engine.bundle.decoder, Role.PRESENT):
        raise Error("use_cache=True is not possible, since this graph has no cache. Leave it out.")
    if not engine.bundle.named(engine.bundle.decoder, Role.LAST_LOGITS):
        asked = f"Returning the logits of {tokens.size:,} tokens"
        check_memory(4 * tokens.size * spec.vocab_size, asked, "Pass fewer at a time.")
    decoding = Decoder(engine, _context(engine, source, given, len(tokens)) if source else None)
    decoding.cache, decoding.length = cache, past
    logits = decoding.step(tokens, mask, positions)
    entries = [decoding.cache[port] for port in sorted(decoding.cache, key=lambda port: port.slot)]
    optional = {
        "encoder_last_hidden_state": decoding.context.get(Port(Role.ENCODED)),
        "cross_attentions": np.stack(decoding.cross_attentions) if decoding.cross_attentions else None,
        "cache": list(zip(entries[::2], entries[1::2], strict=True)) if wants_cache else None,
    }
    return {"logits": logits, **{name: each for name, each in optional.items() if each is not None}, **decoding.outputs}


def _is_default(name: str, value: Any) -> bool:
    return name in _DEFAULTS and isinstance(value, int) and value == _DEFAULTS[name]


def _context(engine: Engine, spec: EncoderInputSpec, given: Mapping[str, Any], rows: int) -> ArraysByPort:
    source, mask = inputs.source(spec, given[spec.name], given.get("attention_mask"))
    if len(source) != rows:
        raise Error(f"{spec.name} has {len(source)} rows and decoder_input_ids {rows}. Give both the same number.")
    return encode(engine, source, mask)


def _positions(bundle: Bundle, spec: TextSpec, given: Any, mask: np.ndarray, past: int) -> np.ndarray:
    if given is not None:
        if not bundle.named(bundle.decoder, Role.POSITIONS):
            raise Error("This graph takes no position ids; it counts positions itself. Leave them out.")
        return inputs.position_ids(given, mask[:, past:].shape)
    if spec.default_positions is None:
        raise Error("This model has a rule of its own for default positions. Pass position_ids=.")
    counted = mask if spec.default_positions == "mask" else np.ones_like(mask)
    return (counted.cumsum(axis=1) * counted - 1)[:, past:]


def _cache_entries(bundle: Bundle, cache: Any, rows: int) -> ArraysByPort:
    if cache is None:
        return {}
    ports = sorted(bundle.named(bundle.decoder, Role.PAST).values(), key=lambda port: port.slot)
    arrays = inputs.cache_arrays(cache, len(ports), rows)
    if arrays and bundle.named(bundle.decoder, Role.BRANCH):
        raise Error("run() takes no cache in the merged layout. Pass all of decoder_input_ids, or use generate().")
    # A sliding-window layer has dropped its oldest entries. The mask hides that stretch, so zeros can stand for it.
    seen = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    filled = [np.pad(array, ((0, 0), (0, 0), (max(0, seen - array.shape[2]), 0), (0, 0))) for array in arrays]
    if len({array.shape[2] for array in filled}) > 1:
        raise Error("The entries of cache differ in length. Pass all of them from one and the same run.")
    named = bundle.named(bundle.decoder, Role.PAST)
    dtypes = {named[name_of(each)]: each.dtype for each in bundle[bundle.decoder].graph.inputs if each.name in named}
    return {
        port: cast_safely("cache", array, (dtypes[port] or ir.DataType.FLOAT).numpy())
        for port, array in zip(ports, filled, strict=False)
    }
