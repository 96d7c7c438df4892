from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import Linear, linear_at, stored_matrix
from nbtools.graph.values import constant_of, dims_of, only_user
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft
from nbtools.surgery.linear_nodes import LinearWriter
from nbtools.surgery.shaping import fill_in_shapes

_QUANTIZED = ("MatMulNBits", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul")
_FIRST_OPSET_WITH_BROADCASTING = 7


@define
def fuse_linear(draft: Draft) -> None:
    """Fold a linear layer's bias, residual add or ReLU into its matrix product.

    `Gemm` starts from a given matrix and adds the product to it, so an `Add` after it comes for free. That matrix is
    the bias or, in a layer without one, the residual; ONNX Runtime has no kernel that takes both. `FusedGemm` also
    applies a ReLU, in float32 on the CPU. Both take two axes, so reshapes, which copy nothing, stand around them.

    A residual add goes to whichever of this and `fuse_norms` comes first.
    """
    fill_in_shapes(draft)
    writer = LinearWriter(draft)
    for product in _weighted_products(draft):
        linear = linear_at(product)
        if obstacle := _why_not_plain(product) if linear is None else _fuse(draft, writer, linear):
            draft.skip(product, obstacle)
        else:
            draft.done()
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no matrix product with a weight")


def _weighted_products(draft: Draft) -> Iterator[ir.Node]:
    for node in draft.nodes("MatMul", "Gemm", "FusedGemm", *_QUANTIZED):
        if node.op_type in _QUANTIZED or stored_matrix(node.inputs[1]):
            yield node


def _why_not_plain(product: ir.Node) -> str:
    if product.op_type in _QUANTIZED:
        return "it is quantized, and the kernels here take floats"
    return f"it is a {product.op_type} that does more than multiply already"


def _fuse(draft: Draft, writer: LinearWriter, linear: Linear) -> str | None:
    """Returns what stood in the way, if anything did."""
    addend, y = (linear.bias, linear.y) if linear.bias else _with_residual(linear)
    user, dtype = only_user(y), linear.weight.dtype or linear.x.dtype
    relu = user if user and user.op_type == "Relu" and dtype == ir.DataType.FLOAT else None
    if relu is None and addend is None:
        return "it has no bias, and no residual add or ReLU follows it"
    if relu is None and addend in linear.product.inputs:
        return "it is a Gemm with its bias already"
    if not dims_of(linear.x) or len(dims_of(linear.x) or []) < 2:
        return "its input is not known to have two axes or more"
    if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE):
        return "ONNX Runtime's Gemm takes only floats"
    if draft.opset < _FIRST_OPSET_WITH_BROADCASTING:
        return f"its opset of {draft.opset} is too old for a Gemm that broadcasts"
    options = {"is_transposed": linear.is_transposed, "with_relu": relu is not None}
    draft.replace(
        relu.outputs[0] if relu else y, writer.gemm(linear.x, linear.weight, addend, linear.product, **options)
    )
    return None


def _with_residual(linear: Linear) -> tuple[ir.Value | None, ir.Value]:
    """What is added to the layer's result, and the sum; or nothing, and the result."""
    add, shape = only_user(linear.y), dims_of(linear.y)
    if add is None or add.op_type != "Add" or shape is None or None in shape:
        return None, linear.y
    (other,) = (each for each in add.inputs if each and each is not linear.y)
    is_residual = dims_of(other) == shape and constant_of(other) is None
    return (other, add.outputs[0]) if is_residual else (None, linear.y)
