"""Read a weight as the numbers that it stands for. A quantized one is dequantized as the node that reads it does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, explain_errors
from nbtools.graph.numbers.results import HeatMap, ValueSummary
from nbtools.graph.numbers.statistics import map_array, summarize_array
from nbtools.graph.values import name_of
from nbtools.graph.weights import dtype_name

# For each operator and the index of its weight: the indices of the scale and the zero point, and the channel axis.
_LINEAR_RULES = {
    ("DynamicQuantizeMatMul", 1): (2, 3, -1),
    ("MatMulIntegerToFloat", 1): (3, 5, -1),
    ("QLinearMatMul", 3): (4, 5, -1),
    ("QGemm", 3): (4, 5, -1),
    ("QAttention", 1): (4, 7, -1),
    ("QLinearConv", 3): (4, 5, 0),
}
_DEFAULT_BLOCK_SIZE = 128


def summarize_weight(value: ir.Value) -> ValueSummary:
    """Compute the statistics of an initializer or a `Constant`'s output."""
    tensor, real = _get_tensor(value), dequantize_weight(value)
    if real is None:
        return summarize_array(name_of(value), read_weight(value))
    note = f"Dequantized. It is stored as {dtype_name(tensor.dtype)}{list(tensor.shape.numpy())}."
    return replace(summarize_array(name_of(value), real), note=note)


def map_weight(value: ir.Value, index: Sequence[int] = ()) -> HeatMap | None:
    """Map a slice of an initializer or a `Constant`'s output."""
    real = dequantize_weight(value)
    return map_array(read_weight(value) if real is None else real, index)


def find_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer, even one that a caller may override, or of a dense `Constant`."""
    producer = value.producer()
    if producer is not None and (producer.op_type != "Constant" or "sparse_value" in producer.attributes):
        return None
    return value.const_value if producer is None else ir.convenience.get_const_tensor(value)


def read_weight(value: ir.Value) -> np.ndarray:
    """Read a weight as it is stored."""
    with explain_errors(f"The data of {value.name} cannot be read", "Check the model's data file."):
        return _get_tensor(value).numpy()


def dequantize_weight(value: ir.Value) -> np.ndarray | None:
    """Compute the real values of a quantized weight. Return `None` for any other, or if its scale is not constant."""
    if _get_tensor(value).dtype.bitwidth > 32 or not value.uses():
        return None
    with explain_errors(f"{value.name} cannot be dequantized", "Check the shapes of its scale and zero point."):
        return _dequantize(value, read_weight(value))


def _get_tensor(value: ir.Value) -> ir.TensorProtocol:
    if (tensor := find_tensor(value)) is None:
        raise Error(f"{value.name} is no weight. Run the model to see it.")
    return tensor


def _dequantize(value: ir.Value, stored: np.ndarray) -> np.ndarray | None:
    for node, index in value.uses():
        real = None
        if (node.op_type, index) in _LINEAR_RULES:
            scale_at, zero_at, axis = _LINEAR_RULES[node.op_type, index]
            axis = 0 if node.attributes.get_int("transB") else axis
            real = _apply_scale(stored, _read_input(node, scale_at), _read_input(node, zero_at), axis)
        elif (node.op_type, index) == ("DequantizeLinear", 0):
            axis, block_size = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
            real = _apply_scale(stored, _read_input(node, 1), _read_input(node, 2), axis, block_size)
        elif (node.op_type, index) == ("MatMulNBits", 1):
            real = _dequantize_matmul_blocks(node, stored)
        elif (node.op_type, index) == ("GatherBlockQuantized", 0):
            real = _dequantize_table_blocks(node, stored)
        elif node.op_type in ("MatMulInteger", "ConvInteger") and index == 1:
            axis = -1 if node.op_type == "MatMulInteger" else 0
            real = _apply_scale(stored, _find_scale_after(node), _read_input(node, 3), axis)
        elif node.op_type == "Identity":
            real = _dequantize(node.outputs[0], stored)
        elif index == 0 and stored.dtype.itemsize == 1:
            real = _dequantize_behind(node, stored)
        if real is not None:
            return real
    return None


def _dequantize_behind(node: ir.Node, stored: np.ndarray) -> np.ndarray | None:
    """Dequantize a weight that is rearranged or looked up in before it meets its scale."""
    if node.op_type == "Reshape" and (shape := _read_input(node, 1)) is not None:
        return _dequantize(node.outputs[0], _reshape(stored, shape))
    if node.op_type == "Transpose":
        return _dequantize(node.outputs[0], stored.transpose(node.attributes.get_ints("perm")))
    if node.op_type == "Gather":
        for reader in node.outputs[0].consumers():
            if reader.op_type == "DequantizeLinear" and (scale := _read_input(reader, 1)) is not None:
                return _apply_scale(stored, scale, _read_input(reader, 2), -1)
        return _apply_scale(stored, _find_scale_after(node), None, node.attributes.get_int("axis", 0))
    return None


def _read_input(node: ir.Node, index: int) -> np.ndarray | None:
    return _read_constant(node.inputs[index]) if index < len(node.inputs) else None


def _read_constant(value: ir.Value | None) -> np.ndarray | None:
    """Read a constant, also through the few nodes that restore compact or shared scales."""
    if value is None:
        return None
    if (tensor := find_tensor(value)) is not None:
        return tensor.numpy()
    node = value.producer()
    if node is None or node.op_type not in _RESTORING:
        return None
    arrays = list(map(_read_constant, node.inputs))
    if any(array is None for array in arrays):
        return None
    if node.op_type == "Cast":
        return np.asarray(arrays[0], ir.DataType(node.attributes["to"].as_int()).numpy())
    return np.asarray(_RESTORING[node.op_type](*arrays))


def _reshape(array: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return array.reshape([size or array.shape[axis] for axis, size in enumerate(shape.tolist())])


_RESTORING: dict[str, Callable[..., np.ndarray]] = {
    "Cast": np.asarray,
    "Identity": np.asarray,
    "Reshape": _reshape,
    "Mul": np.multiply,
    "Div": np.divide,
}


def _find_scale_after(node: ir.Node) -> np.ndarray | None:
    """Find the constant that an integer result is multiplied by: alone, looked up, or times the activations' scale."""
    for cast in (each for each in node.successors() if each.op_type == "Cast"):
        factors = [each for mul in cast.successors() if mul.op_type == "Mul" for each in mul.inputs if each]
        makers = [maker for each in factors if (maker := each.producer()) and maker.op_type in ("Mul", "Gather")]
        for factor in (*factors, *(each for maker in makers for each in maker.inputs)):
            if (scale := _read_constant(factor)) is not None and scale.dtype.kind == "f":
                return scale
    return None


