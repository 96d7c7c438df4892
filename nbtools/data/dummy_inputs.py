"""Dummy inputs: from the signature of a plain ONNX file, or from the input specs of an export."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import Axis, InputSpec
from nbtools.data.inputs import Arrays, as_array, draw_random_features, shape_of
from nbtools.graph.analysis.embedding_tables import find_table_sizes
from nbtools.graph.io.protos import get_map_dtypes
from nbtools.graph.values import dims_of, is_unnamed_dim, name_of, required_inputs

_DUMMY_LENGTH = 8
_DUMMY_VOCAB_SIZE = 50
_DUMMY_SEQUENCE_LENGTH = 2
_MOST_DUMMY_KEYS = 100
_NOT_VOCABULARIES = ("classlabels_strings", "nodes_modes", "values_strings", "activations", "separators")


def collect_arrays(inputs: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Gather what a user passes for a plain ONNX file, as a dict or by keyword, into arrays by name.

    A dict and a ragged list stay as they are, since they may be for a map or a sequence.
    """
    if not isinstance(inputs, Mapping | None):
        raise Error("This file came with no tokenizer or processor. Pass arrays by the graph's input names.")

    def collect(name: str, each: Any) -> Any:
        is_ragged = isinstance(each, list | tuple) and not shape_of(each)
        return each if is_ragged or isinstance(each, Mapping) else as_array(name, each)

    return {name: collect(name, each) for name, each in {**(inputs or {}), **keywords}.items() if each is not None}


def make_dummy_feeds(graph: ir.Graph, given: Mapping[str, Any], seed: int = 0) -> dict[str, Any]:
    """Draw a dummy value for each required input that is not `given`, with axis sizes that match the given ones."""
    sizes: dict[object, int] = {
        dim: size
        for value in graph.inputs
        if isinstance(value.type, ir.TensorType)
        for dim, size in zip(dims_of(value) or [], shape_of(given.get(name_of(value), 0)), strict=False)
        if isinstance(dim, str) and not is_unnamed_dim(dim)
    }
    random, tables = np.random.default_rng(seed), find_table_sizes(graph)

    def choose_size(name: str, axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int) and dim >= 0:
            return dim
        return sizes.setdefault(axis if is_unnamed_dim(dim) else dim, _choose_size(name, axis))

    def draw(value: ir.Value, value_type: ir.TypeProtocol | None) -> Any:
        name, dims = name_of(value), dims_of(value)
        if isinstance(value_type, ir.OptionalType):
            return draw(value, value_type.elem_type)
        if isinstance(value_type, ir.SequenceType):
            return [draw(value, value_type.elem_type) for _ in range(_DUMMY_SEQUENCE_LENGTH)]
        if dtypes := get_map_dtypes(value_type):
            keys = _list_known_strings(graph) if dtypes[0] == ir.DataType.STRING else _list_known_keys(value)
            return dict(zip(keys, draw_array(name, dtypes[1], [len(keys)]).tolist(), strict=True))
        if dims is None or not isinstance(value_type, ir.TensorType) or not value_type.dtype:
            raise Error(f"No dummy value can be drawn for the input {name}. Pass it by keyword.")
        return draw_array(name, value_type.dtype, [choose_size(name, axis, dim) for axis, dim in enumerate(dims)])

    def draw_array(name: str, dtype: ir.DataType, shape: list[int]) -> np.ndarray:
        if dtype == ir.DataType.STRING:
            return np.asarray(random.choice(_list_known_strings(graph), shape), object)
        values = _draw_values(name, dtype, shape, random)
        return np.asarray(values % tables[name] if name in tables else values).astype(dtype.numpy())

    return {name_of(value): draw(value, value.type) for value in required_inputs(graph) if value.name not in given}


def _list_known_strings(graph: ir.Graph) -> list[str]:
    """List the categories and words in the graph's attributes, since it may refuse or ignore any other string."""
    lists = (each for node in graph for each in node.attributes.values() if each.type == ir.AttributeType.STRINGS)
    inputs = (each for each in lists if each.name not in _NOT_VOCABULARIES)
    return list(dict.fromkeys(text for each in inputs for text in each.value))[:_MOST_DUMMY_KEYS] or ["a", "b c"]


