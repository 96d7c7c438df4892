"""Compute sizes from other values than the graph does, as a module must once it is cut off from the rest."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from nbtools.graph.values import constant_of
from nbtools.surgery.draft import Draft
from nbtools.surgery.shaping import infer

if TYPE_CHECKING:
    from nbtools.graph.shapes import Inference

# For a size: a value that has it, and on which axis.
Axes = dict[Any, tuple[ir.Value, int]]


def rebuild_sizes(draft: Draft, sizes: Sequence[ir.Value], sources: Sequence[ir.Value]) -> list[ir.Value]:
    """Read each of `sizes` from the shapes of `sources`. Returns those that these shapes do not tell."""
    inference = infer(draft)
    axes = {size: (each, axis) for each in sources[::-1] for axis, size in enumerate(inference.sizes(each) or [])}
    starts = {value: _starting_points(value, inference, axes) for value in sizes}
    for value in dict.fromkeys(each for points in starts.values() for each in points or []):
        extents, beside = inference.extents[value], value.consumers()[-1]
        entries = [_computed(draft, entry, axes, beside) for entry in extents.flat]
        rebuilt = draft.add("Concat", entries, beside=beside, axis=0).outputs[0]
        if extents.ndim == 0:
            rebuilt = draft.add("Squeeze", [rebuilt], beside=beside).outputs[0]
        if value.dtype not in (None, ir.DataType.INT64):
            rebuilt = draft.add("Cast", [rebuilt], beside=beside, to=value.dtype).outputs[0]
        draft.replace(value, rebuilt)
    return [value for value, points in starts.items() if points is None]


def _starting_points(value: ir.Value, inference: Inference, axes: Axes) -> list[ir.Value] | None:
    """`value` itself if `axes` tell it, or else what it is made from, as a range is from its ends."""
    extents, maker = inference.extents.get(value), value.producer()
    if extents is not None and extents.ndim < 2 and extents.size and all(_is_told(each, axes) for each in extents.flat):
        return [value]
    if maker is None or maker.op_type in ("Shape", "Size"):
        return None
    found = [_starting_points(each, inference, axes) for each in maker.inputs if each and constant_of(each) is None]
    return None if None in found else [point for points in found for point in points or []]


def _is_told(size: Any, axes: Axes) -> bool:
    is_arithmetic = size.is_Add or size.is_Mul
    return bool(size.is_Integer or size in axes or (is_arithmetic and all(_is_told(each, axes) for each in size.args)))


def _computed(draft: Draft, size: Any, axes: Axes, beside: ir.Node) -> ir.Value:
    def add(op_type: str, *inputs: ir.Value) -> ir.Value:
        return draft.add(op_type, inputs, beside=beside).outputs[0]

    if size.is_Integer:
        return draft.constant("size", np.array([int(size)], np.int64))
    if size in axes:
        source, axis = axes[size]
        return add("Gather", add("Shape", source), draft.constant("axis", np.array([axis], np.int64)))
    operands = [_computed(draft, each, axes, beside) for each in size.args]
    return reduce(lambda left, right: add("Add" if size.is_Add else "Mul", left, right), operands)
