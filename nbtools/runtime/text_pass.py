"""One forward pass of a model that generates text, with the keywords and defaults of the PyTorch model."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.base.memory import check_memory
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import EncoderInputSpec, TextSpec
from nbtools.data import inputs
from nbtools.data.inputs import cast_safely, drop_unused_inputs
from nbtools.graph.values import name_of
from nbtools.runtime.decoder import ArraysByPort, Decoder, encode
from nbtools.runtime.engine import Engine

# Keywords that the graph supports at these values only.
_DEFAULTS = {"return_dict": True, "output_attentions": False, "output_hidden_states": False, "logits_to_keep": 0}


def run_text_pass(engine: Engine, given: Mapping[str, Any], context: ArraysByPort | None = None) -> dict[str, Any]:
    """Validate the keywords in `given`, run the encoder and the decoder once, and return the outputs by name.

    `context` holds the encoded images or audio of a multimodal prompt.
    """
    spec = engine.bundle.text_spec
    source = spec.encoder_input
    prefix = "decoder_" if source else ""
    ids, mask_name = f"{prefix}input_ids", f"{prefix}attention_mask"
    given = drop_unused_inputs(spec, given)
    given = {name: value for name, value in given.items() if not _is_default(name, value)}
    if source and ids not in given and source.name in given:
        given = {**given, **_build_default_decoder_input(source, given[source.name])}
    required = [*([source.name] if source else []), ids]
    known = {*required, mask_name, "attention_mask", f"{prefix}position_ids", "cache", "past_key_values", "use_cache"}
    if unknown := [name for name in given if name not in known]:
        raise unknown_name_error("input", unknown[0], known)
    if missing := [name for name in required if name not in given]:
        raise Error(f"run() needs {missing[0]}=. To start from text, audio or an image, use generate().")
    tokens = inputs.validate_prompt_ids(ids, given[ids], spec)
    cache, past = read_cache_argument(engine.bundle, given.get("cache", given.get("past_key_values")), len(tokens))
    mask = inputs.validate_attention_mask(mask_name, given.get(mask_name), (len(tokens), past + tokens.shape[1]))
    positions = _choose_positions(engine.bundle, spec, given.get(f"{prefix}position_ids"), mask, past)
    inputs.check_length(spec, int(positions.max()) + 1, "This input", "Shorten it.")
    wants_cache = given.get("use_cache", bool(cache))
    if wants_cache and not engine.bundle.named(engine.bundle.decoder, Role.PRESENT):
        raise Error("use_cache=True is not possible, since this graph has no cache. Leave it out.")
    if not engine.bundle.named(engine.bundle.decoder, Role.LAST_LOGITS):
        asked = f"Returning the logits of {tokens.size:,} tokens"
        check_memory(4 * tokens.size * spec.vocab_size, asked, "Pass fewer at a time.")
    decoder = Decoder(engine, _run_encoder(engine, source, given, len(tokens)) if source else context)
    decoder.resume(cache, past)
    logits = decoder.step(tokens, mask, positions)
    optional = {
        "encoder_last_hidden_state": decoder.context.get(Port(Role.ENCODED)),
        "cross_attentions": np.stack(decoder.cross_attentions) if decoder.cross_attentions else None,
        "cache": group_by_layer(decoder.cache) if wants_cache else None,
    }
    return {"logits": logits, **{name: each for name, each in optional.items() if each is not None}, **decoder.outputs}


def _build_default_decoder_input(spec: EncoderInputSpec, given: Any) -> dict[str, np.ndarray]:
    """Shift the encoder's token ids right, for a model that does so when it gets no `decoder_input_ids`."""
    if spec.shifted_after is None and spec.rotated_before is None:
        return {}
    token_ids = inputs.validate_encoder_input(spec, given, None)[0]
    shifted = np.roll(token_ids, 1, axis=1)
    last = (token_ids != spec.rotated_before).sum(axis=1) - 1
    shifted[:, 0] = token_ids[np.arange(len(last)), last] if spec.shifted_after is None else spec.shifted_after
    return {"decoder_input_ids": shifted}


def _is_default(name: str, value: Any) -> bool:
    return name in _DEFAULTS and isinstance(value, int) and value == _DEFAULTS[name]


def _run_encoder(engine: Engine, spec: EncoderInputSpec, given: Mapping[str, Any], rows: int) -> ArraysByPort:
    source, mask = inputs.validate_encoder_input(spec, given[spec.name], given.get("attention_mask"))
    if len(source) != rows:
        raise Error(f"{spec.name} has {len(source)} rows and decoder_input_ids {rows}. Give both the same number.")
    return encode(engine, source, mask)


def _choose_positions(bundle: Bundle, spec: TextSpec, given: Any, mask: np.ndarray, past: int) -> np.ndarray:
    """Validate the `given` position ids, or else count them as the PyTorch model does."""
    if given is not None:
        if not bundle.named(bundle.decoder, Role.POSITIONS, Role.POSITION_AXES):
            raise Error("This graph takes no position ids; it counts positions itself. Leave them out.")
        return inputs.validate_position_ids(given, mask[:, past:].shape)
    if spec.default_positions is None:
        raise Error("This model has a rule of its own for default positions. Pass position_ids=.")
    counted = mask if spec.default_positions == "mask" else np.ones_like(mask)
    return (counted.cumsum(axis=1) * counted - 1)[:, past:]


def group_by_layer(cache: ArraysByPort) -> list[tuple[np.ndarray, ...]]:
    """Turn a decoder's state into what `run` returns as `cache`: a (key, value) pair for each layer."""
    ports = sorted(cache, key=lambda port: port.slot)
    return [tuple(cache[port] for port in layer) for _, layer in groupby(ports, key=lambda port: port.layer)]


def read_cache_argument(bundle: Bundle, cache: Any, rows: int) -> tuple[ArraysByPort, int]:
    """Turn the `cache=` of `run`, a transformers cache or a list of pairs, into a decoder's state and its length."""
    if cache is None:
        return {}, 0
    if not bundle.cache.is_attention_only:
        raise Error("run() takes only keys and values as cache, and this model has other state too. Leave it out.")
    ports = sorted(bundle.named(bundle.decoder, Role.PAST).values(), key=lambda port: port.slot)
    arrays = inputs.validate_cache_arrays(cache, len(ports), rows)
    if arrays and bundle.named(bundle.decoder, Role.BRANCH):
        raise Error("run() takes no cache in the merged layout. Pass all of decoder_input_ids, or use generate().")
    # A sliding-window layer has dropped its oldest entries. The mask hides that stretch, so zeros can stand for it.
    seen = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    filled = [np.pad(array, ((0, 0), (0, 0), (max(0, seen - array.shape[2]), 0), (0, 0))) for array in arrays]
    if len({array.shape[2] for array in filled}) > 1:
        raise Error("The entries of cache differ in length. Pass all of them from one and the same run.")
    named = bundle.named(bundle.decoder, Role.PAST)
    dtypes = {named[name_of(each)]: each.dtype for each in bundle[bundle.decoder].graph.inputs if each.name in named}
    state = {
        port: cast_safely("cache", array, (dtypes[port] or ir.DataType.FLOAT).numpy())
        for port, array in zip(ports, filled, strict=False)
    }
    return state, filled[0].shape[2] if filled else 0
