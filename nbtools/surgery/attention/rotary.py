"""Detect and apply the rotary position embedding (RoPE) of queries and keys."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from nbtools.graph.values import dims_of, scalar_of
from nbtools.surgery.attention.nodes import AttentionBuilder, get_producer, input_of, shaped
from nbtools.surgery.attention.operands import BHSD, BSHD, Operand, trace_back


@dataclass(frozen=True)
class Rotary:
    """The inputs and attributes of a `RotaryEmbedding`."""

    cos: ir.Value
    sin: ir.Value
    positions: ir.Value | None
    """Indices into `cos` and `sin`. Without them, the two hold one row for each token."""
    interleaved: int
    width: int
    """How many dimensions of each head are rotated."""

    def apply(self, operand: Operand, nodes: AttentionBuilder, at: ir.Node) -> Operand:
        """Add a `RotaryEmbedding` node for `operand`, and return the rotated operand."""
        inputs = [operand.flat(nodes, at), self.cos, self.sin, *([] if self.positions is None else [self.positions])]
        partial = {"rotary_embedding_dim": self.width} if self.width < operand.head_size else {}
        attributes = {"num_heads": operand.heads, "interleaved": self.interleaved, **partial}
        result = shaped(nodes.op("RotaryEmbedding", *inputs, at=at, **attributes), operand.value, operand.flat_dims)
        return replace(operand, value=result, layout=BSHD)


def strip_rotary(query: Operand, key: Operand) -> tuple[Operand, Operand, Rotary | None]:
    """Return the query and key before their rotation, and the rotation, if both pass through the same standard one."""
    query_match, key_match = _match_rotary(query), _match_rotary(key)
    if query_match and key_match and query_match[1] == key_match[1]:
        return query_match[0], key_match[0], key_match[1]
    return query, key, None


def _match_rotary(operand: Operand) -> tuple[Operand, Rotary] | None:
    if operand.layout != BHSD and not operand.is_flat:
        return None
    node = get_producer(operand.value, "RotaryEmbedding")
    source, width = (node.inputs[0], operand.head_size) if node else (None, 0)
    if partial := _match_partial_rotary(operand):
        node, source, width = partial
    if node is None or source is None or not (cos := node.inputs[1]) or not (sin := node.inputs[2]):
        return None
    width = node.attributes.get_int("rotary_embedding_dim", 0) or width
    rotary = Rotary(cos, sin, input_of(node, 3), node.attributes.get_int("interleaved", 0), width)
    earlier = replace(operand, value=source) if operand.is_flat else trace_back(source, BHSD)
    return (replace(earlier, scale=operand.scale), rotary) if earlier and earlier.sizes == operand.sizes else None


def _match_partial_rotary(operand: Operand) -> tuple[ir.Node, ir.Value, int] | None:
    """Match a partial rotation, which slices off the front of each head, rotates it and concatenates the rest.

    Returns the rotation node, the value before slicing, and the rotated width.
    """
    concat = get_producer(operand.value, "Concat")
    if operand.is_flat or concat is None or len(concat.inputs) != 2 or concat.attributes.get_int("axis") not in (-1, 3):
        return None
    rotation, rest = get_producer(concat.inputs[0], "RotaryEmbedding"), get_producer(concat.inputs[1], "Slice")
    front = get_producer(rotation.inputs[0], "Slice") if rotation else None
    if not (rotation and front and rest) or (whole := front.inputs[0]) is None or whole is not rest.inputs[0]:
        return None
    width = (dims_of(front.outputs[0]) or [None])[-1]
    starts_and_steps = [(scalar_of(each.inputs[1]), scalar_of(input_of(each, 4)) or 1) for each in (front, rest)]
    return (rotation, whole, width) if isinstance(width, int) and starts_and_steps == [(0, 1), (width, 1)] else None
