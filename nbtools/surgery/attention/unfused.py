"""Match attention that is written as two matrix products around a softmax.

All attention has this form below opset 23, and so does that of models with their own attention code.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.attention import find_products_before
from nbtools.graph.values import dims_of, get_only_consumer, scalar_of
from nbtools.surgery.attention.masks import get_mask_value, is_masking_value
from nbtools.surgery.attention.nodes import AttentionBuilder, get_producer
from nbtools.surgery.attention.operands import skip_reshape, strip_scale
from nbtools.surgery.attention.site import UnsupportedAttention

# The start, end, axis and step of a `Slice` that drops the last key.
_ALL_BUT_THE_LAST = ([0, -1, 3, 1], [0, -1, -1, 1], [0, -1, 3], [0, -1, -1])


@dataclass(frozen=True)
class UnfusedAttention:
    """The two products of an unfused attention, and what is done to the scores between them."""

    scores: ir.Node
    """The product of the queries and the keys."""
    value_product: ir.Node
    """The product of the attention weights and the values."""
    scale: float
    softcap: float
    terms: list[tuple[ir.Value, float]]
    """What is added to the scores, each with its factor."""
    sinks: ir.Value | None

    def build_bias(self, heads: int, nodes: AttentionBuilder) -> ir.Value | None:
        """Sum the terms into one bias, or return `None` if there are none."""
        biases = [_convert_to_bias(term, factor, heads, nodes) for term, factor in self.terms]
        return reduce(lambda a, b: nodes.op("Add", a, b, at=a.producer()), biases) if biases else None


def match_unfused_attention(softmax: ir.Node, nodes: AttentionBuilder) -> UnfusedAttention:
    """Walk back from `softmax` to the product of queries and keys, collecting scales, masks and a soft cap."""
    value = softmax.inputs[0]
    if value is None or softmax.attributes.get_int("axis", -1) not in (-1, len(dims_of(value) or []) - 1):
        raise UnsupportedAttention("its softmax does not run over the keys")
    value, weights, sinks = _strip_sinks(value, softmax.outputs[0]) or (value, softmax.outputs[0], None)
    products = find_products_before(value)
    scale, softcap = 1.0, 0.0
    terms = []
    while not (scores := get_producer(value, "MatMul")):
        if scaled := strip_scale(value):
            value, scale = scaled[0], scale * scaled[1]
        elif earlier := skip_reshape(value) or _skip_clamp(value):
            value = earlier
        elif softcap:
            raise UnsupportedAttention("it changes its scores before it caps them")
        elif (cap := get_producer(value, "Tanh")) and cap.inputs[0]:
            value, softcap = cap.inputs[0], scale
        else:
            value, term = _split_off_bias(value, products, nodes)
            terms.append((term, scale))
    return UnfusedAttention(scores, _find_value_product(weights), scale, softcap, terms, sinks)


def _strip_sinks(logits: ir.Value, weights: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """Match `softmax(concat(scores, sinks))[..., :-1]`. Return the scores, the weights that are kept, and the sinks."""
    shift = get_producer(logits, "Sub")
    peak = shift and get_producer(shift.inputs[1], "ReduceMax")
    # A softmax does not change when the same number is subtracted from a whole row.
    is_shifted = shift and peak and peak.inputs[0] is shift.inputs[0] and (dims_of(peak.outputs[0]) or [])[3:] == [1]
    concat = get_producer(shift.inputs[0] if shift and is_shifted else logits, "Concat")
    cut = get_only_consumer(weights)
    if not concat or len(concat.inputs) != 2 or concat.attributes.get_int("axis", 0) not in (-1, 3):
        return None
    if not cut or cut.op_type != "Slice" or [scalar_of(each) for each in cut.inputs[1:]] not in _ALL_BUT_THE_LAST:
        return None
    scores, column = concat.inputs
    repeat = get_producer(column, "Expand")
    per_head = repeat.inputs[0] if repeat else None
    if not scores or not column or not per_head or (dims_of(column) or [])[3:] != [1]:
        return None
    sinks, heads = skip_reshape(per_head), (dims_of(column) or [])[1]
    is_per_head = sinks and dims_of(sinks) == [heads] and dims_of(per_head) == [1, heads, 1, 1]
    return (scores, cut.outputs[0], sinks) if sinks and is_per_head else None


def _split_off_bias(value: ir.Value, products: list[ir.Node], nodes: AttentionBuilder) -> tuple[ir.Value, ir.Value]:
    """Split `value` into the scores and the bias or mask that is added to them."""
    dtype = value.dtype or ir.DataType.FLOAT
    if node := get_producer(value, "Add"):
        for scores, term in (node.inputs, node.inputs[::-1]):
            if scores and term and _depends_on_scores(scores, products) and not _depends_on_scores(term, products):
                return scores, term
    if node := get_producer(value, "Where"):
        fills = [(fill := scalar_of(each)) is not None and is_masking_value(fill, dtype) for each in node.inputs[1:]]
        if sum(fills) == 1 and (scores := node.inputs[1 + fills.index(False)]) and (condition := node.inputs[0]):
            choices = [get_mask_value(dtype) if is_fill else np.zeros((), dtype.numpy()) for is_fill in fills]
            term = nodes.op("Where", condition, *choices, at=node)
            term.type, term.shape = value.type, condition.shape
            return scores, term
    producer = value.producer()
    raise UnsupportedAttention(
        f"its scores pass through {producer.op_type if producer else 'an input'}, which the fused kernels cannot do"
    )


def _depends_on_scores(value: ir.Value, products: list[ir.Node]) -> bool:
    """Test whether `value` comes from a product of queries and keys. A learned bias may come from one with a weight."""
    found = [node for node in find_products_before(value) if node in products]
    return any(all(each and not each.is_initializer() for each in node.inputs) for node in found)


def _skip_clamp(value: ir.Value) -> ir.Value | None:
    """Return the input of a `Max` that only keeps masked scores finite."""
    node = get_producer(value, "Max")
    floor = scalar_of(node.inputs[-1]) if node and len(node.inputs) == 2 else None
    return (
        node.inputs[0]
        if node and floor is not None and is_masking_value(floor, value.dtype or ir.DataType.FLOAT)
        else None
    )


def _find_value_product(weights: ir.Value) -> ir.Node:
    """Find the product of the attention weights and the values."""
    while True:
        user = get_only_consumer(weights) or _find_nan_guard(weights)
        if user and user.op_type == "MatMul" and user.inputs[0] is weights:
            return user
        if user is None or not (user is _find_nan_guard(weights) or skip_reshape(user.outputs[0]) is weights):
            raise UnsupportedAttention(
                "its attention weights are an output, or are changed before they meet the values"
            )
        weights = user.outputs[0]


def _find_nan_guard(weights: ir.Value) -> ir.Node | None:
    """Find `where(isnan(weights), 0, weights)`, which the exporter adds for rows that see no key."""
    users = {node.op_type: node for node in weights.consumers()}
    if users.keys() != {"IsNaN", "Where"} or len(weights.uses()) != 2 or weights.is_graph_output():
        return None
    condition, zero, _ = users["Where"].inputs
    return users["Where"] if condition is users["IsNaN"].outputs[0] and scalar_of(zero) == 0 else None


def _convert_to_bias(term: ir.Value, factor: float, heads: int, nodes: AttentionBuilder) -> ir.Value:
    at, dims = term.producer(), dims_of(term)
    if dims is None:
        raise UnsupportedAttention("the shape of its mask is unknown; apply infer_shapes() first")
    if factor != 1:
        term = nodes.op("Mul", term, np.array(factor, (term.dtype or ir.DataType.FLOAT).numpy()), at=at)
    if len(dims) == 3 and dims[0] != 1:
        # The heads were folded into the batch.
        shape = nodes.op("Concat", [-1, heads], nodes.op("Shape", term, at=at, start=1), at=at, axis=0)
        term = nodes.op("Reshape", term, shape, at=at)
    return term
