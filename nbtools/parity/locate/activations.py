"""Capture the activations of a PyTorch model and of the graphs, in a form in which they can be matched.

A tensor is kept as the set of its rows, each projected onto a few random directions. The projection preserves
distances, and is small enough to keep for every tensor of a model. Because rows are compared as sets, the two sides
need not agree on layout: one may be padded, flattened to two axes, cut to its last position, or computed a token at a
time.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.parity.case import ReferenceCase
from nbtools.parity.locate.dataflow import Dataflow
from nbtools.runtime.probe import Listener

_DIRECTIONS = 16
_MAX_QUERIES = 256
# A row with a tiny norm is mostly rounding, so errors are relative to at least this fraction of the median norm.
_MIN_NORM_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class RowSketch:
    """The rows of a tensor, as `points` after a random projection. `width` is their length before it."""

    width: int
    points: np.ndarray

    @classmethod
    def project(cls, array: np.ndarray, masks: Sequence[np.ndarray] = ()) -> RowSketch:
        """Project an array's rows. Where its axes match one of the (batch, length) `masks`, padding is left out."""
        array = np.atleast_2d(array)
        width = array.shape[-1]
        with np.errstate(all="ignore"):
            points = array.reshape(-1, width).astype(np.float32, copy=False) @ _get_projection(width)
        return cls(width, points[_mark_real_rows(array.shape[:-1], masks).ravel()].astype(np.float64))

    @classmethod
    def concatenate(cls, pieces: Sequence[RowSketch]) -> RowSketch:
        return cls(pieces[0].width, np.concatenate([piece.points for piece in pieces]))

    @cached_property
    def finite(self) -> np.ndarray:
        return self.points[np.isfinite(self.points).all(axis=1)]

    @cached_property
    def nonzero(self) -> np.ndarray:
        """The finite rows that are not all zeros, which would match anywhere."""
        return self.finite[self.finite.any(axis=1)]

    def measure_error(self, actual: RowSketch) -> float:
        """Return the largest relative distance from one of these rows to the nearest row of `actual`.

        If `actual` has fewer rows, it is enough that those it has are among these.
        """
        error = _max_nearest_distance(self.nonzero, actual.finite)
        if len(actual.nonzero) == len(actual.points) < len(self.points):
            return min(error, _max_nearest_distance(actual.nonzero, self.finite))
        return error

    def is_same(self, other: RowSketch) -> bool:
        return np.array_equal(self.points, other.points)


@lru_cache(maxsize=64)
def _get_projection(width: int) -> np.ndarray:
    return np.random.default_rng(width).standard_normal((width, _DIRECTIONS), np.float32) / np.float32(_DIRECTIONS)


def _mark_real_rows(shape: tuple[int, ...], masks: Sequence[np.ndarray]) -> np.ndarray:
    is_real = np.ones(shape, bool)
    for mask in masks:
        if shape[:2] == mask.shape or shape == (mask.size,):
            is_real[mask.reshape(shape[:2]) == 0] = False
        elif len(shape) == 3 and shape[::2] == mask.shape:
            is_real &= mask[:, None] != 0
    return is_real


def _max_nearest_distance(queries: np.ndarray, pool: np.ndarray) -> float:
    """Return the largest relative distance from a sample of `queries` to their nearest neighbours in `pool`."""
    if not len(queries) or not len(pool):
        return np.inf
    queries = queries[np.unique(np.linspace(0, len(queries) - 1, _MAX_QUERIES, dtype=int))]
    nearest = pool[((pool**2).sum(axis=1) - 2 * queries @ pool.T).argmin(axis=1)]
    lengths = np.linalg.norm(queries, axis=1)
    return float(
        (np.linalg.norm(queries - nearest, axis=1) / lengths.clip(min=_MIN_NORM_FRACTION * np.median(lengths))).max()
    )


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """The inputs and outputs of one call of a PyTorch module."""

    paths: tuple[str, ...]
    """The module's paths. One that the model holds in several places, such as a shared embedding, has several."""
    is_leaf: bool
    start: int
    """How many calls had ended when this one began."""
    inputs: tuple[RowSketch, ...]
    output: RowSketch
    others: tuple[RowSketch, ...]
    """Its further outputs."""
    unbiased: RowSketch | None
    """The output less the module's bias, which a fusion may have moved into the next kernel."""


