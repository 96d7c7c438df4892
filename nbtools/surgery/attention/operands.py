"""Queries, keys and values, followed through the reshapes and transposes around an attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from nbtools.graph.values import constant_of, dims_of, only_user, scalar_of
from nbtools.surgery.attention.nodes import Nodes, input_of, made_by, shaped

# An order names the axes as they lie in memory: batch, heads, sequence and the head's own dimension.
BY_HEAD = "bhsd"
BY_TOKEN = "bshd"


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    order: str
    sizes: Mapping[str, Any]
    scale: float = 1.0
    """What the graph multiplies it by before it attends."""

    @property
    def heads(self) -> int:
        return int(self.sizes["h"])

    @property
    def head_size(self) -> int:
        return int(self.sizes["d"])

    @property
    def flat_dims(self) -> list[Any]:
        return [self.sizes["b"], self.sizes["s"], self.heads * self.head_size]

    @property
    def is_flat(self) -> bool:
        """Whether it is (batch, sequence, heads x head size), as a projection gives it and the kernels take it."""
        return len(dims_of(self.value) or []) == 3

    def flat(self, nodes: Nodes, at: ir.Node) -> ir.Value:
        if self.is_flat:
            return self.value
        return shaped(
            nodes.op("Reshape", self.ordered(BY_TOKEN, nodes, at), [0, 0, -1], at=at), self.value, self.flat_dims
        )

    def ordered(self, order: str, nodes: Nodes, at: ir.Node) -> ir.Value:
        """With four axes, in `order`."""
        value = self.value
        if self.is_flat:
            value = self._with_axes(nodes.op("Reshape", value, [0, 0, -1, self.head_size], at=at), BY_TOKEN)
        if order == self.order:
            return value
        return self._with_axes(nodes.op("Transpose", value, at=at, perm=list(map(self.order.index, order))), order)

    def repeated(self, heads: int, order: str, nodes: Nodes, at: ir.Node) -> Operand:
        """With each head copied for the query heads that share it."""
        if heads == self.heads:
            return self
        shared = [head * self.heads // heads for head in range(heads)]
        copies = nodes.op("Gather", self.ordered(order, nodes, at), shared, at=at, axis=order.index("h"))
        sizes = {**self.sizes, "h": heads}
        return Operand(shaped(copies, self.value, [sizes[axis] for axis in order]), order, sizes)

    def _with_axes(self, value: ir.Value, order: str) -> ir.Value:
        return shaped(value, self.value, [self.sizes[axis] for axis in order])


def flat_operand(value: ir.Value, heads: int) -> Operand | None:
    match dims_of(value):
        case [rows, length, int(width)]:
            return Operand(value, BY_TOKEN, {"b": rows, "s": length, "h": heads, "d": width // heads})
    return None


def origin(value: ir.Value | None, order: str, scalable: bool = False) -> Operand | None:
    """The earliest value that holds the same numbers as `value`, if need be but for a factor or repeated heads."""
    found: Operand | None = None
    scale = 1.0
    while value is not None:
        if here := _recognized(value, order, found):
            found = replace(here, scale=scale)
        if order == BY_HEAD and (shared := origin(_before_repeat(value), order)):
            return replace(shared, scale=scale)
        if transpose := made_by(value, "Transpose"):
            is_plain = not found or here or _has_heads_in_its_batch(value, order, found)
            if not is_plain or not (order := _permuted(order, transpose, backwards=True)):
                break
            value = transpose.inputs[0]
        elif scalable and (scaled := unscaled(value)):
            value, scale = scaled[0], scale * scaled[1]
        else:
            value = before_reshape(value)
    return found


def destination(value: ir.Value, sizes: Mapping[str, Any]) -> Operand | None:
    """The last value that holds the same numbers as an attention's result, which is ordered by head."""
    order, first = BY_HEAD, Operand(value, BY_HEAD, sizes)
    found = _recognized(value, order, first)
    while (user := only_user(value)) and user.op_type in ("Reshape", "Transpose") and user.inputs[0] is value:
        if user.op_type == "Transpose":
            if not found or found.value is not value or found.is_flat:
                break
            order = _permuted(order, user, backwards=False)
        value = user.outputs[0]
        found = _recognized(value, order, first) or found
        if found and found.is_flat:
            break
    return found


def unscaled(value: ir.Value) -> tuple[ir.Value, float] | None:
    """`value` as another one times a positive number."""
    if (node := made_by(value, "Mul", "Div")) is None:
        return None
    for varying, number in (node.inputs, node.inputs[::-1])[: 2 if node.op_type == "Mul" else 1]:
        if varying and (factor := scalar_of(number)) and factor > 0:
            return varying, factor if node.op_type == "Mul" else 1 / factor
    return None


def before_reshape(value: ir.Value) -> ir.Value | None:
    """The input of a node that leaves the numbers and their order as they are."""
    node = made_by(value, "Reshape", "Identity", "Cast")
    source = node.inputs[0] if node else None
    return source if source and source.dtype == value.dtype else None


def _recognized(value: ir.Value, order: str, known: Operand | None) -> Operand | None:
    dims = dims_of(value) or []
    if known and order == BY_TOKEN and dims == known.flat_dims:
        return Operand(value, order, known.sizes)
    if len(dims) != 4 or None in dims:
        return None
    sizes = dict(zip(order, dims, strict=True))
    is_fixed = isinstance(sizes["h"], int) and isinstance(sizes["d"], int)
    return Operand(value, order, sizes) if is_fixed and (known is None or known.sizes == sizes) else None


def _has_heads_in_its_batch(value: ir.Value, order: str, known: Operand) -> bool:
    return order.startswith("bh") and (dims_of(value) or [])[1:] == [known.sizes[axis] for axis in order[2:]]


def _permuted(order: str, transpose: ir.Node, backwards: bool) -> str:
    """The order on the other side of `transpose`; empty if that parts or joins axes in a way that has no name."""
    perm = list(transpose.attributes.get_ints("perm", []))
    if perm == [0, 2, 1] and order.startswith("bh"):
        perm = [0, 1, 3, 2]
    if len(perm) != 4:
        return ""
    return "".join(order[perm.index(axis) if backwards else perm[axis]] for axis in range(4))


def _before_repeat(value: ir.Value) -> ir.Value | None:
    """Heads are repeated by a new axis after theirs, as transformers does it, or by `Operand.repeated`."""
    if (gather := made_by(value, "Gather")) and gather.attributes.get_int("axis") == 1:
        picks, heads = constant_of(gather.inputs[1]), (dims_of(gather.inputs[0] or value) or [0, 0])[1]
        if picks is None or not isinstance(heads, int):
            return None
        is_repeat = picks.numpy().tolist() == [each * heads // picks.size for each in range(picks.size)]
        return gather.inputs[0] if is_repeat else None
    reshape = made_by(value, "Reshape")
    expand = made_by(reshape.inputs[0], "Expand") if reshape else None
    widen = made_by(expand.inputs[0], "Unsqueeze") if expand else None
    return widen.inputs[0] if widen and scalar_of(input_of(widen, 1)) == 2 else None
