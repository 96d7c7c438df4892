"""The `fold_batch_norms` surgery."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import get_array, get_stored_matrix
from nbtools.graph.provenance import MODULE, home_of
from nbtools.graph.values import constant_of, dims_of, get_only_consumer, name_of
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft
from nbtools.surgery.shaping import fill_in_shapes

CONVOLUTIONS = ("Conv", "ConvTranspose")
_LAYERS = (*CONVOLUTIONS, "Gemm", "MatMul")
_BATCH_NORM = "BatchNormalization"
_DEFAULT_EPSILON = 1e-5
_FIRST_OPSET_WITH_BROADCASTING = 7


@define
def fold_batch_norms(draft: Draft) -> None:
    """Fold each batch norm into the convolution or linear layer before it.

    At inference a batch norm scales and shifts each channel by constants, which the layer's weight and bias can hold.
    That saves a pass over the activations, and int8 kernels need it. A frozen batch norm after a convolution, spelled
    out as `Mul` and `Add`, is folded too. A layer that shares its weight with another gets a copy of its own.
    """
    fold_into_layers(draft)
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no batch norm")


@dataclass(frozen=True)
class _Affine:
    """A node that computes `x * scale + shift`, with one float64 number of each for every channel."""

    node: ir.Node
    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True)
class _Layer:
    """A convolution or a matrix product with constant parameters, whose output has its channels on axis 1."""

    node: ir.Node
    weight: ir.Value
    array: np.ndarray
    """The weight as the node reads it."""
    bias: ir.Value | None

    @property
    def channels(self) -> int:
        if self.node.op_type == "ConvTranspose":
            return int(self.array.shape[1] * self.node.attributes.get_int("group", 1))
        return int(self.array.shape[get_output_axis(self.node)])

    def scale_weight(self, scale: np.ndarray) -> np.ndarray:
        """Multiply the weights of each output channel by its `scale`."""
        shape = self.array.shape
        if self.node.op_type == "ConvTranspose":
            # The weight is (input channels, output channels of one group, ...).
            groups = self.node.attributes.get_int("group", 1)
            scaled = self.array.reshape(groups, shape[0] // groups, shape[1], -1) * scale.reshape(groups, 1, -1, 1)
        else:
            axis = get_output_axis(self.node)
            scaled = self.array * scale.reshape([-1 if each == axis else 1 for each in range(len(shape))])
        return np.asarray(scaled.reshape(shape))


def get_output_axis(layer: ir.Node) -> int:
    """Return the axis of the output channels in the weight that a convolution or a matrix product reads."""
    return 0 if layer.op_type == "Conv" or layer.attributes.get_int("transB") else 1


def fold_into_layers(draft: Draft, with_biases: bool = False) -> dict[ir.Node, list[ir.Node]]:
    """Fold the batch norms of a draft, and return the nodes that each layer has absorbed.

    With `with_biases`, a convolution also absorbs a constant `Add` or `Mul` that is no part of a batch norm.
    """
    if next(draft.nodes(_BATCH_NORM), None) and next(draft.nodes("MatMul"), None):
        fill_in_shapes(draft)
    absorbed: dict[ir.Node, list[ir.Node]] = {}
    stored: dict[Hashable, ir.Value] = {}
    overflowing: set[ir.Node] = set()
    for node in draft.nodes(*_LAYERS) if draft.opset >= _FIRST_OPSET_WITH_BROADCASTING else ():
        if (layer := _match_layer(node)) is None:
            continue
        chain = _follow_affine_nodes(layer)
        op_types = [each.node.op_type for each in chain]
        is_spelled_out = op_types[-2:] == ["Mul", "Add"] or (with_biases and chain)
        if _BATCH_NORM in op_types or (is_spelled_out and node.op_type in CONVOLUTIONS):
            if _fold(draft, layer, chain, stored):
                absorbed[node] = [each.node for each in chain]
                draft.matched += max(op_types.count(_BATCH_NORM), 1)
            else:
                overflowing.update(each.node for each in chain)
    for norm in draft.nodes(_BATCH_NORM):
        is_overflowing = norm in overflowing
        draft.skip(norm, "the folded weight would not be finite" if is_overflowing else _explain_unfolded(draft, norm))
    return absorbed


def _match_layer(node: ir.Node) -> _Layer | None:
    if node.domain or node.op_type not in _LAYERS:
        return None
    weight, bias = (*node.inputs, None)[1:3]
    if bias is not None and constant_of(bias) is None:
        return None
    if node.op_type in CONVOLUTIONS:
        return None if weight is None or constant_of(weight) is None else _Layer(node, weight, get_array(weight), bias)
    if (matrix := get_stored_matrix(weight)) is None or (node.op_type == "MatMul" and not _has_two_axes(node)):
        return None
    weight, is_transposed = matrix
    return _Layer(node, weight, get_array(weight).T if is_transposed else get_array(weight), bias)


def _has_two_axes(matmul: ir.Node) -> bool:
    """With more axes, a product's features are not on axis 1, which is the one that a batch norm scales."""
    return any(value and len(dims_of(value) or []) == 2 for value in (matmul.inputs[0], matmul.outputs[0]))


