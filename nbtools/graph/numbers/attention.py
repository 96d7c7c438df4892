"""The real sizes of a fused attention node, whose operators each lay out their inputs in their own way."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

Shape = tuple[int, ...]

# For each operator, the indices of the cached values and of the input that says how much of their buffer is filled.
_CACHE_INPUTS = {
    "Attention": (5, None),
    "MultiHeadAttention": (7, 8),
    "DecoderMaskedMultiHeadAttention": (6, 7),
    "GroupQueryAttention": (4, None),
}
_WITH_PROJECTION = {"Attention": (4, 6), "QAttention": (8, None)}
_SEQLENS_K, _TOTAL_LENGTH, _QUERY_SEQLENS = 5, 6, 16


class RunValues(Protocol):
    """The values of one run of a graph."""

    def get_shape(self, value: ir.Value | None) -> Shape | None:
        """Return `None` for an omitted input, and for a value that is no tensor."""

    def fetch(self, value: ir.Value) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class AttentionSizes:
    """What one call of an attention kernel works on.

    Attributes:
        keys: How many keys a query may see: the cached and the new ones, without a buffer's empty part.
        past: For each row, how many cached positions lie before the new keys.
        past_input: The index of the input with the cached values, if the node has one.
    """

    rows: int
    heads: int
    queries: int
    keys: int
    key_size: int
    value_size: int
    past: np.ndarray
    past_input: int | None


def is_fused_attention(node: ir.Node) -> bool:
    return node.domain in ("", "ai.onnx", "com.microsoft") and node.op_type in (*_CACHE_INPUTS, *_WITH_PROJECTION)


def has_projection(node: ir.Node) -> bool:
    """Tell whether a fused attention computes its queries, keys and values itself, from one packed weight."""
    return node.domain == "com.microsoft" and node.op_type in _WITH_PROJECTION


def get_input(node: ir.Node, index: int | None) -> ir.Value | None:
    return node.inputs[index] if index is not None and index < len(node.inputs) else None


def measure_attention(node: ir.Node, values: RunValues) -> AttentionSizes:
    """Read the sizes of a fused attention from the run's real inputs and output."""
    query, key = (values.get_shape(get_input(node, index)) or () for index in (0, 1))
    output = values.get_shape(node.outputs[0]) or ()
    stated = node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads") or 1
    rows, heads, queries = output[0], output[1] if len(output) == 4 else stated, output[-2]
    value_size = key_size = output[-1] // (1 if len(output) == 4 else heads)
    new_keys = queries
    if has_projection(node):
        key_size = (key[-1] // heads - value_size) // 2
    elif key:
        key_size, new_keys = query[-1] // (1 if len(query) == 4 else heads), key[2 if len(key) == 4 else 1]
    past_input, length_input = (_WITH_PROJECTION if has_projection(node) else _CACHE_INPUTS)[node.op_type]
    cached = values.get_shape(get_input(node, past_input))
    past = np.full(rows, cached[-2] if cached else 0)
    if node.op_type == "GroupQueryAttention":
        past = _count_grouped_past(node, values, new_keys)
    elif cached and (length := get_input(node, length_input)):
        past = np.full(rows, values.fetch(length).item())
    keys = int(past.max(initial=0)) + new_keys
    return AttentionSizes(rows, heads, queries, keys, key_size, value_size, past, past_input if cached else None)


def _count_grouped_past(node: ir.Node, values: RunValues, new_keys: int) -> np.ndarray:
    """`GroupQueryAttention` is told each row's last position, and its rows may differ in length."""
    last, total, new = (
        None if (value := get_input(node, index)) is None else values.fetch(value).ravel()
        for index in (_SEQLENS_K, _TOTAL_LENGTH, _QUERY_SEQLENS)
    )
    assert last is not None
    assert total is not None
    if new is None and total[0] == new_keys:
        return np.zeros_like(last)
    return np.asarray((last + 1 - (new_keys if new is None else new)).clip(min=0))
