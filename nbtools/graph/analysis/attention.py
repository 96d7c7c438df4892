"""Where a graph attends, and which linear layers feed it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

Operands = tuple[ir.Value | None, ir.Value | None, ir.Value | None]

# Their first three inputs are the queries, keys and values. Where the keys are left out, the first holds all three.
_KERNELS = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "DecoderMaskedMultiHeadAttention")
# These do the projection themselves, from one packed weight.
_PROJECTING = ("Attention", "DecoderMaskedSelfAttention", "PackedAttention", "QAttention")
PRODUCTS = (
    *("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "Einsum", "Conv"),
    *("MatMulNBits", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul"),
)
_FURTHEST = 200


def operands_of(node: ir.Node) -> Operands | None:
    """The queries, keys and values, if `node` is an attention kernel or the softmax of a spelled-out attention."""
    if node.domain and node.op_type in _PROJECTING:
        return node.inputs[0], None, None
    if node.op_type in _KERNELS:
        query, key, value, *_ = (*node.inputs, None, None)
        return query, key, value
    if node.op_type != "Softmax":
        return None
    scores = [each for each in products_before(node.inputs[0]) if _joins_activations(each)]
    mixes = [each for each in _nearest_products(node.successors(), ir.Node.successors) if _joins_activations(each)]
    return (scores[0].inputs[0], scores[0].inputs[1], mixes[0].inputs[1]) if scores and mixes else None


def products_before(value: ir.Value | None) -> list[ir.Node]:
    """The matrix products whose numbers reach `value` without passing through another, nearest first."""
    maker = value.producer() if value else None
    return _nearest_products([maker] if maker else [], ir.Node.predecessors)


def _nearest_products(start: Iterable[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> list[ir.Node]:
    reached = list(start)
    for node in reached:
        if node.op_type not in (*PRODUCTS, *_KERNELS, "Shape", "Size") and len(reached) < _FURTHEST:
            reached += [each for each in neighbours(node) if each not in reached]
    return [node for node in reached if node.op_type in PRODUCTS]


def _joins_activations(product: ir.Node) -> bool:
    operands = product.inputs[:2]
    return product.op_type in ("MatMul", "FusedMatMul") and all(each and not each.is_initializer() for each in operands)
