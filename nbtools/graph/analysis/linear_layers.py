"""A linear layer, in whichever way a graph spells it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.graph.values import constant_of, dims_of, only_user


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
        stored = array_of(self.weight)
        return stored.T if self.is_transposed else stored

    @property
    def width(self) -> int:
        return int(self.matrix.shape[1])


def linear_at(node: ir.Node) -> Linear | None:
    """The layer whose matrix product `node` is, if its weight is a constant and it does nothing else."""
    if node.domain or node.op_type not in ("MatMul", "Gemm"):
        return None
    x, stored = node.inputs[0], stored_matrix(node.inputs[1])
    if x is None or stored is None:
        return None
    weight, is_transposed = stored
    is_transposed ^= bool(node.attributes.get_int("transB", 0))
    depth, width = array_of(weight).shape[:: -1 if is_transposed else 1]
    y, bias = node.outputs[0], node.inputs[2] if len(node.inputs) > 2 else None
    if node.op_type == "Gemm":
        scales = {node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
        if node.attributes.get_int("transA", 0) or scales != {1.0} or (bias and not _is_bias(bias, width, y)):
            return None
        x, y = _around_reshapes(x, y, depth, width)
    if bias is None and (add := only_user(y)) and add.op_type == "Add":
        bias = next((each for each in add.inputs if each and _is_bias(each, width, y)), None)
        y = y if bias is None else add.outputs[0]
    return Linear(node, x, y, weight, is_transposed, bias)


def stored_matrix(value: ir.Value | None) -> tuple[ir.Value, bool] | None:
    """The constant with two axes behind `value`, and whether it is transposed on the way."""
    maker = value.producer() if value else None
    is_transposed = maker is not None and maker.op_type == "Transpose"
    if maker and is_transposed:
        value = maker.inputs[0] if list(maker.attributes.get_ints("perm", [1, 0])) == [1, 0] else None
    tensor = constant_of(value)
    return None if value is None or tensor is None or len(tensor.shape) != 2 else (value, is_transposed)


def readers_of(weight: ir.Value) -> set[ir.Node]:
    """The nodes that read `weight`, as it is or transposed."""
    users = weight.consumers()
    return {reader for node in users for reader in (node.successors() if node.op_type == "Transpose" else [node])}


def array_of(constant: ir.Value) -> np.ndarray:
    tensor = constant_of(constant)
    assert tensor is not None
    return tensor.numpy()


def _is_bias(value: ir.Value, width: int, y: ir.Value) -> bool:
    """A constant with one number for each output, whose leading axes of size 1 add none to `y`."""
    if (tensor := constant_of(value)) is None:
        return False
    shape = tensor.shape.numpy()
    return tensor.size == width and shape[-1:] == (width,) and len(shape) <= len(dims_of(y) or [width])


def _around_reshapes(rows: ir.Value, result: ir.Value, depth: int, width: int) -> tuple[ir.Value, ir.Value]:
    """`Gemm` takes two axes, so the leading ones are merged before it and parted after it."""
    merge, part = rows.producer(), only_user(result)
    if merge and part and merge.op_type == part.op_type == "Reshape" and (x := merge.inputs[0]):
        *leading, last = dims_of(x) or [None]
        if None not in leading and last == depth and dims_of(part.outputs[0]) == [*leading, width]:
            return x, part.outputs[0]
    return rows, result
