"""Tell whether one graph is a quantized or half-precision form of another, when nothing records that it is."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from nbtools.graph.weights import graphs_of, stored_tensors

_QUANTIZED_MARKS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "Bnb4", "QGemm", "QAttention", "QEmbed")
_WIDE_BITS = 32
# Scales, zero points and other small constants come and go in exact rewrites.
_MIN_WEIGHT_ELEMENTS = 16


def differs_in_precision(model: ir.Model, other: ir.Model) -> bool:
    """Tell whether the two store different amounts of their weights in narrow types, or only one is quantized."""
    return _describe_precision(model) != _describe_precision(other)


def has_reduced_precision(model: ir.Model) -> bool:
    """Tell whether the model is quantized, or stores weights in fewer than 32 bits."""
    return any(_describe_precision(model))


def _describe_precision(model: ir.Model) -> tuple[bool, Counter[ir.DataType]]:
    nodes = [node for graph in graphs_of(model) for node in graph]
    # Without such nodes, a table of bytes is a mask or the like.
    is_quantized = any(mark in node.op_type for node in nodes for mark in _QUANTIZED_MARKS)
    elements = Counter[ir.DataType]()
    for _, tensor in stored_tensors(model):
        dtype = tensor.dtype
        is_number = dtype.is_floating_point() or (is_quantized and dtype.is_integer())
        if is_number and dtype.bitwidth < _WIDE_BITS and tensor.size >= _MIN_WEIGHT_ELEMENTS:
            elements[dtype] += tensor.size
    return is_quantized, elements
