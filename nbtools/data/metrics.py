"""How far two float32 computations of the same thing may lie apart. docs/parity.md gives the measurements.

A waveform as how loud each pitch is over time.
"""

from __future__ import annotations

import numpy as np

_OF_THE_SPREAD = 1e-4
_OF_THE_SIZE = 1e-5
_NARROW = 8
_NUMBERS_AT_ONCE = 2**16


def compute_tolerance(expected: np.ndarray) -> float:
    """The largest difference from `expected` that rounding explains.

    The two terms are apart because logits often share a large offset (about -100 in GPT-2). It coarsens their last
    digits, but must not buy the slack that a real fault could hide in.
    """
    if expected.dtype.kind != "f" or not expected.size:
        return 0.0
    rows = np.atleast_1d(expected)
    highest, lowest = rows.max(axis=-1), rows.min(axis=-1)
    if not (np.isfinite(highest).all() and np.isfinite(lowest).all()):
        is_finite = np.isfinite(rows)
        if not is_finite.any():
            return 0.0
        return compute_tolerance(np.where(is_finite, rows, rows[is_finite].mean(dtype=np.float64)))
    means = rows.mean(axis=-1, dtype=np.float64)
    spread = max((highest - means).max(), (means - lowest).max())
    return float(_OF_THE_SPREAD * spread + _OF_THE_SIZE * float(max(highest.max(), -lowest.min())))


def is_narrow(array: np.ndarray) -> bool:
    """Whether its rows are too short to show their spread, as with one score or two classes."""
    return array.dtype.kind == "f" and (array.ndim < 2 or array.shape[-1] < _NARROW)


def absolute_errors(actual: np.ndarray, expected: np.ndarray, equal_nan: bool = False) -> np.ndarray:
    """The absolute differences. A NaN counts as infinite, unless both sides have it and `equal_nan` is set."""
    if expected.dtype.kind != "f":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        difference = np.abs(actual - expected)
    if not np.isnan(difference.max(initial=0)):
        return np.asarray(difference)
    is_same = (actual == expected) | (equal_nan & np.isnan(actual) & np.isnan(expected))
    return np.where(is_same, 0, np.where(np.isnan(difference), np.inf, difference))


def max_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, where a NaN on both sides is none. It works in pieces, since logits can be huge."""
    count = max(1, expected.size // _NUMBERS_AT_ONCE)
    pieces = zip(np.array_split(actual.ravel(), count), np.array_split(expected.ravel(), count), strict=True)
    return max(float(absolute_errors(ours, theirs, equal_nan=True).max(initial=0)) for ours, theirs in pieces)


_WINDOW = 512
_HOP = _WINDOW // 4


def magnitudes(waves: np.ndarray) -> np.ndarray:
    """From (..., sample) to (..., frame, frequency), the frequencies rising to half the sampling rate."""
    padded = np.pad(waves, [(0, 0)] * (waves.ndim - 1) + [(_WINDOW // 2, _WINDOW // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW, axis=-1)[..., ::_HOP, :]
    with np.errstate(all="ignore"):
        return np.abs(np.fft.rfft(frames * np.hanning(_WINDOW)))
