"""Attention as two matrix products around a softmax: all of it below opset 23, and some models' own code."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.attention import products_before
from nbtools.graph.values import dims_of, only_user, scalar_of
from nbtools.surgery.attention.masks import hides, lowest
from nbtools.surgery.attention.nodes import Nodes, made_by
from nbtools.surgery.attention.operands import before_reshape, unscaled
from nbtools.surgery.attention.site import Unfit


@dataclass(frozen=True)
class Formula:
    scores: ir.Node
    mix: ir.Node
    scale: float
    softcap: float
    terms: list[tuple[ir.Value, float]]
    """What is added to the scores, each with its factor."""

    def bias(self, heads: int, nodes: Nodes) -> ir.Value | None:
        parts = [_as_bias(term, factor, heads, nodes) for term, factor in self.terms]
        return reduce(lambda a, b: nodes.op("Add", a, b, at=a.producer()), parts) if parts else None


def formula_around(softmax: ir.Node, nodes: Nodes) -> Formula:
    value, scale, terms = softmax.inputs[0], 1.0, []
    if value is None or softmax.attributes.get_int("axis", -1) not in (-1, len(dims_of(value) or []) - 1):
        raise Unfit("its softmax does not run over the keys")
    products, softcap = products_before(value), 0.0
    while not (scores := made_by(value, "MatMul")):
        if scaled := unscaled(value):
            value, scale = scaled[0], scale * scaled[1]
        elif earlier := before_reshape(value) or _before_clamp(value):
            value = earlier
        elif softcap:
            raise Unfit("it changes its scores before it caps them")
        elif (cap := made_by(value, "Tanh")) and cap.inputs[0]:
            value, softcap = cap.inputs[0], scale
        else:
            value, term = _addends(value, products, nodes)
            terms.append((term, scale))
    return Formula(scores, _mix(softmax.outputs[0]), scale, softcap, terms)


def _addends(value: ir.Value, products: list[ir.Node], nodes: Nodes) -> tuple[ir.Value, ir.Value]:
    """`value` as the scores plus something else."""
    dtype = value.dtype or ir.DataType.FLOAT
    if node := made_by(value, "Add"):
        for scores, term in (node.inputs, node.inputs[::-1]):
            if scores and term and _has_scores(scores, products) and not _has_scores(term, products):
                return scores, term
    if node := made_by(value, "Where"):
        fills = [(fill := scalar_of(each)) is not None and hides(fill, dtype) for each in node.inputs[1:]]
        if sum(fills) == 1 and (scores := node.inputs[1 + fills.index(False)]) and (condition := node.inputs[0]):
            choices = [lowest(dtype) if is_fill else np.zeros((), dtype.numpy()) for is_fill in fills]
            term = nodes.op("Where", condition, *choices, at=node)
            term.type, term.shape = value.type, condition.shape
            return scores, term
    maker = value.producer()
    raise Unfit(f"its scores pass through {maker.op_type if maker else 'an input'}, which the fused kernels cannot do")


def _has_scores(value: ir.Value, products: list[ir.Node]) -> bool:
    """A product with a weight, as behind a learned bias, is no product of queries and keys."""
    found = [node for node in products_before(value) if node in products]
    return any(all(each and not each.is_initializer() for each in node.inputs) for node in found)


def _before_clamp(value: ir.Value) -> ir.Value | None:
    node = made_by(value, "Max")
    floor = scalar_of(node.inputs[-1]) if node and len(node.inputs) == 2 else None
    return node.inputs[0] if node and floor is not None and hides(floor, value.dtype or ir.DataType.FLOAT) else None


def _mix(weights: ir.Value) -> ir.Node:
    """The product of the weights and the values."""
    while True:
        user = only_user(weights) or _nan_guard(weights)
        if user and user.op_type == "MatMul" and user.inputs[0] is weights:
            return user
        if user is None or not (user is _nan_guard(weights) or before_reshape(user.outputs[0]) is weights):
            raise Unfit("its attention weights are an output, or are changed before they meet the values")
        weights = user.outputs[0]


def _nan_guard(weights: ir.Value) -> ir.Node | None:
    """`where(isnan(weights), 0, weights)`, with which the exporter mends rows that see no key."""
    users = {node.op_type: node for node in weights.consumers()}
    if users.keys() != {"IsNaN", "Where"} or len(weights.uses()) != 2 or weights.is_graph_output():
        return None
    condition, zero, _ = users["Where"].inputs
    return users["Where"] if condition is users["IsNaN"].outputs[0] and scalar_of(zero) == 0 else None


def _as_bias(term: ir.Value, factor: float, heads: int, nodes: Nodes) -> ir.Value:
    at, dims = term.producer(), dims_of(term)
    if dims is None:
        raise Unfit("the shape of its mask is unknown; apply infer_shapes() first")
    if factor != 1:
        term = nodes.op("Mul", term, np.array(factor, (term.dtype or ir.DataType.FLOAT).numpy()), at=at)
    if len(dims) == 3 and dims[0] != 1:
        # The heads were folded into the batch.
        shape = nodes.op("Concat", [-1, heads], nodes.op("Shape", term, at=at, start=1), at=at, axis=0)
        term = nodes.op("Reshape", term, shape, at=at)
    return term
