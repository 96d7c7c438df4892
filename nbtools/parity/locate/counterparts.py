"""Pair each value of a run with its counterpart in a run of another graph, and measure how far apart they are.

Names decide where the two graphs evidently share them. Elsewhere a value's counterpart is sought just downstream of its
inputs' counterparts, and chosen by its numbers, so renamed and fused graphs need no record of what was done to them.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.data.metrics import absolute_errors
from nbtools.graph.analysis.packing import count_packed_axes, find_mask, find_positions
from nbtools.graph.numbers.statistics import is_float
from nbtools.graph.renames import match_names
from nbtools.graph.values import name_of
from nbtools.parity.case import Pair, select_real_tokens
from nbtools.runtime.recording.graph_run import GraphRun
from nbtools.runtime.recording.segments import list_results

_SAMPLED_ELEMENTS = 256
_CHUNK = 1 << 16
_SAME = 1e-5
_UNRELATED = 0.3
_FADING = 100
# Fewer different numbers than this may be equal by chance.
_MIN_DISTINCT = 4
# How far downstream to look. One fused node may stand for a whole attention.
_MAX_CANDIDATES = 96
_MAX_FRONTIER = 8
# These give a value that they read, in another type.
_COPYING = ("Cast", "Identity", "DequantizeLinear")
# Attention masks add -10,000 or less. Such elements would swamp the norm of all others.
_MASKED, _SURELY_MASKED = -9e3, -6e4


@dataclass(frozen=True)
class Gap:
    """How far two arrays are apart. All three are infinite if only one has a NaN or an infinity somewhere.

    Attributes:
        relative: The norm of the difference over the norm of the reference.
        largest: The largest absolute difference.
        severity: The larger of `relative` and the largest difference over the largest magnitude, in which a single
            wrong element shows too.
    """

    relative: float
    largest: float
    severity: float


def compare_arrays(actual: np.ndarray, expected: np.ndarray) -> Gap:
    """Compare two arrays of the same size, in chunks."""
    squares = norm = largest = magnitude = 0.0
    actual, expected = actual.ravel(), expected.ravel()
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _CHUNK):
            ours, theirs = (each[start : start + _CHUNK].astype(np.float64) for each in (actual, expected))
            errors = absolute_errors(ours, theirs, equal_nan=True)
            if not (theirs.min() > _MASKED and theirs.max() < np.inf):
                is_masked = (theirs < _MASKED) & (
                    (errors < -1e-3 * theirs) | (np.maximum(ours, theirs) < _SURELY_MASKED)
                )
                errors, theirs = errors[~is_masked], theirs[np.isfinite(theirs) & ~is_masked]
            squares, norm = squares + float(errors @ errors), norm + float(theirs @ theirs)
            largest, magnitude = max(largest, errors.max(initial=0)), max(magnitude, np.abs(theirs).max(initial=0))
        if not math.isfinite(largest):
            return Gap(math.inf, math.inf, math.inf)
        # Against a reference of zeros, anything else is wholly wrong.
        relative = float(np.nan_to_num(np.sqrt(squares / norm), nan=0)) if norm else float(largest > 0)
        return Gap(relative, float(largest), max(relative, float(largest / magnitude) if magnitude else 0.0))


class RunComparison:
    """Two runs on the same inputs: one of the graph in question, and one of its reference."""

    def __init__(self, run: GraphRun, reference: GraphRun, slots: int = 1, rows: int = 1) -> None:
        """Only the first `rows` of the run's `slots` are compared, since a static cache also runs its spare ones."""
        self.run = run
        self.reference = reference
        self._slots, self._rows = slots, rows
        self._theirs = [*reference.inputs, *(value for node in reference.nodes for value in list_results(node))]
        self._by_name = {name_of(value): value for value in (*self._theirs, *reference.model.graph.outputs)}
        self._interface = match_names(run.model, reference.model)
        self._gaps: dict[ir.Value, Gap] = {}

    def get_shape(self, value: ir.Value) -> tuple[int, ...] | None:
        """Return the shape of one of the run's values, without spare slots."""
        shape = _get_padded_shape(self.run, value)
        return shape if not shape or shape[0] % self._slots else (shape[0] // self._slots * self._rows, *shape[1:])

    def fetch(self, value: ir.Value) -> Any:
        """Fetch one of the run's values, without spare slots."""
        array = _fetch_padded(self.run, value)
        return array[: shape[0]] if (shape := self.get_shape(value)) else array

    def measure(self, value: ir.Value) -> Gap | None:
        """Measure a value against its counterpart, if it has one, at the positions that are not padding."""
        if value not in self._gaps and (other := self.counterparts.get(value)) is not None:
            ours, theirs = self.fetch(value), _fetch_padded(self.reference, other)
            pair = _select_unpadded(Pair("", theirs, ours.reshape(theirs.shape)), self.reference.masks)
            self._gaps[value] = compare_arrays(pair.actual, pair.expected)
        return self._gaps.get(value)

    def find_namesake(self, value: ir.Value) -> ir.Value | None:
        """Find the reference's value that has the same place in the interface, or the same name if names count."""
        name = name_of(value)
        if value.graph is self.run.model.graph and (value.is_graph_input() or value.is_graph_output()):
            return self._by_name.get(name) or self._by_name.get(self._interface.get(name, ""))
        return self._by_name.get(name) if self._shares_names else None

    @cached_property
    def counterparts(self) -> dict[ir.Value, ir.Value]:
        """The reference's value for each of the run's that has one."""
        found = {
            value: other
            for value in self.run.inputs
            if (other := self.find_namesake(value)) and self._fits(value, other)
        }
        # For each value, the counterparts of its nearest ancestors that have one, or its own.
        frontiers = {value: [other] for value, other in found.items()}
        claimed = set(found.values())
        distances: dict[ir.Value, float] = {}
        for node in self.run.nodes:
            progress.report("matching values with the reference's")
            upstream = (other for source in self.run.list_sources(node) for other in frontiers.get(source, ()))
            frontier = list(dict.fromkeys(upstream))[:_MAX_FRONTIER]
            for value in list_results(node):
                if (other := self._choose_counterpart(node, value, frontier, claimed)) is not None:
                    found[value], distances[value] = other, self._measure_distance(value, other)
                    if distances[value] <= _SAME or other is self.find_namesake(value):
                        claimed.add(other)
                frontiers[value] = frontier if other is None else [other]
        lookalikes = set(self._find_lookalikes(distances))
        return {value: other for value, other in found.items() if value not in lookalikes}

    def _find_lookalikes(self, distances: Mapping[ir.Value, float]) -> Iterator[ir.Value]:
        """Yield the values that only resemble the one chosen for them, since their error shows in none that follows."""
        later: dict[ir.Value, float] = {}
        for node in reversed(self.run.nodes):
            for value in list_results(node):
                error, distance = later.get(value, math.inf), distances.get(value)
                if distance is not None and distance > max(_SAME, _FADING * error) and not self.find_namesake(value):
                    yield value
                elif distance is not None:
                    error = distance
                for source in self.run.list_sources(node) if distance is not None or value in later else ():
                    later[source] = max(later.get(source, 0), error)

    def _choose_counterpart(
        self, node: ir.Node, value: ir.Value, frontier: Sequence[ir.Value], claimed: set[ir.Value]
    ) -> ir.Value | None:
        if not _is_real(self.run, value):
            return None
        named = self.find_namesake(value)
        if named is not None and self._fits(value, named):
            is_output = value.is_graph_output() and value.graph is self.run.model.graph
            if is_output or self._measure_distance(value, named) < _UNRELATED:
                return named
            # A fusion may have kept the name of its first value for what was its last.
            return self._find_equal(value, self._list_downstream([named])) or named
        nearby = [other for other in self._list_downstream(frontier) if other not in claimed]
        nearby = [
            other for other in (*(frontier if node.op_type in _COPYING else ()), *nearby) if self._fits(value, other)
        ]
        elsewhere = (other for other in self._iterate_similar(value) if other not in claimed)
        if equal := self._find_equal(value, chain(nearby, elsewhere)):
            return equal
        distances = {other: self._measure_distance(value, other) for other in nearby}
        # The next node of the same kind is the likeliest, however wrong the value is.
        alike = (other for other in nearby if (maker := other.producer()) and maker.op_type == node.op_type)
        likeliest = None if self._shares_names else next(alike, None)
        nearest = min(distances, key=distances.__getitem__, default=None)
        if nearest is not None and distances[nearest] < (distances[likeliest] / 2 if likeliest else _UNRELATED):
            return nearest if distances[nearest] < _UNRELATED else likeliest
        return likeliest

    def _find_equal(self, value: ir.Value, others: Iterable[ir.Value]) -> ir.Value | None:
        fitting = (other for other in others if self._fits(value, other))
        return next((other for other in fitting if self._measure_distance(value, other) <= _SAME), None)

    def _iterate_similar(self, value: ir.Value) -> Iterator[ir.Value]:
        """Yield the reference's values with the same sum, anywhere. That finds the way again after a long rewrite."""
        sample = _draw_sample(self.fetch(value))
        if _holds_floats(self.run, value) and len(np.unique(sample)) >= _MIN_DISTINCT:
            sums, values = self._by_sum
            own = _sum_magnitudes(sample)
            yield from values[bisect_left(sums, own * (1 - _SAME)) : bisect_right(sums, own * (1 + _SAME))]

    def _list_downstream(self, frontier: Sequence[ir.Value]) -> list[ir.Value]:
        """List the reference's values that follow from `frontier`, the nearest first."""
        reached = list(frontier)
        seen = set(reached)
        for value in reached:
            if len(reached) > _MAX_CANDIDATES:
                break
            new = [each for each in self._successors.get(value, ()) if each not in seen]
            seen.update(new)
            reached += new
        return reached[len(frontier) :]

    def _fits(self, value: ir.Value, other: ir.Value) -> bool:
        """Tell whether both are floats or both integers, of one shape but for flattened leading axes."""
        if not _is_real(self.run, value) or not _is_real(self.reference, other):
            return False
        ours, theirs = self.get_shape(value) or (), _get_padded_shape(self.reference, other) or ()
        is_flattened = len(ours) != len(theirs) and ours[-1:] == theirs[-1:] and math.prod(ours) == math.prod(theirs)
        is_same_kind = _holds_floats(self.run, value) == _holds_floats(self.reference, other)
        return is_same_kind and (ours == theirs or is_flattened)

    def _measure_distance(self, value: ir.Value, other: ir.Value) -> float:
        """Estimate the relative error from a sample of the elements."""
        ours, theirs = _draw_sample(self.fetch(value)), self._samples[other]
        return 0.0 if ours.tobytes() == theirs.tobytes() else compare_arrays(ours, theirs).relative

    @cached_property
    def _samples(self) -> dict[ir.Value, np.ndarray]:
        """The reference's samples, drawn in one sweep, since fetching out of order would run segments again."""
        real = (value for value in self._theirs if _is_real(self.reference, value))
        return {value: _draw_sample(_fetch_padded(self.reference, value)) for value in real}

    @cached_property
    def _shares_names(self) -> bool:
        """Whether a name means the same in both. Two exports may number their values alike, and mean others by them."""
        agreements = [
            maker.op_type == node.op_type
            for node in self.run.nodes
            for value in list_results(node)
            if not value.is_graph_output()
            and (other := self._by_name.get(name_of(value)))
            and (maker := other.producer())
        ]
        return sum(agreements) >= len(agreements) / 2 > 0

    @cached_property
    def _successors(self) -> dict[ir.Value, list[ir.Value]]:
        successors: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for node in self.reference.nodes:
            for source in dict.fromkeys(self.reference.list_sources(node)):
                successors[source] += list_results(node)
        return successors

    @cached_property
    def _by_sum(self) -> tuple[list[float], list[ir.Value]]:
        sums = {value: _sum_magnitudes(sample) for value, sample in self._samples.items()}
        return sorted(sums.values()), sorted(sums, key=sums.__getitem__)


def _get_padded_shape(run: GraphRun, value: ir.Value) -> tuple[int, ...] | None:
    """Return a value's shape. That of packed tokens is given as if the padding had not been removed."""
    shape, count = run.get_shape(value), count_packed_axes(value)
    if not count or shape is None or not (batch := run.get_shape(find_mask(run.model.graph))):
        return shape
    return (*(batch if count == 2 else [math.prod(batch)]), *shape[count:])


def _fetch_padded(run: GraphRun, value: ir.Value) -> Any:
    """Fetch a value. Packed tokens go back to their places in the batch, with zeros between them."""
    array, shape = run.fetch(value), _get_padded_shape(run, value)
    if shape is None or shape == run.get_shape(value) or (positions := find_positions(run.model.graph)) is None:
        return array
    padded, features = np.zeros(shape, array.dtype), shape[count_packed_axes(value) :]
    padded.reshape(-1, *features)[run.fetch(positions)[0]] = array.reshape(-1, *features)
    return padded


def _is_real(run: GraphRun, value: ir.Value) -> bool:
    return (dtype := run.get_dtype(value)) is not None and dtype.kind in "biufV"


def _holds_floats(run: GraphRun, value: ir.Value) -> bool:
    return (dtype := run.get_dtype(value)) is not None and is_float(dtype)


def _sum_magnitudes(sample: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(sample.astype(np.float64)).sum()))


def _draw_sample(array: np.ndarray) -> np.ndarray:
    return array.flatten() if array.size <= _SAMPLED_ELEMENTS else array.flat[_choose_places(array.size)]


@lru_cache(maxsize=1024)
def _choose_places(size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).integers(0, size, _SAMPLED_ELEMENTS))


def _select_unpadded(pair: Pair, masks: Sequence[np.ndarray]) -> Pair:
    if (
        pair.expected.ndim == 2
        and (mask := next((each for each in masks if each.size == len(pair.expected)), None)) is not None
    ):
        return Pair("", pair.expected[mask.ravel() != 0], pair.actual[mask.ravel() != 0])
    return select_real_tokens(pair, masks)
