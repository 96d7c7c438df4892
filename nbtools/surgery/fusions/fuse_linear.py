"""The `fuse_linear` surgery."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import Linear, get_stored_matrix, match_linear
from nbtools.graph.values import constant_of, dims_of, get_only_consumer
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft
from nbtools.surgery.linear_nodes import LinearWriter
from nbtools.surgery.shaping import fill_in_shapes

_QUANTIZED = ("MatMulNBits", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul")
_FIRST_OPSET_WITH_BROADCASTING = 7


@define
def fuse_linear(draft: Draft) -> None:
    """Fold a linear layer's bias, residual add or ReLU into its matrix product.

    `Gemm` accumulates the product onto a given matrix, so an `Add` after it comes for free. That matrix is the bias
    or, in a layer without one, the residual; ONNX Runtime has no kernel that takes both. `FusedGemm` also applies a
    ReLU, in float32 on the CPU. Both take 2-D inputs, so they are wrapped in reshapes, which copy nothing.

    A residual add goes to whichever of this and `fuse_norms` comes first.
    """
    fill_in_shapes(draft)
    writer = LinearWriter(draft)
    for product in _find_weight_products(draft):
        linear = match_linear(product)
        if reason := _explain_unsupported(product) if linear is None else _try_fuse(draft, writer, linear):
            draft.skip(product, reason)
        else:
            draft.done()
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no matrix product with a weight")


def _find_weight_products(draft: Draft) -> Iterator[ir.Node]:
    for node in draft.nodes("MatMul", "Gemm", "FusedGemm", *_QUANTIZED):
        if node.op_type in _QUANTIZED or get_stored_matrix(node.inputs[1]):
            yield node


def _explain_unsupported(product: ir.Node) -> str:
    if product.op_type in _QUANTIZED:
        return "it is quantized, and the kernels here take floats"
    return f"it is a {product.op_type} that does more than multiply already"


def _try_fuse(draft: Draft, writer: LinearWriter, linear: Linear) -> str | None:
    """Rewrite one linear layer as a `Gemm`, or return the reason why it cannot be."""
    addend, y = (linear.bias, linear.y) if linear.bias else _match_residual_add(linear)
    user = get_only_consumer(y)
    dtype = linear.weight.dtype or linear.x.dtype
    relu = user if user and user.op_type == "Relu" and dtype == ir.DataType.FLOAT else None
    if relu is None and addend is None:
        return "it has no bias, and no residual add or ReLU follows it"
    if relu is None and addend in linear.product.inputs:
        return "it is a Gemm with its bias already"
    if len(dims_of(linear.x) or []) < 2:
        return "its input is not known to have two axes or more"
    if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE):
        return "ONNX Runtime's Gemm takes only floats"
    if draft.opset < _FIRST_OPSET_WITH_BROADCASTING:
        return f"its opset of {draft.opset} is too old for a Gemm that broadcasts"
    options = {"is_transposed": linear.is_transposed, "with_relu": relu is not None}
    fused = writer.gemm(linear.x, linear.weight, addend, linear.product, **options)
    draft.replace(relu.outputs[0] if relu else y, fused)
    return None


def _match_residual_add(linear: Linear) -> tuple[ir.Value | None, ir.Value]:
    """Return the residual that is added to the layer's output and their sum, or else `None` and the output."""
    add, shape = get_only_consumer(linear.y), dims_of(linear.y)
    if add is None or add.op_type != "Add" or shape is None or None in shape:
        return None, linear.y
    (other,) = (each for each in add.inputs if each and each is not linear.y)
    is_residual = dims_of(other) == shape and constant_of(other) is None
    return (other, add.outputs[0]) if is_residual else (None, linear.y)
