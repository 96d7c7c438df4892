"""Run a float16 or quantized graph with float32 activations.

Two graphs that compute the same function disagree by far more than the float32 tolerance once they round their
activations, because the least change moves a value to another integer or float16 number. With that rounding taken
out of both, and their weights as they are, an exact rewrite is exact again.
"""

from __future__ import annotations

from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from nbtools.graph.snapshot import snapshot, values_of
from nbtools.graph.values import name_of
from nbtools.graph.weights import graphs_of

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_TYPE_ATTRIBUTES = ("to", "dtype", "softmax_precision", "stash_type")


class Rounding(Enum):
    """The ways in which a graph can round its activations to a lower precision."""

    FLOAT16 = auto()
    DYNAMIC_INT8 = auto()
    BLOCKWISE_INT8 = auto()


def find_rounding(model: ir.Model) -> set[Rounding]:
    """Find the ways in which `model` rounds its activations."""
    nodes = [node for graph in graphs_of(model) for node in graph]
    found = {
        Rounding.FLOAT16: any(value.dtype == _HALF for value in values_of(model)),
        Rounding.DYNAMIC_INT8: any(map(_quantizes_for_matmul, nodes)),
        Rounding.BLOCKWISE_INT8: any(map(_computes_in_int8, nodes)),
    }
    return {kind for kind, is_there in found.items() if is_there}


def widen(model: ir.Model, kinds: set[Rounding]) -> ir.Model:
    """Return a copy of `model` that keeps its activations in float32 in place of these `kinds` of rounding."""
    copy = snapshot(model)
    nodes = [node for graph in graphs_of(copy) for node in graph]
    if Rounding.FLOAT16 in kinds:
        _upcast_float16(copy, nodes)
    if Rounding.BLOCKWISE_INT8 in kinds:
        for node in filter(_computes_in_int8, nodes):
            del node.attributes["accuracy_level"]
    if Rounding.DYNAMIC_INT8 in kinds:
        for node in list(filter(_quantizes_for_matmul, nodes)):
            _remove_quantizer(node)
    return copy


def _computes_in_int8(node: ir.Node) -> bool:
    return node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level", 0) > 1


def _quantizes_for_matmul(node: ir.Node) -> bool:
    """Tell whether `node` is a `DynamicQuantizeLinear` whose integers only feed `MatMulInteger` nodes."""
    if node.op_type != "DynamicQuantizeLinear":
        return False
    integers, _, zero_point = node.outputs
    uses = [*integers.uses(), *zero_point.uses()]
    return all(use.node.op_type == "MatMulInteger" and use.node.inputs[0] is integers for use in uses)


def _upcast_float16(model: ir.Model, nodes: list[ir.Node]) -> None:
    for value in values_of(model):
        if value.const_value is not None and value.const_value.dtype == _HALF:
            value.const_value = _as_float32(value.const_value)
        if value.dtype == _HALF and isinstance(value.type, ir.TensorType):
            value.type = ir.TensorType(_FLOAT)
    for node in nodes:
        for name, attribute in list(node.attributes.items()):
            if attribute.is_ref():
                continue
            if name in _TYPE_ATTRIBUTES and attribute.value == _HALF:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
                node.attributes[name] = ir.AttrTensor(name, _as_float32(attribute.value))


def _as_float32(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _remove_quantizer(quantizer: ir.Node) -> None:
    """Multiply the float activations by the integer weights, and give the scale that follows the value 1."""
    integers, scale, _ = quantizer.outputs
    for product in integers.consumers():
        weight, weight_zero_point = product.inputs[1], (*product.inputs, None, None)[3]
        weight = _insert_before(product, "weight", "Cast", [weight], to=_FLOAT)
        if weight_zero_point is not None:
            offset = _insert_before(product, "offset", "Cast", [weight_zero_point], to=_FLOAT)
            weight = _insert_before(product, "centred", "Sub", [weight, offset])
        _replace_node(
            product, product.outputs[0], _insert_before(product, "product", "MatMul", [quantizer.inputs[0], weight])
        )
    _replace_node(quantizer, scale, _insert_before(quantizer, "scale", "Constant", [], value_float=1.0))


def _insert_before(
    before: ir.Node, label: str, op_type: str, inputs: list[ir.Value | None], **attributes: float
) -> ir.Value:
    assert before.graph is not None
    result = ir.Value(name=f"{name_of(before.outputs[0])} (widened {label})")
    before.graph.insert_before(before, ir.node(op_type, inputs, attributes, outputs=[result]))
    return result


def _replace_node(node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    assert node.graph is not None
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)
