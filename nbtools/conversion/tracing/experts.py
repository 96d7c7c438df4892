"""Write the experts of a mixture-of-experts layer as plain matrix products, one for each expert.

Each product reads only the tokens that chose its expert. Its weight is an ordinary matrix, which ONNX Runtime prepacks
and the quantizers shrink.
"""

from __future__ import annotations

import onnx_ir as ir

from nbtools.conversion.tracing.placeholders import find_placeholders
from nbtools.graph.tidy import inherit

GROUPED_PRODUCT = "GroupedProduct"
"""The placeholder. It takes rows sorted by expert, the number of rows of each, and the stacked weights."""


def expand_grouped_products(graph: ir.Graph) -> None:
    """Replace each placeholder with a `Split`, a `Gemm` for each expert and a `Concat`. The weights must be bound."""
    matrices: dict[ir.Value, list[ir.Value]] = {}
    for node in find_placeholders(graph, [GROUPED_PRODUCT]):
        rows, counts, stacked = node.inputs
        assert rows is not None and stacked is not None
        if stacked not in matrices:
            matrices[stacked] = _unstack(graph, stacked, node.attributes.get_int("experts", 0))
        split = ir.node("Split", [rows, counts], {"axis": 0}, num_outputs=len(matrices[stacked]))
        products = [
            ir.node("Gemm", [piece, matrix], {"transB": node.attributes.get_int("transB", 0)})
            for piece, matrix in zip(split.outputs, matrices[stacked], strict=True)
        ]
        concat = ir.node("Concat", [product.outputs[0] for product in products], {"axis": 0})
        for piece, product in zip(split.outputs, products, strict=True):
            for value, like in ((piece, rows), (product.outputs[0], node.outputs[0])):
                value.type, value.shape = like.type, like.shape and ir.Shape([None, like.shape[1]])
        added = [split, *products, concat]
        for each in added:
            inherit(each, node)
        ir.convenience.replace_nodes_and_values(graph, node, [node], added, node.outputs, concat.outputs)


def _unstack(graph: ir.Graph, stacked: ir.Value, count: int) -> list[ir.Value]:
    """Register each expert's matrix under its number. All are views of the one array, which may be flat."""
    assert stacked.const_value is not None
    weights, matrices = stacked.const_value.numpy(), []
    for number, array in enumerate(weights.reshape(count, -1, weights.shape[-1])):
        name = f"{stacked.name}.{number}"
        matrices.append(ir.val(name, stacked.dtype, array.shape, const_value=ir.Tensor(array, name=name)))
        graph.register_initializer(matrices[-1])
    return matrices
