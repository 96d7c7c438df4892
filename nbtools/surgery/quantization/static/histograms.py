"""Histograms of activations, and the 8-bit grid that each suggests."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import name_of
from nbtools.graph.weights import chunks
from nbtools.runtime.calibration import CalibrationSet
from nbtools.runtime.engine import low_memory_options
from nbtools.runtime.probe import ProbingEngine

LEVELS = 255
"""The steps of a uint8 grid."""

# A number's bin is its sign, its exponent and 4 bits of its mantissa. Such bins need no range beforehand, so one pass
# over the data is enough, and no activation has to be kept.
_DROPPED_BITS = 19
_BINS = 1 << (32 - _DROPPED_BITS)
with np.errstate(invalid="ignore"):
    _CENTRES = ((2 * np.arange(_BINS, dtype=np.uint32) + 1) << (_DROPPED_BITS - 1)).view(np.float32).astype(np.float64)
_CENTRES[[0, _BINS // 2]] = 0
_CLIPPINGS = np.geomspace(1, 1 / 16, 49)
# The largest activations matter most, and new data holds larger ones than the calibration did.
_CLIPPING_WEIGHT = 3
_SMALLEST_SCALE = 1e-12
_INPUT_PREFIX = "nbtools_input/"


@dataclass(frozen=True)
class Grid:
    """The scale and the zero point of a uint8 tensor."""

    scale: float
    zero_point: int

    @classmethod
    def covering(cls, low: float, high: float) -> Grid:
        """Create the grid from `low` to `high`, widened to hold zero exactly."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = float(np.float32(max((high - low) / LEVELS, _SMALLEST_SCALE)))
        return cls(scale, round(-low / scale))


class ActivationHistogram:
    """The distribution of one float32 value over all calibration runs, and its channels' means along `channel_axes`."""

    def __init__(self, channel_axes: Iterable[int] = ()) -> None:
        self._channel_sums = {axis: np.zeros(()) for axis in channel_axes}
        self._counts = np.zeros(_BINS, np.int64)
        self.low, self.high = 0.0, 0.0
        self.is_finite = True

    def observe(self, array: np.ndarray) -> None:
        low, high = float(array.min(initial=0)), float(array.max(initial=0))
        self.is_finite &= math.isfinite(low) and math.isfinite(high)
        self.low, self.high = min(self.low, low), max(self.high, high)
        for chunk in chunks(array):
            self._counts += np.bincount(np.ascontiguousarray(chunk).view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        for axis, sums in self._channel_sums.items() if self.is_finite else ():
            others = tuple(each for each in range(array.ndim) if each != axis % array.ndim)
            self._channel_sums[axis] = sums + array.sum(axis=others, dtype=np.float64)

    def compute_channel_means(self, axis: int) -> np.ndarray:
        sums = self._channel_sums[axis]
        return np.asarray(sums * sums.size / max(self._counts.sum(), 1), np.float32)

    def choose_range(self) -> tuple[float, float]:
        """Return the range whose clipping and rounding together give the least squared error."""
        centres, counts = self._list_nonzero_bins()
        centres = centres.clip(self.low, self.high)
        lows, highs = self.low * _CLIPPINGS, self.high * _CLIPPINGS
        below = np.square(np.maximum(lows[:, None] - centres, 0)) @ counts
        above = np.square(np.maximum(centres - highs[:, None], 0)) @ counts
        rounding = np.square((highs - lows[:, None]) / LEVELS) / 12 * counts.sum()
        errors = _CLIPPING_WEIGHT * (below[:, None] + above) + rounding
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[low]), float(highs[high])

    def count_typical_steps(self) -> float:
        """Count the steps of an 8-bit grid over the whole range that the middle 80% of the nonzero numbers span."""
        centres, counts = self._list_nonzero_bins()
        if len(counts) < 2:
            return LEVELS
        low, high = centres[np.searchsorted(counts.cumsum(), np.array([0.1, 0.9]) * counts.sum())]
        return float(LEVELS * (high - low) / (self.high - self.low))

    def _list_nonzero_bins(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the filled bins' centres in order, and their counts. Zeros are left out, since a grid holds them."""
        (filled,) = np.nonzero((self._counts > 0) & (_CENTRES != 0))
        filled = filled[np.argsort(_CENTRES[filled])]
        return _CENTRES[filled], self._counts[filled]


Histograms = dict[str, ActivationHistogram]
"""By the name of the value."""


def measure_histograms(
    bundle: Bundle, data: CalibrationSet, watched: Mapping[str, Mapping[str, Iterable[int]]]
) -> dict[str, Histograms]:
    """Run `data`, and return for each graph the histograms of the watched float32 values that it computed or read.

    `watched` holds the names of each graph's values, with the axes along which their means are wanted.
    """
    histograms: dict[str, Histograms] = {part: {} for part in bundle}
    parts = {part: _copy_inputs(model, watched[part]) for part, model in bundle.items()}
    values = {
        value
        for part, model in parts.items()
        for node in model.graph
        for value in node.outputs
        if name_of(value).removeprefix(_INPUT_PREFIX) in watched[part]
    }

    def observe(part: str, name: str, array: np.ndarray) -> None:
        name = name.removeprefix(_INPUT_PREFIX)
        if array.dtype == np.float32 and array.size:
            if name not in histograms[part]:
                histograms[part][name] = ActivationHistogram(watched[part][name])
            histograms[part][name].observe(array)

    data.run(ProbingEngine(replace(bundle, parts=parts), low_memory_options(bundle), values.__contains__, observe))
    return histograms


def _copy_inputs(model: ir.Model, watched: Container[str]) -> ir.Model:
    """Return a copy in which a node repeats each watched input, since a probe sees only what nodes compute."""
    copy = snapshot(model)
    for value in copy.graph.inputs:
        if value.name in watched:
            repeated = ir.Value(name=f"{_INPUT_PREFIX}{value.name}", type=value.type, shape=value.shape)
            copy.graph.append(ir.node("Identity", [value], outputs=[repeated]))
    return copy
