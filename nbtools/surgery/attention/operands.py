"""An attention's queries, keys, values and result, traced through the reshapes and transposes around it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from nbtools.graph.values import constant_of, dims_of, get_only_consumer, scalar_of
from nbtools.surgery.attention.nodes import AttentionBuilder, get_producer, input_of, shaped

# A layout names the axes in their memory order: b(atch), h(eads), s(equence) and the head's own d(imension).
BHSD = "bhsd"
BSHD = "bshd"


@dataclass(frozen=True)
class Operand:
    """A query, key, value or result, with its layout and the size of each axis by the axis's letter."""

    value: ir.Value
    layout: str
    sizes: Mapping[str, Any]
    scale: float = 1.0
    """The factor that the graph applies to it before the attention."""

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

    def flat(self, nodes: AttentionBuilder, at: ir.Node) -> ir.Value:
        """Return the value as (batch, sequence, heads x head size), adding nodes if needed."""
        if self.is_flat:
            return self.value
        merged = nodes.op("Reshape", self.to_layout(BSHD, nodes, at), [0, 0, -1], at=at)
        return shaped(merged, self.value, self.flat_dims)

    def to_layout(self, layout: str, nodes: AttentionBuilder, at: ir.Node) -> ir.Value:
        """Return the value with four axes in `layout`, adding nodes if needed."""
        value = self.value
        if self.is_flat:
            value = self._annotate(nodes.op("Reshape", value, [0, 0, -1, self.head_size], at=at), BSHD)
        if layout == self.layout:
            return value
        return self._annotate(nodes.op("Transpose", value, at=at, perm=list(map(self.layout.index, layout))), layout)

    def repeat_heads(self, heads: int, layout: str, nodes: AttentionBuilder, at: ir.Node) -> Operand:
        """Repeat each key or value head once for every query head that shares it."""
        if heads == self.heads:
            return self
        shared = [head * self.heads // heads for head in range(heads)]
        copies = nodes.op("Gather", self.to_layout(layout, nodes, at), shared, at=at, axis=layout.index("h"))
        sizes = {**self.sizes, "h": heads}
        return Operand(shaped(copies, self.value, [sizes[axis] for axis in layout]), layout, sizes)

    def _annotate(self, value: ir.Value, layout: str) -> ir.Value:
        return shaped(value, self.value, [self.sizes[axis] for axis in layout])


def parse_flat_operand(value: ir.Value, heads: int) -> Operand | None:
    """Read a value of shape (batch, sequence, heads x head size) as an operand."""
    match dims_of(value):
        case [rows, length, int(width)]:
            return Operand(value, BSHD, {"b": rows, "s": length, "h": heads, "d": width // heads})
    return None


def trace_back(value: ir.Value | None, layout: str, through_scale: bool = False) -> Operand | None:
    """Find the earliest value with the same contents as `value`, looking through reshapes and transposes.

    Repeated heads are looked through too, and so is a scalar factor if `through_scale` is set.
    """
    found: Operand | None = None
    scale = 1.0
    while value is not None:
        if current := _match_operand(value, layout, found):
            found = replace(current, scale=scale)
        if layout == BHSD and (shared := trace_back(_skip_head_repeat(value), layout)):
            return replace(shared, scale=scale)
        if transpose := get_producer(value, "Transpose"):
            is_traceable = not found or current or _has_heads_folded_into_batch(value, layout, found)
            if not is_traceable or not (layout := _permute_layout(layout, transpose, backwards=True)):
                break
            value = transpose.inputs[0]
        elif through_scale and (scaled := strip_scale(value)):
            value, scale = scaled[0], scale * scaled[1]
        else:
            value = skip_reshape(value)
    return found


def trace_forward(value: ir.Value, sizes: Mapping[str, Any]) -> Operand | None:
    """Find the last value with the same contents as an attention's result, which has the layout BHSD."""
    layout, first = BHSD, Operand(value, BHSD, sizes)
    found = _match_operand(value, layout, first)
    while (user := get_only_consumer(value)) and user.op_type in ("Reshape", "Transpose") and user.inputs[0] is value:
        if user.op_type == "Transpose":
            if not found or found.value is not value or found.is_flat:
                break
            layout = _permute_layout(layout, user, backwards=False)
        value = user.outputs[0]
        found = _match_operand(value, layout, first) or found
        if found and found.is_flat:
            break
    return found


def strip_scale(value: ir.Value) -> tuple[ir.Value, float] | None:
    """If `value` is another value times a positive scalar, return that value and the scalar."""
    if (node := get_producer(value, "Mul", "Div")) is None:
        return None
    for varying, number in (node.inputs, node.inputs[::-1])[: 2 if node.op_type == "Mul" else 1]:
        if varying and (factor := scalar_of(number)) and factor > 0:
            return varying, factor if node.op_type == "Mul" else 1 / factor
    return None


def skip_reshape(value: ir.Value) -> ir.Value | None:
    """Return the input of a `Reshape`, `Identity` or no-op `Cast` that produces `value`."""
    node = get_producer(value, "Reshape", "Identity", "Cast")
    source = node.inputs[0] if node else None
    return source if source and source.dtype == value.dtype else None


def _match_operand(value: ir.Value, layout: str, known: Operand | None) -> Operand | None:
    """Read `value` as an operand in `layout`, if its shape fits and agrees with the `known` one."""
    dims = dims_of(value) or []
    if known and layout == BSHD and dims == known.flat_dims:
        return Operand(value, layout, known.sizes)
    if len(dims) != 4 or None in dims:
        return None
    sizes = dict(zip(layout, dims, strict=True))
    is_static = isinstance(sizes["h"], int) and isinstance(sizes["d"], int)
    return Operand(value, layout, sizes) if is_static and (known is None or known.sizes == sizes) else None


def _has_heads_folded_into_batch(value: ir.Value, layout: str, known: Operand) -> bool:
    return layout.startswith("bh") and (dims_of(value) or [])[1:] == [known.sizes[axis] for axis in layout[2:]]


def _permute_layout(layout: str, transpose: ir.Node, backwards: bool) -> str:
    """Return the layout on the other side of `transpose`, or an empty string if no layout describes it."""
    perm = list(transpose.attributes.get_ints("perm", []))
    if perm == [0, 2, 1] and layout.startswith("bh"):
        perm = [0, 1, 3, 2]
    if len(perm) != 4:
        return ""
    return "".join(layout[perm.index(axis) if backwards else perm[axis]] for axis in range(4))


def _skip_head_repeat(value: ir.Value) -> ir.Value | None:
    """Return the value before its heads were repeated, by transformers' `repeat_kv` or by `Operand.repeat_heads`."""
    if (gather := get_producer(value, "Gather")) and gather.attributes.get_int("axis") == 1:
        indices, heads = constant_of(gather.inputs[1]), (dims_of(gather.inputs[0] or value) or [0, 0])[1]
        if indices is None or not isinstance(heads, int):
            return None
        is_repeat = indices.numpy().tolist() == [each * heads // indices.size for each in range(indices.size)]
        return gather.inputs[0] if is_repeat else None
    reshape = get_producer(value, "Reshape")
    expand = get_producer(reshape.inputs[0], "Expand") if reshape else None
    unsqueeze = get_producer(expand.inputs[0], "Unsqueeze") if expand else None
    return unsqueeze.inputs[0] if unsqueeze and scalar_of(input_of(unsqueeze, 1)) == 2 else None
