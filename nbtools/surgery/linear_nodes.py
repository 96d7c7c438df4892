"""Write a linear layer into a draft."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.graph.analysis.linear_layers import array_of
from nbtools.graph.values import dims_of
from nbtools.surgery.draft import MICROSOFT, Draft

_FIRST_OPSET_WITH_SPLIT_INPUT = 13
_FIRST_OPSET_WITH_ALLOWZERO = 14


class LinearWriter:
    """Layers that one writer adds share their reshapes, so it has to be given them in the graph's order."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._rows: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}
        self._shapes: dict[Hashable, ir.Value] = {}
        self._lists: dict[tuple[int, ...], ir.Value] = {}

    def matmul(self, x: ir.Value, weight: ir.Value, bias: ir.Value | None, beside: ir.Node) -> ir.Value:
        dims = _with_width(x, array_of(weight).shape[1])
        y = self._add("MatMul", [x, weight], beside, dims)
        return y if bias is None else self._add("Add", [y, bias], beside, dims)

    def gemm(
        self,
        x: ir.Value,
        weight: ir.Value,
        addend: ir.Value | None,
        beside: ir.Node,
        *,
        is_transposed: bool = False,
        with_relu: bool = False,
    ) -> ir.Value:
        """`addend` is a bias, or as large as the result. The number of `x`'s axes has to be known."""
        depth, width = array_of(weight).shape[:: -1 if is_transposed else 1]
        rows = self._as_rows(x, depth, beside)
        inputs = [rows, weight, *([] if addend is None else [self._as_rows(addend, width, beside)])]
        options: dict[str, Any] = {"transB": 1} if is_transposed else {}
        if with_relu:
            options |= {"domain": MICROSOFT, "activation": "Relu"}
        result = self._add("FusedGemm" if with_relu else "Gemm", inputs, beside, _with_width(rows, width), **options)
        if rows is x:
            return result
        options = {"allowzero": 1} if self._draft.opset >= _FIRST_OPSET_WITH_ALLOWZERO else {}
        y = self._add("Reshape", [result, self.shape_like(x, width, beside)], beside, _with_width(x, width), **options)
        self._rows[beside.graph, y] = result
        return y

    def split(self, y: ir.Value, widths: Sequence[int], beside: ir.Node) -> Sequence[ir.Value]:
        if self._draft.opset >= _FIRST_OPSET_WITH_SPLIT_INPUT:
            node = self._draft.add("Split", [y, self._list(*widths)], beside=beside, outputs=len(widths), axis=-1)
        else:
            node = self._draft.add("Split", [y], beside=beside, outputs=len(widths), axis=-1, split=list(widths))
        return node.outputs

    def _as_rows(self, x: ir.Value, width: int, beside: ir.Node) -> ir.Value:
        dims = dims_of(x) or []
        if len(dims) <= 2:
            return x
        if (beside.graph, x) not in self._rows:
            rows = self._add("Reshape", [x, self._list(-1, width)], beside, [_product(dims[:-1]), width])
            self._rows[beside.graph, x] = rows
        return self._rows[beside.graph, x]

    def shape_like(self, x: ir.Value, width: int, beside: ir.Node) -> ir.Value:
        """The shape of `x`, with `width` as its last size."""
        leading = (dims_of(x) or [])[:-1]
        numbers = [size for size in leading if isinstance(size, int)]
        if len(leading) - len(numbers) <= 1 and 0 not in numbers:
            return self._list(*(size if isinstance(size, int) else -1 for size in leading), width)
        key = beside.graph, x if None in leading else tuple(leading)
        if key not in self._shapes:
            sizes = self._add("Shape", [x], beside, [len(leading) + 1], ir.DataType.INT64)
            self._shapes[key] = self._add("Gather", [sizes, self._list(*range(len(leading)))], beside, [len(leading)])
        if (key, width) not in self._shapes:
            operands = [self._shapes[key], self._list(width)]
            self._shapes[key, width] = self._add("Concat", operands, beside, [len(leading) + 1], axis=0)
        return self._shapes[key, width]

    def _list(self, *numbers: int) -> ir.Value:
        if numbers not in self._lists:
            name = f"sizes_{'_'.join(map(str, numbers))}"
            self._lists[numbers] = self._draft.constant(name, np.array(numbers, np.int64))
        return self._lists[numbers]

    def _add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        beside: ir.Node,
        dims: Sequence[int | str | None] | None,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        y = self._draft.add(op_type, inputs, beside=beside, **attributes).outputs[0]
        dtype = dtype or inputs[0].dtype
        y.type = None if dtype is None else ir.TensorType(dtype)
        y.shape = None if dims is None else ir.Shape(dims)
        return y


def _with_width(x: ir.Value, width: int) -> list[int | str | None] | None:
    dims = dims_of(x)
    return None if dims is None else [*dims[:-1], width]


def _product(sizes: Sequence[int | str | None]) -> int | str | None:
    if all(isinstance(size, int) for size in sizes):
        return int(np.prod(np.array(sizes)))
    is_plain = all(str(size).isalnum() or str(size).isidentifier() for size in sizes)
    return "*".join(map(str, sizes)) if is_plain and None not in sizes else None
