"""Turn named axes into numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache

import onnx_ir as ir

from nbtools.graph.snapshot import values_of
from nbtools.graph.tidy import tidy
from nbtools.graph.values import dims_of
from nbtools.surgery.draft import Draft
from nbtools.surgery.shaping import fold


def fix_sizes(draft: Draft, sizes: Mapping[str, int], *, all_of_them: bool = False) -> None:
    """Put in `sizes` and fold the shape arithmetic. With `all_of_them`, other axes are worked out from those."""

    @cache
    def fixed(name: str) -> int | str | None:
        if _symbols_in(name).isdisjoint(sizes):
            return None if all_of_them else name
        size = ir.SymbolicDim(name).evaluate(sizes)
        return size if isinstance(size, int) else None if all_of_them else size.value

    tidy(draft.model)
    for value in values_of(draft.model):
        if dims := dims_of(value):
            dims = [fixed(size) if isinstance(size, str) else size for size in dims]
            value.shape = None if all_of_them and None in dims and value.is_graph_output() else ir.Shape(dims)
    fold(draft)


def axis_name(value: ir.Value | None, axis: int) -> str:
    return str((dims_of(value) or [])[axis]) if value else ""


def _symbols_in(name: str) -> set[str]:
    """An axis may be named by a formula, such as `batch_size*sequence_length`."""
    return set(re.findall(r"\w+", name))
