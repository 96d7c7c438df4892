"""The end of a decoder: the projection onto the vocabulary, and what is done to its result."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from nbtools.graph.attentions import PRODUCTS, products_before
from nbtools.graph.values import constant_of, dims_of

# A bias, a scale or a soft cap; the reshapes around a `Gemm`; and what a quantizer puts around a product.
_PER_POSITION = ("Add", "Sub", "Mul", "Div", "Tanh", "Cast", "Identity", "Reshape", "Slice", "DynamicQuantizeLinear")
_NO_HEAD = "its logits do not come straight from a matrix product with a weight"


@dataclass(frozen=True)
class Head:
    hidden: ir.Value
    """What is projected, as (batch, length, width)."""
    product: ir.Node
    nodes: list[ir.Node]
    """All that lie between `hidden` and the logits. Each treats every position alone."""


def head_of(logits: ir.Value) -> Head | str:
    """The head that gives `logits`, or why there is none."""
    product = next(iter(products_before(logits)), None)
    hidden, last = None if product is None else _projected_by(product), logits.producer()
    if product is None or hidden is None or last is None:
        return _NO_HEAD
    nodes = [last]
    for node in nodes:
        if not _is_per_position(node, product):
            return _NO_HEAD
        for value in node.inputs[:1] if node.op_type == "Reshape" else node.inputs:
            if value is None or value is hidden or _is_fixed(value):
                continue
            if (maker := value.producer()) is None:
                return _NO_HEAD
            nodes += [maker] * (maker not in nodes)
    inner = [value for node in nodes for value in node.outputs]
    if any(set(value.consumers()) - set(nodes) or (value.is_graph_output() and value is not logits) for value in inner):
        return "another output needs its projection at every position"
    return Head(hidden, product, nodes)


def _projected_by(product: ir.Node) -> ir.Value | None:
    value = product.inputs[0]
    while value and (maker := value.producer()):
        if len(dims_of(value) or []) == 3 and maker.op_type != "DynamicQuantizeLinear":
            return value
        value = maker.inputs[0] if maker.op_type in ("Reshape", "Cast", "DynamicQuantizeLinear") else None
    return None


def _is_per_position(node: ir.Node, product: ir.Node) -> bool:
    if node.op_type == "Slice":
        axes = constant_of(node.inputs[3]) if len(node.inputs) > 3 else None
        return axes is not None and axes.numpy().tolist() == [-1]
    return node is product if node.op_type in PRODUCTS else node.op_type in _PER_POSITION


def _is_fixed(value: ir.Value) -> bool:
    """A weight, also after it has been transposed, cast or dequantized."""
    maker = value.producer()
    if maker is None or maker.op_type not in ("Transpose", "Cast", "DequantizeLinear", "Reshape"):
        return constant_of(value) is not None
    return all(each is None or _is_fixed(each) for each in maker.inputs)
