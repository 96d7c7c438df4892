"""Write a linear layer into a draft, as a `MatMul` or as a `Gemm` between reshapes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import get_array
from nbtools.graph.values import dims_of
from nbtools.surgery.builder import INT64, Dims, NodeBuilder, annotate_value
from nbtools.surgery.draft import MICROSOFT, Draft

_FIRST_OPSET_WITH_SPLIT_INPUT = 13
_FIRST_OPSET_WITH_ALLOWZERO = 14


class LinearWriter:
    """Adds linear layers to a draft. They share their reshapes, so add them in the graph's order."""

    def __init__(self, draft: Draft) -> None:
        self._opset = draft.opset
        self._builder = NodeBuilder(draft.graph, parent=draft.builder)
        self._flattened: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}
        self._shapes: dict[Hashable, ir.Value] = {}

    def matmul(self, x: ir.Value, weight: ir.Value, bias: ir.Value | None, at: ir.Node) -> ir.Value:
        """Compute `x @ weight + bias` with a `MatMul` and an `Add`."""
        dims = _replace_last_dim(x, get_array(weight).shape[1])
        y = annotate_value(self._builder.op("MatMul", x, weight, at=at), x.dtype, dims)
        return y if bias is None else annotate_value(self._builder.op("Add", y, bias, at=at), x.dtype, dims)

    def gemm(
        self,
        x: ir.Value,
        weight: ir.Value,
        addend: ir.Value | None,
        at: ir.Node,
        *,
        is_transposed: bool = False,
        with_relu: bool = False,
    ) -> ir.Value:
        """Compute `x @ weight + addend` with one `Gemm`. `addend` is a bias or a residual. `x` needs a known rank."""
        depth, width = get_array(weight).shape[:: -1 if is_transposed else 1]
        rows = self._flatten_to_2d(x, depth, at)
        inputs = [rows, weight, *([] if addend is None else [self._flatten_to_2d(addend, width, at)])]
        attributes: dict[str, Any] = {"transB": 1} if is_transposed else {}
        if with_relu:
            attributes |= {"domain": MICROSOFT, "activation": "Relu"}
        product = self._builder.op("FusedGemm" if with_relu else "Gemm", *inputs, at=at, **attributes)
        annotate_value(product, x.dtype, _replace_last_dim(rows, width))
        if rows is x:
            return product
        attributes = {"allowzero": 1} if self._opset >= _FIRST_OPSET_WITH_ALLOWZERO else {}
        y = self._builder.op("Reshape", product, self.shape_like(x, width, at), at=at, **attributes)
        self._flattened[at.graph, y] = product
        return annotate_value(y, x.dtype, _replace_last_dim(x, width))

    def split(self, y: ir.Value, widths: Sequence[int], at: ir.Node) -> Sequence[ir.Value]:
        """Split `y` along its last axis."""
        attributes: dict[str, Any] = {"axis": -1}
        inputs = [y]
        if self._opset >= _FIRST_OPSET_WITH_SPLIT_INPUT:
            inputs.append(self._add_sizes(*widths))
        else:
            attributes["split"] = list(widths)
        return self._builder.add_node("Split", inputs, attributes, outputs=len(widths), beside=at).outputs

    def shape_like(self, x: ir.Value, width: int, at: ir.Node) -> ir.Value:
        """Compute the shape of `x` with `width` as its last size. It is a constant if at most one size is dynamic."""
        leading = (dims_of(x) or [])[:-1]
        static = [size for size in leading if isinstance(size, int)]
        if len(leading) - len(static) <= 1 and 0 not in static:
            return self._add_sizes(*(size if isinstance(size, int) else -1 for size in leading), width)
        op, rank = self._builder.op, len(leading) + 1
        key = at.graph, x if None in leading else tuple(leading)
        if key not in self._shapes:
            shape = annotate_value(op("Shape", x, at=at), INT64, [rank])
            leading_sizes = op("Gather", shape, self._add_sizes(*range(rank - 1)), at=at)
            self._shapes[key] = annotate_value(leading_sizes, INT64, [rank - 1])
        if (key, width) not in self._shapes:
            shape = op("Concat", self._shapes[key], self._add_sizes(width), at=at, axis=0)
            self._shapes[key, width] = annotate_value(shape, INT64, [rank])
        return self._shapes[key, width]

    def _flatten_to_2d(self, x: ir.Value, width: int, at: ir.Node) -> ir.Value:
        dims = dims_of(x) or []
        if len(dims) <= 2:
            return x
        if (at.graph, x) not in self._flattened:
            rows = self._builder.op("Reshape", x, self._add_sizes(-1, width), at=at)
            self._flattened[at.graph, x] = annotate_value(rows, x.dtype, [_multiply_dims(dims[:-1]), width])
        return self._flattened[at.graph, x]

    def _add_sizes(self, *sizes: int) -> ir.Value:
        return self._builder.constant(np.array(sizes, np.int64), f"sizes_{'_'.join(map(str, sizes))}")


def _replace_last_dim(x: ir.Value, width: int) -> Dims | None:
    dims = dims_of(x)
    return None if dims is None else [*dims[:-1], width]


def _multiply_dims(sizes: Dims) -> int | str | None:
    """Return the product of `sizes` as a number or a formula such as `batch*length`, or `None` if it has no name."""
    if all(isinstance(size, int) for size in sizes):
        return int(np.prod(np.array(sizes)))
    are_names = all(str(size).isalnum() or str(size).isidentifier() for size in sizes)
    return "*".join(map(str, sizes)) if are_names and None not in sizes else None
