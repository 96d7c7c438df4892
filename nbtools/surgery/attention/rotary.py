"""The rotary embedding of queries and keys."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from nbtools.graph.values import dims_of, scalar_of
from nbtools.surgery.attention.nodes import Nodes, input_of, made_by, shaped
from nbtools.surgery.attention.operands import BY_HEAD, Operand, origin


@dataclass(frozen=True)
class Rotary:
    cos: ir.Value
    sin: ir.Value
    positions: ir.Value | None
    """Rows of `cos` and `sin`. Without them, the two hold one row for each token."""
    interleaved: int
    width: int
    """How much of each head is rotated."""

    def applied(self, operand: Operand, nodes: Nodes, at: ir.Node) -> Operand:
        inputs = operand.flat(nodes, at), self.cos, self.sin, *[self.positions] * (self.positions is not None)
        partial = {"rotary_embedding_dim": self.width} if self.width < operand.head_size else {}
        settings = {"num_heads": operand.heads, "interleaved": self.interleaved, **partial}
        rotated = shaped(nodes.op("RotaryEmbedding", *inputs, at=at, **settings), operand.value, operand.flat_dims)
        return replace(operand, value=rotated, order="bshd")


def unrotated(query: Operand, key: Operand) -> tuple[Operand, Operand, Rotary | None]:
    """The two before their rotation, if that is a standard node and the same for both."""
    before_query, before_key = _before(query), _before(key)
    if before_query and before_key and before_query[1] == before_key[1]:
        return before_query[0], before_key[0], before_key[1]
    return query, key, None


def _before(operand: Operand) -> tuple[Operand, Rotary] | None:
    if operand.order != BY_HEAD and not operand.is_flat:
        return None
    node = made_by(operand.value, "RotaryEmbedding")
    source, width = (node.inputs[0], operand.head_size) if node else (None, 0)
    if partial := _partly_rotated(operand):
        node, source, width = partial
    if node is None or source is None or not (cos := node.inputs[1]) or not (sin := node.inputs[2]):
        return None
    width = node.attributes.get_int("rotary_embedding_dim", 0) or width
    rotary = Rotary(cos, sin, input_of(node, 3), node.attributes.get_int("interleaved", 0), width)
    earlier = replace(operand, value=source) if operand.is_flat else origin(source, BY_HEAD)
    return (replace(earlier, scale=operand.scale), rotary) if earlier and earlier.sizes == operand.sizes else None


def _partly_rotated(operand: Operand) -> tuple[ir.Node, ir.Value, int] | None:
    """The front of each head is cut off, rotated, and joined to the rest again."""
    join = made_by(operand.value, "Concat")
    if operand.is_flat or join is None or len(join.inputs) != 2 or join.attributes.get_int("axis") not in (-1, 3):
        return None
    rotation, rest = made_by(join.inputs[0], "RotaryEmbedding"), made_by(join.inputs[1], "Slice")
    front = made_by(rotation.inputs[0], "Slice") if rotation else None
    if not (rotation and front and rest) or (whole := front.inputs[0]) is None or whole is not rest.inputs[0]:
        return None
    width = (dims_of(front.outputs[0]) or [None])[-1]
    cuts = [(scalar_of(each.inputs[1]), scalar_of(input_of(each, 4)) or 1) for each in (front, rest)]
    return (rotation, whole, width) if isinstance(width, int) and cuts == [(0, 1), (width, 1)] else None
