"""NumPy-like helpers on top of the node builder. Each one adds nodes to the graph that is being built."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from nbtools.surgery.builder import BOOL, FLOAT, INT64, Symbol, constant, node, op

SLICE_END = 2**63 - 1
"""The `end` of a `Slice` that runs to the end of its axis."""

Size = Symbol | int


def size(tensor: Symbol, axis: int | list[int]) -> Symbol:
    """Get the size of an axis as a scalar, or the sizes of a list of axes as a vector."""
    return op.Gather(op.Shape(tensor), axis)


def vector(*sizes: Size) -> Symbol:
    """Join scalars and Python integers into an int64 vector, such as a shape."""
    if all(isinstance(each, int) for each in sizes):
        return constant(sizes)
    pieces = [constant([each]) if isinstance(each, int) else op.Unsqueeze(each, [0]) for each in sizes]
    return op.Concat(*pieces, axis=0) if pieces[1:] else pieces[0]


def reshape(tensor: Symbol, *sizes: Size) -> Symbol:
    return op.Reshape(tensor, vector(*sizes))


def full(value: Any, *sizes: Size) -> Symbol:
    return op.Expand(value, vector(*sizes))


def add_last_axis(tensor: Symbol) -> Symbol:
    return op.Unsqueeze(tensor, [-1])


def arange(end: Symbol) -> Symbol:
    return op.Range(0, end, 1)


def slice_axis(tensor: Symbol, start: Size = 0, end: Size = SLICE_END, axis: int = -1) -> Symbol:
    return op.Slice(tensor, vector(start), vector(end), [axis])


def append(tensor: Symbol, last: Any) -> Symbol:
    """Add one entry along the last axis. `last` has an entry for each row, or one for all."""
    entries = op.Expand(last, op.Shape(tensor, end=-1))
    return op.Concat(tensor, add_last_axis(entries), axis=-1)


def topk(scores: Symbol, count: Size) -> list[Symbol]:
    """Find the `count` largest values along the last axis, in descending order, and their indices."""
    return node("TopK", [scores, vector(count)], [scores.dtype, INT64])


def reduce_any(flags: Symbol, axis: int | None = None) -> Symbol:
    """Test whether any flag is set along `axis`, or in the whole tensor."""
    return op.ReduceMax(flags.to(INT64), None if axis is None else [axis], keepdims=0).to(BOOL)


def reduce_all(flags: Symbol, axis: int | None = None) -> Symbol:
    return ~reduce_any(~flags, axis)


def isin(token_ids: Symbol, candidates: Symbol) -> Symbol:
    # `candidates` may be empty, so it gets an entry that no token equals.
    return reduce_any(op.Equal(add_last_axis(token_ids), op.Concat(candidates, [-2], axis=0)), -1)


def first_or(values: Symbol, default: int) -> Symbol:
    """Get the first entry of a vector, or `default` if it is empty."""
    return op.Gather(op.Concat(values, [default], axis=0), 0)


def draw_seed(bits: int, dtype: ir.DataType) -> Symbol:
    """Draw a random integer of `bits` bits, which differs from run to run."""
    # From opset 22 on, Dropout is the only random operator that ONNX Runtime implements.
    _, coin_flips = node("Dropout", [[1.0] * bits, 0.5, True], [FLOAT, BOOL])
    return op.ReduceSum(coin_flips.to(dtype) * [2**bit for bit in range(bits)], keepdims=0)


def repeat_row_indices(rows: Symbol, times: Symbol) -> Symbol:
    """Build the `Gather` indices that repeat each of `rows` rows. For `times` of 2 they are 0, 0, 1, 1 and so on."""
    return arange(rows * times) / times