def record_module_calls(test_case: ReferenceCase) -> list[ModuleCall]:
    """Run the reference, and return its module calls in the order in which they end: inner ones first."""
    paths: dict[int, list[str]] = defaultdict(list)
    for path, module in test_case.model.named_modules(remove_duplicate=False):
        paths[id(module)].append(path)
    calls: list[ModuleCall] = []
    entered: list[tuple[int, tuple[RowSketch, ...]]] = []
    thread = threading.get_ident()

    def sketch(tensor: torch.Tensor) -> RowSketch:
        return RowSketch.project(tensor.detach().float().cpu().numpy(), test_case.masks)

    def enter(module: torch.nn.Module, arguments: Any) -> None:
        if id(module) in paths and threading.get_ident() == thread:
            progress.report(f"running {paths[id(module)][0] or 'PyTorch'}")
            entered.append((len(calls), tuple(map(sketch, _iterate_float_tensors(arguments)))))

    def leave(module: torch.nn.Module, _: Any, result: Any) -> None:
        if id(module) not in paths or threading.get_ident() != thread:
            return
        start, inputs = entered.pop()
        outputs = list(_iterate_float_tensors(result))
        if outputs:
            bias = getattr(module, "bias", None)
            has_bias = isinstance(bias, torch.Tensor) and bias.shape == outputs[0].shape[-1:]
            first, *others = map(sketch, outputs)
            unbiased = sketch(outputs[0] - bias) if has_bias else None
            is_leaf = not any(module.children())
            calls.append(ModuleCall(tuple(paths[id(module)]), is_leaf, start, inputs, first, tuple(others), unbiased))

    # These hooks are global, so that the user's modules stay untouched.
    hooks = torch.nn.modules.module
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        test_case.expected()
    return calls


def _iterate_float_tensors(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        if result.is_floating_point() and result.numel():
            yield result
    elif isinstance(result, Mapping | tuple | list):
        for each in result.values() if isinstance(result, Mapping) else result:
            yield from _iterate_float_tensors(each)


class GraphActivations:
    """The values that the graphs compute at module borders during one test case, over all their runs."""

    def __init__(self, run: Callable[[Listener], object], dataflow: Dataflow, calls: Collection[ModuleCall]) -> None:
        """`run` hands the watched values to its argument."""
        widths = {rows.width for call in calls for rows in (*call.inputs, call.output)}
        pieces: dict[int, dict[str, list[RowSketch]]] = defaultdict(lambda: defaultdict(list))

        def capture(part: str, name: str, array: np.ndarray) -> None:
            if array.dtype.kind != "f" or not array.size:
                return
            # Consecutive reshapes are merged, so a value may leave a module with its attention heads still split.
            merged = (
                [array.reshape(*array.shape[:-2], -1)] if array.ndim > 2 and name not in dataflow.graph_outputs else []
            )
            for form in (np.atleast_1d(array), *merged):
                if form.shape[-1] in widths:
                    pieces[form.shape[-1]][name].append(RowSketch.project(form))

        run(capture)
        self._by_width = {
            width: {name: RowSketch.concatenate(each) for name, each in named.items()}
            for width, named in pieces.items()
        }

    def get_same_width(self, expected: RowSketch) -> dict[str, RowSketch]:
        """Return the values whose rows are as wide as those of `expected`."""
        return self._by_width.get(expected.width, {})

    def find_matches(self, expected: RowSketch, tolerance: float) -> dict[str, float]:
        """Find the values within `tolerance` of `expected`, each with its error."""
        if not len(expected.nonzero):
            return {}
        # Looking for the rows at both ends first rules out nearly all values cheaply. A pooled one has either.
        ends = expected.nonzero[[-1, 0]]
        reach = tolerance * np.linalg.norm(expected.nonzero, axis=1).max()
        candidates = self.get_same_width(expected).items()
        near = (name for name, rows in candidates if any(_has_row(rows.finite, row, reach) for row in ends))
        errors = {name: expected.measure_error(self.get_same_width(expected)[name]) for name in near}
        return {name: error for name, error in errors.items() if error <= tolerance}


def _has_row(points: np.ndarray, row: np.ndarray, reach: float) -> bool:
    close = points[np.abs(points[:, 0] - row[0]) <= reach]
    return bool(len(close) and (np.abs(close - row) <= reach).all(axis=1).any())
