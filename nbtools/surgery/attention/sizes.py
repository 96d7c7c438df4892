"""Replace named axes with fixed sizes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache

import onnx_ir as ir

from nbtools.graph.snapshot import values_of
from nbtools.graph.tidy import tidy
from nbtools.graph.values import dims_of
from nbtools.surgery.draft import Draft
from nbtools.surgery.shaping import fold_graph


def fix_sizes(draft: Draft, sizes: Mapping[str, int], *, all_of_them: bool = False) -> None:
    """Substitute `sizes` for the named axes, and fold the shape arithmetic.

    With `all_of_them`, every other axis name is dropped too, and its size is inferred from the fixed ones.
    """

    @cache
    def resolve(name: str) -> int | str | None:
        if name in sizes:
            return sizes[name]
        if parse_symbols(name).isdisjoint(sizes):
            return None if all_of_them else name
        try:
            size = ir.SymbolicDim(name).evaluate(sizes)
        except (ValueError, TypeError):
            # Another tool's name for an axis may be prose, such as "batch (at most 8)".
            return None if all_of_them else name
        return size if isinstance(size, int) else None if all_of_them else size.value

    tidy(draft.model)
    for value in values_of(draft.model):
        if dims := dims_of(value):
            dims = [resolve(size) if isinstance(size, str) else size for size in dims]
            value.shape = None if all_of_them and None in dims and value.is_graph_output() else ir.Shape(dims)
    fold_graph(draft)


def axis_name(value: ir.Value | None, axis: int) -> str:
    """Return the name or size of an axis as a string, or an empty one if there is no value."""
    return str((dims_of(value) or [])[axis]) if value else ""


def parse_symbols(name: str) -> set[str]:
    """List the names in an axis, which may be a formula such as `batch_size*sequence_length`."""
    return set(re.findall(r"\w+", name))