def _follow_affine_nodes(layer: _Layer) -> list[_Affine]:
    """List the nodes after `layer` that only scale and shift its channels, while nothing else reads their inputs."""
    chain: list[_Affine] = []
    value = layer.node.outputs[0]
    while (node := get_only_consumer(value)) and (affine := _match_affine(node, value, layer)):
        chain.append(affine)
        value = node.outputs[0]
    return chain


def _match_affine(node: ir.Node, x: ir.Value, layer: _Layer) -> _Affine | None:
    if node.domain or node.op_type not in (_BATCH_NORM, "Mul", "Add"):
        return None
    tensors = [constant_of(value) for value in node.inputs if value is not x]
    arrays = [tensor.numpy().astype(np.float64) for tensor in tensors if tensor is not None]
    channels, rank = layer.channels, layer.array.ndim
    if len(arrays) < len(tensors):
        return None
    if node.op_type == _BATCH_NORM:
        if _is_training(node) or any(array.shape != (channels,) for array in arrays):
            return None
        gamma, beta, mean, variance = arrays
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", _DEFAULT_EPSILON))
            return _Affine(node, scale, beta - mean * scale)
    (array,) = arrays
    if (1,) * (rank - array.ndim) + array.shape != (1, channels) + (1,) * (rank - 2):
        return None
    if node.op_type == "Mul":
        return _Affine(node, array.ravel(), np.zeros(channels))
    return _Affine(node, np.ones(channels), array.ravel())


def _is_training(norm: ir.Node) -> bool:
    """Before opset 14, a batch norm trains if it has outputs for its statistics."""
    return bool(norm.attributes.get_int("training_mode", 0)) or any(value.name for value in norm.outputs[1:])


def _fold(draft: Draft, layer: _Layer, chain: list[_Affine], stored: dict[Hashable, ir.Value]) -> bool:
    """Give the layer the parameters that include `chain`, and remove that. Return `False` if they are not finite."""
    node, dtype = layer.node, layer.array.dtype
    scale, bias = np.ones(layer.channels), np.zeros(layer.channels)
    with np.errstate(all="ignore"):
        if layer.bias is not None:
            bias = bias + node.attributes.get_float("beta", 1.0) * get_array(layer.bias).astype(np.float64)
        for each in chain:
            scale, bias = scale * each.scale, bias * each.scale + each.shift
        weight, bias = np.ascontiguousarray(layer.scale_weight(scale).astype(dtype)), bias.astype(dtype)
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        return False
    # Two calls of one module, as in a Siamese network, still share their weight afterwards.
    key = layer.weight, node.inputs[1] is layer.weight, node.op_type, weight.shape, scale.tobytes()
    stem = name_of(layer.weight).removesuffix(".weight")
    if key not in stored:
        stored[key] = draft.constant(f"{stem}.folded.weight", ir.Tensor(weight))
    node.replace_input_with(1, stored[key])
    new_bias = draft.constant(f"{stem}.folded.bias", bias)
    if node.op_type == "MatMul":
        node.op_type = "Gemm"
    node.attributes.pop("beta", None)
    node.resize_inputs(3)
    node.replace_input_with(2, new_bias)
    absorb_followers(draft, node, [each.node for each in chain])
    return True


def absorb_followers(draft: Draft, node: ir.Node, followers: list[ir.Node]) -> None:
    """Remove the chain of nodes after `node`, whose output takes over the name and the module of the chain's."""
    result, replaced = node.outputs[0], followers[-1].outputs[0]
    name, result.metadata_props[MODULE] = replaced.name, home_of(replaced)
    replaced.name = draft.builder.fresh(name_of(replaced))
    result.name = name
    result.type, result.shape = replaced.type or result.type, result.shape if replaced.shape is None else replaced.shape
    ir.convenience.replace_all_uses_with(replaced, result, replace_graph_outputs=True)
    (node.graph or draft.graph).remove(followers, safe=True)


def _explain_unfolded(draft: Draft, norm: ir.Node) -> str:
    x = norm.inputs[0]
    before = x.producer() if x else None
    if draft.opset < _FIRST_OPSET_WITH_BROADCASTING:
        return f"its opset of {draft.opset} is too old for a bias that broadcasts"
    if _is_training(norm):
        return "it is in training mode, and takes its statistics from each batch"
    if any(constant_of(value) is None for value in norm.inputs[1:]):
        return "its parameters are not constant"
    if x is None or before is None or before.op_type not in _LAYERS:
        return "no convolution or linear layer comes right before it"
    if get_only_consumer(x) is None:
        return f"the output of the {before.op_type} before it has another reader"
    if before.op_type == "MatMul" and not _has_two_axes(before):
        return "the axis that it normalizes is not known to hold the features of the MatMul before it"
    if _match_layer(before) is None:
        return f"the {before.op_type} before it has no constant floating-point weight and bias"
    return "it does not have one scale for each channel"
