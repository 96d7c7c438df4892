"""Count a node's floating-point operations, at the real shapes of a run.

A product counts two for each multiply-add, whatever its dtype, and without its bias. Attention counts its two products
in full, also under a causal mask. Moving data counts nothing, and any other operator one for each element.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from nbtools.graph.numbers.attention import (
    RunValues,
    Shape,
    get_input,
    has_projection,
    is_fused_attention,
    measure_attention,
)

_MATMULS = {
    *("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "GemmFastGelu", "MatMulNBits", "MatMulBnb4", "MatMulFpQ4"),
    *("MatMulInteger", "MatMulInteger16", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul", "QGemm"),
}
_CONVOLUTION_WEIGHTS = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "DeformConv": 1, "QLinearConv": 3}
_RECURRENT = {"RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"}
_MOVING = {
    *("Constant", "ConstantOfShape", "Shape", "Size", "Identity", "Cast", "CastLike", "Dropout", "Range", "If"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Pad", "Concat", "Split", "Slice"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "TensorScatter", "Trilu", "Compress"),
    *("DepthToSpace", "SpaceToDepth", "SequenceAt", "SequenceConstruct", "SplitToSequence", "ConcatFromSequence"),
}
_REDUCING = ("Reduce", "Global", "ArgM", "TopK")


def count_flops(node: ir.Node, values: RunValues) -> int:
    """Count the operations of one node that has no loop or function inside."""

    def shape(index: int) -> Shape:
        return values.get_shape(get_input(node, index)) or ()

    op_type, output = node.op_type, values.get_shape(node.outputs[0])
    elements = 0 if output is None else math.prod(output)
    if op_type in _MOVING:
        return 0
    if op_type in _MATMULS:
        return 2 * elements * _find_inner_size(node, shape(0))
    if op_type in _CONVOLUTION_WEIGHTS:
        return 2 * elements * math.prod(shape(_CONVOLUTION_WEIGHTS[op_type])[1:])
    if op_type == "ConvTranspose":
        return 2 * math.prod(shape(0)) * math.prod(shape(1)[1:])
    if op_type == "Einsum":
        return _count_einsum(node.attributes.get_string("equation", ""), list(map(shape, range(len(node.inputs)))))
    if op_type in _RECURRENT:
        return 2 * math.prod(shape(0)[:2]) * (math.prod(shape(1)) + math.prod(shape(2)))
    if is_fused_attention(node):
        sizes = measure_attention(node, values)
        projection = 2 * math.prod(shape(0)) * shape(1)[-1] if has_projection(node) else 0
        return projection + 2 * sizes.rows * sizes.heads * sizes.queries * sizes.keys * (
            sizes.key_size + sizes.value_size
        )
    if op_type.startswith(_REDUCING):
        return math.prod(shape(0))
    return elements * math.prod(node.attributes.get_ints("kernel_shape", ()))


def _find_inner_size(node: ir.Node, left: Shape) -> int:
    """Find the length of the axis that a matrix product sums over."""
    if len(left) > 2 and node.attributes.get_int("transBatchA"):
        left = (*left[1:-1], left[0], left[-1])
    return left[-2 if len(left) > 1 and node.attributes.get_int("transA") else -1]


def _count_einsum(equation: str, shapes: list[Shape]) -> int:
    """Count an `Einsum` as it is run: two operands at a time, from the left."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    sizes: dict[str | int, int] = {}
    operands = []
    for term, shape in zip(terms.split(","), shapes, strict=True):
        before, _, after = term.partition("...")
        # The axes of an ellipsis broadcast from the right, so they are numbered from there.
        axes: list[str | int] = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        sizes |= {axis: max(size, sizes.get(axis, 0)) for axis, size in zip(axes, shape, strict=True)}
        operands.append(set(axes))
    kept = {axis for axis in sizes if isinstance(axis, int) or (axis in result if arrow else terms.count(axis) == 1)}
    held, total = operands[0], 0
    for number, operand in enumerate(operands[1:], 2):
        involved = held | operand
        held = involved & kept.union(*operands[number:])
        total += math.prod(sizes[axis] for axis in involved) * (1 if held == involved else 2)
    return total if operands[1:] else math.prod(shapes[0])
