"""ONNX translations of the PyTorch operators that torch's exporter has none for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from torch.export import ExportedProgram

aten = torch.ops.aten


def _cummax(self: Any, dim: int) -> Any:
    """Give each position a row of all values, with its own in place of the later ones, and take the row's maximum."""
    rank = len(self.shape)
    axis = dim % rank
    positions = op.Range(0, op.Squeeze(op.Shape(self, start=axis, end=axis + 1)), 1)
    own = op.Reshape(positions, [-1] + [1] * (rank - axis - 1))
    is_earlier = op.LessOrEqual(own, op.Unsqueeze(own, [1]))
    rows = op.Where(is_earlier, op.Unsqueeze(self, [axis]), op.Unsqueeze(self, [axis + 1]))
    indices = op.Min(op.ArgMax(rows, axis=axis + 1, keepdims=0, select_last_index=1), own)
    return op.ReduceMax(rows, [axis + 1], keepdims=0), indices


def _searchsorted(
    sorted_sequence: Any,
    self: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Any:
    """Sort the values in among the boundaries, and count the boundaries before each.

    `TopK` keeps the order of equal elements, so whichever of the two is put first wins a tie.
    """
    boundaries = sorted_sequence if sorter is None else op.GatherElements(sorted_sequence, sorter, axis=-1)
    values = op.Reshape(self, [-1]) if len(sorted_sequence.shape) == 1 else self
    if self.dtype != sorted_sequence.dtype:
        boundaries, values = (op.Cast(each, to=ir.DataType.DOUBLE) for each in (boundaries, values))
    is_right = right or side == "right"
    first, second = (boundaries, values) if is_right else (values, boundaries)
    merged, split = op.Concat(first, second, axis=-1), op.Shape(first, start=-1)
    total = op.Shape(merged, start=-1)
    _, order = op.TopK(merged, total, axis=-1, largest=0)
    is_boundary = op.Less(order, split) if is_right else op.GreaterOrEqual(order, split)
    counts = op.CumSum(op.Cast(is_boundary, to=ir.DataType.INT64), -1)
    unsorted = op.ScatterElements(counts, order, counts, axis=-1)
    found = op.Slice(unsorted, split, total, [-1]) if is_right else op.Slice(unsorted, [0], split, [-1])
    return op.Cast(op.Reshape(found, op.Shape(self)), to=ir.DataType.INT32 if out_int32 else ir.DataType.INT64)


def _bucketize(self: Any, boundaries: Any, out_int32: bool = False, right: bool = False) -> Any:
    return _searchsorted(boundaries, self, out_int32, right)


_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.bucketize.Tensor: _bucketize,
    aten.cummax.default: _cummax,
    aten.searchsorted.Tensor: _searchsorted,
}


def find_translations(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """Return the translations that `program` needs, as the exporter's `custom_translation_table`."""
    graphs = (module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    used = {node.target for graph in graphs for node in graph.nodes}
    return {target: translation for target, translation in _TRANSLATIONS.items() if target in used}
