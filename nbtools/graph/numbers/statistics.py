"""Reduce an array of any size to what a card shows: its statistics, a histogram and a heat map."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from numbers import Integral

import numpy as np

from nbtools.base.errors import Error
from nbtools.graph.numbers.results import HeatMap, Histogram, ValueSummary

MAX_CELLS = 64
_BINS = 32
_CHUNK = 1 << 16  # elements widened to float64 at a time
_PREVIEWED = 8


def is_numeric(array: object) -> bool:
    """Tell whether this is a tensor of real numbers. bfloat16 and int4 are of NumPy's kind "V"."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "biufV"


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def summarize_array(name: str, array: object, note: str = "") -> ValueSummary:
    """Compute the statistics of a value. Of a sequence, a map or a tensor of strings there is only a preview."""
    if not isinstance(array, np.ndarray):
        return ValueSummary(name, type(array).__name__, None, preview=f"{array!r:.200}", note=note)
    first = array.flat[:_PREVIEWED].tolist()
    preview = ", ".join(f"{each:.6g}" if isinstance(each, float) else f"{each!r:.40}" for each in first)
    preview += ", ..." * (array.size > _PREVIEWED)
    if not is_numeric(array):
        dtype = "string" if array.dtype.kind in "OSU" else array.dtype.name
        return ValueSummary(name, dtype, array.shape, preview=preview, note=note)
    nans, rows = 0, []
    with np.errstate(all="ignore"):
        for chunk, chunk_nans in _iterate_finite(array):
            nans += chunk_nans
            if chunk.size:
                rows.append((chunk.size, chunk.min(), chunk.max(), chunk.mean(), chunk.var(), (chunk == 0).sum()))
        if not rows:
            dtype, infinities = array.dtype.name, array.size - nans
            return ValueSummary(name, dtype, array.shape, nans=nans, infinities=infinities, preview=preview, note=note)
        sizes, lows, highs, means, variances, zeros = np.array(rows).T
        low, high, mean = float(lows.min()), float(highs.max()), float(np.average(means, weights=sizes))
        std = math.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
    infinities, histogram = array.size - nans - int(sizes.sum()), _build_histogram(array, low, high)
    figures = (low, high, mean, std, int(zeros.sum()), nans, infinities)
    return ValueSummary(name, array.dtype.name, array.shape, *figures, histogram, preview, note)


def _iterate_finite(array: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the finite elements in float64 chunks, each with the number of NaNs that were left out."""
    elements = array.ravel(order="K")
    for start in range(0, elements.size, _CHUNK):
        chunk = elements[start : start + _CHUNK].astype(np.float64)
        is_finite = np.isfinite(chunk)
        yield (chunk, 0) if is_finite.all() else (chunk[is_finite], int(np.isnan(chunk).sum()))


def _build_histogram(array: np.ndarray, low: float, high: float) -> Histogram:
    if not is_float(array.dtype) and high - low < _BINS and high - 0.5 != high:
        bins, low, high = int(high - low) + 1, low - 0.5, high + 0.5
    else:
        bins = _BINS if high > low else 1
    # In halves, since the span of float64's extremes overflows.
    width = (high / 2 - low / 2) / bins or 1.0
    counts = np.zeros(bins, np.int64)
    for chunk, _ in _iterate_finite(array):
        chunk *= 0.5
        chunk -= low / 2
        chunk /= width
        counts += np.bincount(np.minimum(chunk.astype(np.intp), bins - 1), minlength=bins)
    edges = tuple(low * (1 - step / bins) + high * (step / bins) for step in range(bins + 1))
    return Histogram(edges, tuple(counts.tolist()))


def complete_index(index: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """Check an index into the axes before the last two of `shape`, and take those that it leaves out at 0."""
    sizes = tuple(shape[:-2])
    is_whole = isinstance(index, list | tuple) and all(isinstance(each, Integral) for each in index)
    if (
        not is_whole
        or len(index) > len(sizes)
        or not all(0 <= at < size for at, size in zip(index, sizes, strict=False))
    ):
        raise Error(f"There is no slice {index!r:.40} in the leading axes {list(sizes)}. Count each from 0.")
    return (*map(int, index), *[0] * (len(sizes) - len(index)))


def map_array(
    array: object,
    index: Sequence[int] = (),
    row_labels: Sequence[str] | None = None,
    column_labels: Sequence[str] | None = None,
    index_names: Sequence[str] | None = None,
) -> HeatMap | None:
    """Map the last two axes of `array` at `index`. An axis with no labels gets its indices."""
    if not isinstance(array, np.ndarray) or not is_numeric(array) or not array.size:
        return None
    place = complete_index(index, array.shape)
    matrix = np.atleast_2d(array[place])
    rows, columns = (np.linspace(0, size, min(size, MAX_CELLS) + 1).astype(int) for size in matrix.shape)
    cells = np.stack([_reduce_block_row(matrix[start:end], columns[:-1]) for start, end in pairwise(rows)])
    reduced = (
        f"Each cell shows the largest in magnitude of its block of the {len(matrix):,} x {matrix.shape[1]:,} slice."
    )
    return HeatMap(
        cells,
        _label_blocks(rows, row_labels),
        _label_blocks(columns, column_labels),
        place,
        array.shape[:-2],
        tuple(index_names or (f"axis {axis}" for axis in range(len(place)))),
        "" if cells.shape == matrix.shape else reduced,
    )


def _reduce_block_row(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    rows = rows if rows.dtype in (np.float32, np.float64) else rows.astype(np.float64)
    highest = np.maximum.reduceat(rows.max(axis=0), starts)
    lowest = np.minimum.reduceat(rows.min(axis=0), starts)
    return np.where(-lowest > highest, lowest, highest).astype(np.float64)


def _label_blocks(edges: np.ndarray, labels: Sequence[str] | None) -> tuple[str, ...]:
    def label(index: int) -> str:
        return str(index) if labels is None else labels[index]

    spans = pairwise(edges.tolist())
    return tuple(label(start) if end - start == 1 else f"{label(start)}…{label(end - 1)}" for start, end in spans)
