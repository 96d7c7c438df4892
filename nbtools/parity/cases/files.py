"""Test cases for a plain ONNX file, of whose inputs only the names, types and shapes are known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.data.cases import LONG_TEXT, CaseShape, build_mask
from nbtools.data.dummy_inputs import make_dummy_feeds
from nbtools.graph.analysis.embedding_tables import find_table_sizes
from nbtools.graph.analysis.generation_nodes import SEARCH_OPERATORS
from nbtools.graph.values import dims_of, is_unnamed_dim, name_of, required_inputs
from nbtools.parity.cases.choosing import NUMBERS_PER_POSITION, choose_cases, describe_case
from nbtools.parity.cases.targets import Targets
from nbtools.parity.files import FileCase

_MAX_IMAGE_SIDE = 66
_MAX_INPUT_SIZE = 2**24
_WIDE_RANGE = 64


def build_file_cases(bundle: Bundle, samples: FileCase, targets: Targets) -> Iterator[FileCase]:
    """Yield test cases with the inputs of `samples`, in the shapes that the graph's dynamic axes allow."""
    graph = samples.interface.graph
    # A search's inputs are settings as much as data, and odd ones can crash ONNX Runtime or keep it busy for hours.
    if any(node.op_type in SEARCH_OPERATORS for node in graph.all_nodes()):
        return
    # Sequences and maps keep the shapes of their dummy values.
    inputs = [value for value in required_inputs(graph) if isinstance(value.type, ir.TensorType)]
    tables = find_table_sizes(graph)
    seen: set[str] = set()
    has_cache = any(name_of(value).startswith("past") for value in inputs)
    longest = _find_longest_text(graph, tables)

    def choose_shapes(case: CaseShape) -> dict[str, list[int]]:
        past = case.past if has_cache else 0
        case = replace(case, past=past, length=max(1, min(case.past + case.length, longest) - past))
        return _choose_shapes(inputs, case)

    def count_positions(case: CaseShape) -> float:
        counts = (
            np.prod(shape[1:]) / (1 if name in tables else NUMBERS_PER_POSITION)
            for name, shape in choose_shapes(case).items()
            if not name.startswith("past")
        )
        return float(max([1, *counts]))

    for seed, (case, token) in enumerate(choose_cases(bundle, targets, count_positions, reads_text=bool(tables))):
        shapes = choose_shapes(case)
        is_too_large = any(np.prod(shape, dtype=float) > _MAX_INPUT_SIZE for shape in shapes.values())
        if is_too_large or (token is not None and token >= max(tables.values(), default=0)):
            continue
        feeds = _draw_feeds(graph, shapes, tables, case, token, seed)
        is_padded = any("mask" in name and not feeds[name].all() for name in shapes)
        name, first = next(((name, feeds[name]) for name in shapes), ("inputs", np.zeros(1)))
        sizes = [f"{name} of shape {list(first.shape)}"]
        if has_cache and case.past:
            sizes.append(f"a KV cache of {case.past}")
        description = describe_case(len(np.atleast_1d(first)), sizes, case.padding if is_padded else "none", token)
        # With fixed shapes, more draws are the only way to take each branch on the data.
        draws = sum(each.startswith(description) for each in seen)
        if draws:
            description += f", draw {draws + 1}"
        seen.add(description)
        yield FileCase(samples.interface, feeds, description)


def widen_range(case: FileCase) -> FileCase:
    """Return `case` with far larger floating-point inputs, which reach a bound that ordinary ones stay below."""
    feeds = {
        name: np.asarray(each * each.dtype.type(_WIDE_RANGE)) if _is_float_data(name, each) else each
        for name, each in case.feeds.items()
    }
    return replace(case, feeds=feeds, description=f"{case.description}, with values {_WIDE_RANGE} times as large")


def _is_float_data(name: str, array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.ndim > 0 and "mask" not in name


def _find_longest_text(graph: ir.Graph, tables: Mapping[str, int]) -> int:
    """Estimate the longest text from the position table, which is known by its name."""
    if "position_ids" in tables:
        return tables["position_ids"]
    weights = [value for name, value in graph.initializers.items() if "position" in name or "wpe" in name]
    rows = [dims[0] for value in weights if len(dims := dims_of(value) or []) == 2 and dims[0] != 1]
    # Rounded down, since positions may begin at row 2, as RoBERTa's do.
    return min((size - size % 8 or size for size in rows if isinstance(size, int)), default=2**31)


def _choose_shapes(inputs: list[ir.Value], case: CaseShape) -> dict[str, list[int]]:
    """Size each dynamic axis for `case`, guessing its meaning from the input's name. Axes of one name get one size."""
    named: dict[str, int] = {}

    def choose(value: ir.Value, axis: int, dim: int | str | None, rank: int) -> int:
        name = name_of(value)
        if isinstance(dim, int) and dim >= 0:
            return dim
        if axis == 0:
            size = case.rows
        elif name.startswith("past") and "encoder" not in name:
            size = case.past
        elif "mask" in name:
            size = case.past + case.length
        else:
            size = case.length if rank <= 3 else min(case.length, _MAX_IMAGE_SIDE)
        return named.setdefault(dim, size) if isinstance(dim, str) and not is_unnamed_dim(dim) else size

    return {
        name_of(value): [choose(value, axis, dim, len(dims)) for axis, dim in enumerate(dims)]
        for value in inputs
        for dims in [dims_of(value) or []]
    }


def _draw_feeds(
    graph: ir.Graph,
    shapes: Mapping[str, list[int]],
    tables: Mapping[str, int],
    case: CaseShape,
    token: int | None,
    seed: int,
) -> dict[str, Any]:
    """Draw inputs that, unlike the sample, have negative values, padding, and ids from the whole of each table."""
    random = np.random.default_rng(seed)
    feeds = make_dummy_feeds(graph, {}, seed)
    for name, shape in shapes.items():
        sample = feeds[name]
        if "mask" in name:
            array = build_mask(shape[0], shape[1], case.padding) if len(shape) == 2 else np.ones(shape)
        elif name == "position_ids" and shape:
            array = np.broadcast_to(np.arange(shape[-1]) + min(case.past, LONG_TEXT), shape)
        elif name in tables:
            is_aimed = token is not None and token < tables[name]
            array = np.full(shape, token) if is_aimed else random.integers(0, tables[name], shape)
        elif sample.dtype.kind == "f" and sample.ndim:
            array = random.standard_normal(shape)
        else:
            array = random.choice(sample.ravel(), shape) if sample.size else np.zeros(shape)
        feeds[name] = np.asarray(array).astype(sample.dtype)
    return feeds
