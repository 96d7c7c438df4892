"""Find the attention computations in a graph, and the matrix products that feed them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

Operands = tuple[ir.Value | None, ir.Value | None, ir.Value | None]

# Their first three inputs are the queries, keys and values. Where the keys are left out, the first holds all three.
_KERNELS = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "DecoderMaskedMultiHeadAttention")
# These do the projection themselves, from one packed weight.
_KERNELS_WITH_PROJECTION = ("Attention", "DecoderMaskedSelfAttention", "PackedAttention", "QAttention")
PRODUCTS = (
    *("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "Einsum", "Conv"),
    *("MatMulNBits", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul"),
)
_MAX_VISITED_NODES = 200


def find_attention_operands(node: ir.Node) -> Operands | None:
    """Find the queries, keys and values, if `node` is an attention kernel or the softmax of an unfused attention."""
    if node.domain and node.op_type in _KERNELS_WITH_PROJECTION:
        return node.inputs[0], None, None
    if node.op_type in _KERNELS:
        query, key, value, *_ = (*node.inputs, None, None)
        return query, key, value
    if node.op_type != "Softmax":
        return None
    scores = [each for each in find_products_before(node.inputs[0]) if _multiplies_activations(each)]
    weighted_sums = [
        each for each in _find_nearest_matmuls(node.successors(), ir.Node.successors) if _multiplies_activations(each)
    ]
    return (scores[0].inputs[0], scores[0].inputs[1], weighted_sums[0].inputs[1]) if scores and weighted_sums else None


def find_products_before(value: ir.Value | None) -> list[ir.Node]:
    """Find the matrix products whose outputs reach `value` without passing through another, nearest first."""
    producer = value.producer() if value else None
    return _find_nearest_matmuls([producer] if producer else [], ir.Node.predecessors)


def _find_nearest_matmuls(
    start: Iterable[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> list[ir.Node]:
    reached = list(start)
    for node in reached:
        if node.op_type not in (*PRODUCTS, *_KERNELS, "Shape", "Size") and len(reached) < _MAX_VISITED_NODES:
            reached += [each for each in neighbours(node) if each not in reached]
    return [node for node in reached if node.op_type in PRODUCTS]


def _multiplies_activations(product: ir.Node) -> bool:
    operands = product.inputs[:2]
    return product.op_type in ("MatMul", "FusedMatMul") and all(each and not each.is_initializer() for each in operands)
