"""Recognise a linear layer, whether the graph has it as `MatMul` and `Add` or as `Gemm`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.graph.values import constant_of, dims_of, get_only_consumer


@dataclass(frozen=True)
class Linear:
    """`y = x @ weight + bias`: a `MatMul` with the `Add` after it, or a `Gemm` with the two reshapes around it."""

    product: ir.Node
    x: ir.Value
    y: ir.Value
    weight: ir.Value
    is_transposed: bool
    """Whether the weight is stored as (outputs, inputs), as a tied embedding is."""
    bias: ir.Value | None = None

    @property
    def matrix(self) -> np.ndarray:
        """The weight as (inputs, outputs)."""
        stored = get_array(self.weight)
        return stored.T if self.is_transposed else stored

    @property
    def width(self) -> int:
        """The number of output features."""
        return int(self.matrix.shape[1])


def match_linear(node: ir.Node) -> Linear | None:
    """Recognise the linear layer whose matrix product is `node`. The weight must be constant, and unscaled."""
    if node.domain or node.op_type not in ("MatMul", "Gemm"):
        return None
    x, stored = node.inputs[0], get_stored_matrix(node.inputs[1])
    if x is None or stored is None:
        return None
    weight, is_transposed = stored
    is_transposed ^= bool(node.attributes.get_int("transB", 0))
    in_features, width = get_array(weight).shape[:: -1 if is_transposed else 1]
    y, bias = node.outputs[0], node.inputs[2] if len(node.inputs) > 2 else None
    if node.op_type == "Gemm":
        scales = {node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
        if node.attributes.get_int("transA", 0) or scales != {1.0} or (bias and not _is_bias(bias, width, y)):
            return None
        x, y = _skip_reshapes(x, y, in_features, width)
    if bias is None and (add := get_only_consumer(y)) and add.op_type == "Add":
        bias = next((each for each in add.inputs if each and _is_bias(each, width, y)), None)
        y = y if bias is None else add.outputs[0]
    return Linear(node, x, y, weight, is_transposed, bias)


def get_stored_matrix(value: ir.Value | None) -> tuple[ir.Value, bool] | None:
    """Return the 2-D constant behind `value`, and whether a `Transpose` lies between them."""
    producer = value.producer() if value else None
    is_transposed = producer is not None and producer.op_type == "Transpose"
    if producer and is_transposed:
        value = producer.inputs[0] if list(producer.attributes.get_ints("perm", [1, 0])) == [1, 0] else None
    tensor = constant_of(value)
    return None if value is None or tensor is None or len(tensor.shape) != 2 else (value, is_transposed)


def list_readers(weight: ir.Value) -> set[ir.Node]:
    """Find the nodes that read `weight`, directly or through a `Transpose`."""
    users = weight.consumers()
    return {reader for node in users for reader in (node.successors() if node.op_type == "Transpose" else [node])}


def get_array(constant: ir.Value) -> np.ndarray:
    """Return the array of a value that is known to be constant."""
    tensor = constant_of(constant)
    assert tensor is not None
    return tensor.numpy()


def _is_bias(value: ir.Value, width: int, y: ir.Value) -> bool:
    """Tell whether `value` is a constant with one number per output feature, which broadcasts without adding axes."""
    if (tensor := constant_of(value)) is None:
        return False
    shape = tensor.shape.numpy()
    return tensor.size == width and shape[-1:] == (width,) and len(shape) <= len(dims_of(y) or [width])


def _skip_reshapes(rows: ir.Value, result: ir.Value, in_features: int, width: int) -> tuple[ir.Value, ir.Value]:
    """Return the values outside the reshapes that flatten the leading axes for a `Gemm` and restore them."""
    merge, split = rows.producer(), get_only_consumer(result)
    if merge and split and merge.op_type == split.op_type == "Reshape" and (x := merge.inputs[0]):
        *leading, last = dims_of(x) or [None]
        if None not in leading and last == in_features and dims_of(split.outputs[0]) == [*leading, width]:
            return x, split.outputs[0]
    return rows, result