def _list_known_keys(value: ir.Value) -> list[int]:
    known = (key for node in value.consumers() for key in node.attributes.get_ints("int64_vocabulary", ()))
    return list(dict.fromkeys(known))[:_MOST_DUMMY_KEYS] or list(range(_DUMMY_LENGTH))


def _choose_size(name: str, axis: int) -> int:
    """Size a dynamic axis. The batch is 1 and a KV cache is empty, so that a mask as long as the tokens fits."""
    return 1 if axis == 0 else 0 if name.startswith("past") else _DUMMY_LENGTH


def _draw_values(name: str, dtype: ir.DataType, shape: list[int], random: np.random.Generator) -> np.ndarray:
    """Draw plausible values. A plain file records no roles, so the input's name is all there is to go by."""
    if "mask" in name or dtype == ir.DataType.BOOL:
        return np.ones(shape)
    if dtype.is_floating_point():
        return random.uniform(0.1, 1, shape)
    if "length" in name or name == "max_new_tokens":
        return np.full(shape, 0 if name.startswith("past") else _DUMMY_LENGTH)
    return random.integers(0, _DUMMY_VOCAB_SIZE if name in ("input", "input_ids") else 2, shape)


def draw_dummy_inputs(
    inputs: Mapping[str, InputSpec], axes: Mapping[str, Axis], sizes: Mapping[str, int], padded: bool, seed: int = 0
) -> dict[str, np.ndarray]:
    """Draw inputs for an export. If `padded`, the first row is full and the last is half padding, on the right."""
    random = np.random.default_rng(seed)

    def draw_array(each: InputSpec) -> np.ndarray:
        shape = [dim if isinstance(dim, int) else sizes[dim] for dim in each.shape]
        low, high = each.span
        if each.kind != "mask":
            is_float = np.dtype(each.dtype).kind == "f"
            return random.uniform(low, high, shape) if is_float else random.integers(int(low), int(high) + 1, shape)
        if not padded or len(shape) != 2:
            return np.ones(shape)
        least = axes[str(each.shape[1])].least if each.shape[1] in axes else 1
        real = np.linspace(shape[1], max(least, shape[1] // 2), shape[0]).astype(int)
        return np.arange(shape[1]) < real[:, None]

    return {name: np.asarray(draw_array(each), each.dtype) for name, each in inputs.items()}


def draw_encoder_input(bundle: Bundle, rows: int, length: int) -> np.ndarray:
    """Draw features for an encoder of audio or images, with `length` along each dynamic axis."""
    part = bundle.part_with(Role.ENCODER_INPUT)
    (value,) = (value for value in bundle[part].graph.inputs if value.name in bundle.named(part, Role.ENCODER_INPUT))
    per_row = [dim if isinstance(dim, int) else length for dim in (dims_of(value) or [])[1:]]
    return draw_random_features([rows, *per_row], np.random.default_rng(0))


def as_sentences(config: Any, end: int | None = None) -> Callable[[Arrays], Arrays]:
    """Return a function that makes random token ids look tokenized, since some heads find where to pool from that.

    It puts the pad token under the padding, and the end token at the end of each row and nowhere else.
    """
    pad = getattr(config, "pad_token_id", None)
    end = end or getattr(config, "eos_token_id", None)

    def adjust(arrays: Arrays) -> Arrays:
        ids, mask = arrays.get("input_ids"), arrays.get("attention_mask")
        if ids is not None and mask is not None and ids.ndim == 2 and ids.shape == mask.shape:
            known = range(getattr(config, "vocab_size", 0))
            if end is not None and end in known:
                ids[ids == end] = (end + 1) % len(known)
                ids[np.arange(len(ids)), -1 - mask[:, ::-1].argmax(axis=1)] = end
            if pad in known:
                ids[mask == 0] = pad
        return arrays

    return adjust
