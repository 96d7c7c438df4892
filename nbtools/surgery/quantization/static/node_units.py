"""Find the node units of a graph: the nodes that a provider runs in integers when Q and DQ nodes surround them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import get_stored_matrix, match_linear
from nbtools.graph.values import constant_of, get_only_consumer, scalar_of
from nbtools.surgery.builder import FLOAT

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

# These only move or pick numbers of their first input, so their outputs keep its grid.
_MOVING = {
    *("MaxPool", "GlobalMaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
    *("Resize", "Pad", "DepthToSpace", "SpaceToDepth", "Identity"),
}
_UNARY = {
    *("AveragePool", "GlobalAveragePool", "ReduceMean", "Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid"),
    "HardSwish",
}
_VARIADIC = {"Add", "Mul", "Concat"}


@dataclass(frozen=True)
class Weight:
    """A layer's constant weight, and whether a `Transpose` lies between it and the layer."""

    value: ir.Value
    is_transposed: bool = False


@dataclass(frozen=True, eq=False)
class NodeUnit:
    """A node, with the nodes after it that it absorbs when it is quantized.

    Attributes:
        inputs: The tensors that it reads as uint8.
        weight: That of a convolution or a matrix product. A unit without one only links such layers.
        bias: The layer's constant bias, with one number for each output channel.
        bias_add: The `Add` that applies the bias to a `MatMul`.
        activation: A `Relu`, or a `Clip` from 0, which an output range that starts at 0 makes redundant.
        ceiling: The upper bound of that activation.
    """

    node: ir.Node
    inputs: tuple[ir.Value, ...]
    weight: Weight | None = None
    bias: ir.Value | None = None
    bias_add: ir.Node | None = None
    activation: ir.Node | None = None
    ceiling: float = math.inf

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for node in (self.node, self.bias_add, self.activation) if node is not None]

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return tuple(self.nodes[-1].outputs)

    @property
    def channel_axis(self) -> int:
        """The axis of a layer's input that holds its channels."""
        return -1 if self.node.op_type in ("Gemm", "MatMul") else 1

    @property
    def has_integer_kernel(self) -> bool:
        """An integer layer takes no factors, and adds only a constant with one number for each output channel."""
        if self.node.op_type == "Gemm":
            return match_linear(self.node) is not None
        return self.bias is None or constant_of(self.bias) is not None

    @property
    def keeps_grid(self) -> bool:
        """Whether its outputs have the scale and the zero point of its input."""
        return self.node.op_type in _MOVING


def find_weight(node: ir.Node) -> Weight | None:
    """Return the constant weight of a convolution or a matrix product, and `None` for any other node."""
    if node.domain or node.op_type not in LAYERS or node.inputs[1] is None:
        return None
    if node.op_type in ("Gemm", "MatMul"):
        return Weight(*matrix) if (matrix := get_stored_matrix(node.inputs[1])) else None
    return Weight(node.inputs[1]) if constant_of(node.inputs[1]) is not None else None


def match_layer(node: ir.Node, weight: Weight) -> NodeUnit:
    """Describe a convolution or a matrix product, with its bias and its activation."""
    bias, bias_add = (*node.inputs, None)[2], None
    if node.op_type == "MatMul" and (linear := match_linear(node)) and linear.bias:
        bias, bias_add = linear.bias, linear.y.producer()
    inputs = tuple(filter(None, node.inputs[:1]))
    return NodeUnit(node, inputs, weight, bias, bias_add, *_match_activation(bias_add or node))


def _match_activation(node: ir.Node) -> tuple[ir.Node | None, float]:
    after = get_only_consumer(node.outputs[0])
    if after is None or after.domain or after.op_type not in ("Relu", "Clip"):
        return None, math.inf
    low, high = (*after.inputs, None, None)[1:3]
    ceiling = math.inf if high is None else scalar_of(high)
    is_redundant = after.op_type == "Relu" or scalar_of(low) == 0
    return (after, ceiling) if is_redundant and ceiling is not None and ceiling > 0 else (None, math.inf)


def link_layers(
    graph: ir.Graph, layers: list[NodeUnit], can_quantize: Callable[[NodeUnit], bool], fits: Callable[[ir.Value], bool]
) -> list[NodeUnit]:
    """Return `layers` and the units that lie between them, such as a residual `Add` or a pooling, in the graph's order.

    `fits` tells whether a value can be stored in 8 bits, and `can_quantize` whether the user allows a unit. A node is
    taken only if its inputs are quantized anyway and a layer reads its result, since then it saves a conversion.
    """
    by_node = {unit.node: unit for unit in layers}
    absorbed = {node for unit in layers for node in unit.nodes}
    wanted = {value for unit in layers for value in unit.inputs}
    quantized = wanted | {value for unit in layers for value in unit.outputs if fits(value)}
    units = []
    for node in graph:
        if node in by_node:
            units.append(by_node[node])
        elif node not in absorbed and (link := _match_link(node)) and can_quantize(link):
            activations = [value for value in link.inputs if constant_of(value) is None]
            if activations and quantized.issuperset(activations) and (link.keeps_grid or fits(link.outputs[0])):
                units.append(link)
                absorbed.update(link.nodes)
                quantized.update(link.outputs)
    return list(_drop_dead_ends(units, wanted))[::-1]


def _match_link(node: ir.Node) -> NodeUnit | None:
    if node.domain or node.op_type not in _MOVING | _UNARY | _VARIADIC:
        return None
    inputs = tuple(filter(None, node.inputs if node.op_type in _VARIADIC else node.inputs[:1]))
    if node.op_type in _MOVING:
        return NodeUnit(node, inputs) if _only_moves(node) else None
    constants = (tensor for value in inputs if (tensor := constant_of(value)) is not None)
    if any(tensor.dtype != FLOAT or not np.isfinite(tensor.numpy()).all() for tensor in constants):
        return None
    activation, ceiling = _match_activation(node) if node.op_type in ("Add", "Mul") else (None, math.inf)
    return NodeUnit(node, inputs, activation=activation, ceiling=ceiling)


def _only_moves(node: ir.Node) -> bool:
    match node.op_type, node.inputs:
        case "MaxPool", _:
            return len(node.outputs) == 1
        case "Pad", [_, _, ir.Value() as filler, *_]:
            return scalar_of(filler) == 0
        case "Resize", _:
            is_extrapolating = node.attributes.get_float("extrapolation_value", 0.0) != 0
            return node.attributes.get_string("mode", "nearest") != "cubic" and not is_extrapolating
    return True


def _drop_dead_ends(units: list[NodeUnit], wanted: set[ir.Value]) -> Iterator[NodeUnit]:
    """Yield the layers, and the links that lead to one, from the last to the first."""
    for unit in reversed(units):
        if unit.weight or not wanted.isdisjoint(unit.outputs):
            wanted.update(unit.inputs)
            yield unit
