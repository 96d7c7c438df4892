"""Shapes that ONNX's own inference leaves open: those that take arithmetic, and those of ONNX Runtime's operators.

A size is a sympy expression, or `None` where it is unknown. A rule raises `ValueError` or `TypeError` to give up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import onnx_ir as ir
import sympy

from nbtools.graph.analysis.shape_tensors import read_integers

Sizes = list[Any]
ShapeRule = Callable[[ir.Node, Any, Any], Sizes]

_SLICE_TO_END = 2**31 - 1

# The outputs, by index, that have the type and shape of the first input.
LIKE_FIRST_INPUT = {
    **dict.fromkeys(("FastGelu", "Gelu", "QuickGelu", "BiasGelu", "RotaryEmbedding"), (0,)),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), (0,)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (0, 3)),
}


def _broadcast(node: ir.Node, shapes: Any, known: Any) -> Sizes:
    axes = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return [_broadcast_sizes({size for size in sizes if size != 1}) for sizes in axes][::-1]


def _broadcast_sizes(sizes: set[sympy.Expr]) -> sympy.Expr:
    """Broadcast the sizes of one axis. A number wins, since any other size has to equal it or be 1."""
    return next((size for size in sizes if size.is_Integer), sympy.Max(*sizes) if sizes else sympy.Integer(1))


def _reshape(node: ir.Node, shapes: Any, known: Any) -> Sizes:
    copies = not node.attributes.get_int("allowzero", 0)
    sizes = [shapes[0][axis] if size == 0 and copies else size for axis, size in enumerate(known[1])]
    if -1 not in sizes:
        return sizes
    rest = None
    if shapes[0] is not None:
        rest = sympy.cancel(math.prod(shapes[0]) / -math.prod(sizes))
    return [size if size != -1 else rest if rest is not None and rest.is_integer else None for size in sizes]


def _concat(node: ir.Node, shapes: Any, known: Any) -> Sizes:
    sizes: Sizes = [None] * len(shapes[0])
    axis = node.attributes["axis"].as_int()
    sizes[axis] = sum(shape[axis] for shape in shapes)
    return sizes


def _flatten(node: ir.Node, shapes: Any, known: Any) -> Sizes:
    axis = node.attributes.get_int("axis", 1)
    return [sympy.Mul(*shapes[0][:axis]), sympy.Mul(*shapes[0][axis:])]


def _range(node: ir.Node, shapes: Any, known: Any) -> Sizes:
    start, end, step = (each.item() for each in known)
    return [sympy.Max(0, sympy.ceiling((end - start) / step))]


def _slice(node: ir.Node, shapes: Any, known: Any) -> Sizes:
    starts, ends = (
        read_integers(node, name, index, known) or known[index] for index, name in ((1, "starts"), (2, "ends"))
    )
    has_axes, has_steps = (len(node.inputs) > index and node.inputs[index] is not None for index in (3, 4))
    axes = read_integers(node, "axes", 3, known) if has_axes or "axes" in node.attributes else range(len(starts))
    steps = known[4] if has_steps else [1] * len(starts)
    sizes = list(shapes[0])
    for axis, start, end, step in zip(axes or [], starts, ends, steps, strict=True):
        first, last = (_clamp_bound(sympy.Integer(0) + bound, sizes[axis]) for bound in (start, end))
        sizes[axis] = None if step != 1 or first is None or last is None else sympy.Max(0, last - first)
    return sizes


def _clamp_bound(bound: sympy.Expr, size: sympy.Expr) -> sympy.Expr | None:
    """Turn a slice's start or end into a position on an axis of `size`; `None` if its sign is unknown."""
    if bound.is_Integer and bound >= _SLICE_TO_END:
        return size
    return sympy.Min(bound, size) if bound.is_nonnegative else sympy.Max(0, size + bound) if bound.is_negative else None


def _attention(node: ir.Node, shapes: Any, known: Any) -> Sizes:
    batch, length, width = shapes[0]
    if node.op_type == "GroupQueryAttention":
        heads, kv_heads = (node.attributes[name].as_int() for name in ("num_heads", "kv_num_heads"))
        return [batch, length, width if node.inputs[1] else width * heads // (heads + 2 * kv_heads)]
    return [batch, length, shapes[2][2] if len(shapes[2]) == 3 else shapes[2][1] * shapes[2][3]]


_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Where", "And", "Or")
_COMPARING = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")

# Each gives the shape of the first output, from the inputs' shapes and from their contents where those are known.
SHAPE_RULES: dict[str, ShapeRule] = {
    **dict.fromkeys((*_BROADCASTING, *_COMPARING), _broadcast),
    "Reshape": _reshape,
    "Concat": _concat,
    "Flatten": _flatten,
    "Range": _range,
    "Slice": _slice,
    "Expand": lambda node, shapes, known: _broadcast(node, [shapes[0], known[1]], known),
    "ConstantOfShape": lambda node, shapes, known: list(known[0]),
    "MultiHeadAttention": _attention,
    "GroupQueryAttention": _attention,
    "MatMulNBits": lambda node, shapes, known: [*shapes[0][:-1], sympy.Integer(node.attributes["N"].as_int())],
    "FusedGemm": lambda node, shapes, known: [
        shapes[0][node.attributes.get_int("transA", 0)],
        shapes[1][1 - node.attributes.get_int("transB", 0)],
    ],
}
