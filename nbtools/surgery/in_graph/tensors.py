"""Short forms of what ONNX spells out."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from nbtools.surgery.builder import BOOL, FLOAT, INT64, Symbol, constant, node, op

_TO_THE_END = 2**63 - 1

Size = Symbol | int


def size(tensor: Symbol, axis: int | list[int]) -> Symbol:
    """A scalar or, for a list of axes, a vector."""
    return op.Gather(op.Shape(tensor), axis)


def vector(*sizes: Size) -> Symbol:
    if all(isinstance(each, int) for each in sizes):
        return constant(sizes)
    pieces = [constant([each]) if isinstance(each, int) else op.Unsqueeze(each, [0]) for each in sizes]
    return op.Concat(*pieces, axis=0) if pieces[1:] else pieces[0]


def shaped(tensor: Symbol, *sizes: Size) -> Symbol:
    return op.Reshape(tensor, vector(*sizes))


def filled(value: Any, *sizes: Size) -> Symbol:
    return op.Expand(value, vector(*sizes))


def column(tensor: Symbol) -> Symbol:
    """With a new last axis."""
    return op.Unsqueeze(tensor, [-1])


def counting(end: Symbol) -> Symbol:
    return op.Range(0, end, 1)


def cut(tensor: Symbol, start: Size = 0, end: Size = _TO_THE_END, axis: int = -1) -> Symbol:
    return op.Slice(tensor, vector(start), vector(end), [axis])


def appended(tensor: Symbol, last: Any) -> Symbol:
    """With one more entry along the last axis. `last` has an entry for each row, or one for all."""
    entries = op.Expand(last, op.Shape(tensor, end=-1))
    return op.Concat(tensor, column(entries), axis=-1)


def largest(scores: Symbol, count: Size) -> list[Symbol]:
    """Along the last axis, the values in falling order and their indices."""
    return node("TopK", [scores, vector(count)], [scores.dtype, INT64])


def some(flags: Symbol, axis: int | None = None) -> Symbol:
    """Whether any is set along `axis`, which goes, or anywhere at all."""
    return op.ReduceMax(flags.to(INT64), None if axis is None else [axis], keepdims=0).to(BOOL)


def every(flags: Symbol, axis: int | None = None) -> Symbol:
    return ~some(~flags, axis)


def is_among(tokens: Symbol, listed: Symbol) -> Symbol:
    """`listed` may be empty, so it gets an entry that no token equals."""
    return some(op.Equal(column(tokens), op.Concat(listed, [-2], axis=0)), -1)


def first_or(listed: Symbol, otherwise: int) -> Symbol:
    return op.Gather(op.Concat(listed, [otherwise], axis=0), 0)


def fresh_seed(bits: int, dtype: ir.DataType) -> Symbol:
    """Another on each run. From opset 22 on, `Dropout` is the only random operator that ONNX Runtime has."""
    _, coins = node("Dropout", [[1.0] * bits, 0.5, True], [FLOAT, BOOL])
    return op.ReduceSum(coins.to(dtype) * [2**bit for bit in range(bits)], keepdims=0)


def repeated_rows(rows: Symbol, times: Symbol) -> Symbol:
    """The indices that repeat each of `rows` rows: 0, 0, 1, 1, and so on."""
    return counting(rows * times) / times