def _apply_scale(
    stored: np.ndarray, scale: np.ndarray | None, zero: np.ndarray | None, axis: int, block_size: int = 0
) -> np.ndarray | None:
    """Compute `(stored - zero) * scale`, where both are per tensor, per channel of `axis`, or per block along it."""
    if scale is None:
        return None

    def spread(array: np.ndarray) -> np.ndarray:
        array = array.astype(np.float32)
        if array.size == 1:
            return array.reshape(())
        if block_size:
            return array.repeat(block_size, axis)[tuple(map(slice, stored.shape))]
        return array.reshape([-1 if each == axis % stored.ndim else 1 for each in range(stored.ndim)])

    real = stored.astype(np.float32)
    if zero is not None:
        real -= spread(zero)
    real *= spread(scale)
    return real


def _unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """Split each byte of the last axis into its numbers, the lowest bits first."""
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-1).reshape(*packed.shape[:-1], -1)


def _dequantize_matmul_blocks(node: ir.Node, stored: np.ndarray) -> np.ndarray | None:
    """Return the matrix of a `MatMulNBits` as (inputs, outputs), like that of the `MatMul` which it replaces."""
    bits, (width, depth) = node.attributes.get_int("bits", 4), (node.attributes.get_int(name, 0) for name in "NK")
    scale, zero, groups = (_read_input(node, index) for index in (2, 3, 4))
    if scale is None or groups is not None or node.attributes.get_int("weight_prepacked"):
        return None
    scale = scale.reshape(width, -1)
    if zero is None:
        zero = np.array(2 ** (bits - 1))
    else:
        zero = _unpack(zero.reshape(width, -1), bits) if zero.dtype == np.uint8 else zero.reshape(width, -1)
    levels = _unpack(stored.reshape(width, -1), bits)[:, :depth]
    real = _apply_scale(levels, scale, zero, 1, node.attributes.get_int("block_size", 0))
    return None if real is None else real.T


def _dequantize_table_blocks(node: ir.Node, stored: np.ndarray) -> np.ndarray | None:
    bits, scale, zero = node.attributes.get_int("bits", 4), _read_input(node, 2), _read_input(node, 3)
    if stored.dtype == np.uint8:
        stored, zero = _unpack(stored, bits), np.array(2 ** (bits - 1)) if zero is None else _unpack(zero, bits)
    axis = node.attributes.get_int("quantize_axis", 1)
    return _apply_scale(stored, scale, zero, axis, node.attributes.get_int("block_size", _DEFAULT_BLOCK_SIZE))
