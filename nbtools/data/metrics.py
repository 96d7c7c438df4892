"""Measures of how far two results differ, and the tolerance for two float32 computations of the same thing.

Verification, parity and the sensitivity analysis all use these. A result that is not a number counts as infinitely
wrong, so that no comparison passes by accident.
"""

from __future__ import annotations

import numpy as np

# docs/parity.md gives the measurements behind these two.
_TOLERANCE_PER_SPREAD = 1e-4
_TOLERANCE_PER_MAGNITUDE = 1e-5
_MAX_TOLERANCE_FACTOR = 100
_MIN_WIDE_ROW = 8
# Logits can be huge, and a KL divergence takes several copies of them in float64, so both work in chunks.
_ERROR_CHUNK_SIZE = 2**16
_KL_CHUNK_SIZE = 2**20
_FFT_WINDOW = 512
_FFT_HOP = _FFT_WINDOW // 4


def compute_tolerance(expected: np.ndarray) -> float:
    """Return the largest absolute difference from `expected` that float32 rounding explains.

    The spread and the magnitude count separately because logits often share a large offset (about -100 in GPT-2). The
    offset coarsens their last digits, but must not widen the tolerance enough to hide a real fault.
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
    magnitude = float(max(highest.max(), -lowest.min()))
    return float(_TOLERANCE_PER_SPREAD * spread + _TOLERANCE_PER_MAGNITUDE * magnitude)


def compute_float16_tolerance(expected: np.ndarray) -> float:
    """Return twice the largest absolute difference from `expected` that rounding it to float16 explains."""
    if expected.dtype.kind != "f":
        return 0.0
    limits = np.finfo(np.float16)
    magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return float(limits.eps) * magnitude + float(limits.smallest_subnormal)


def needs_float64_check(error: float, tolerance: float) -> bool:
    """Check whether an error exceeds the tolerance, but by so little that the model's own rounding may explain it."""
    return tolerance < error <= _MAX_TOLERANCE_FACTOR * tolerance


def is_narrow(array: np.ndarray) -> bool:
    """Tell whether the rows are too short to show their spread, as with one score or two classes."""
    return array.dtype.kind == "f" and (array.ndim < 2 or array.shape[-1] < _MIN_WIDE_ROW)


def absolute_errors(actual: np.ndarray, expected: np.ndarray, equal_nan: bool = False) -> np.ndarray:
    """Compute the absolute differences. A NaN counts as infinite, unless both sides have it and `equal_nan` is set."""
    if expected.dtype.kind != "f":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        difference = np.abs(actual - expected)
    if not np.isnan(difference.max(initial=0)):
        return np.asarray(difference)
    is_same = (actual == expected) | (equal_nan & np.isnan(actual) & np.isnan(expected))
    return np.where(is_same, 0, np.where(np.isnan(difference), np.inf, difference))


def max_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest absolute difference. A NaN in the same place on both sides counts as equal."""
    count = max(1, expected.size // _ERROR_CHUNK_SIZE)
    chunks = zip(np.array_split(actual.ravel(), count), np.array_split(expected.ravel(), count), strict=True)
    return max(float(absolute_errors(ours, theirs, equal_nan=True).max(initial=0)) for ours, theirs in chunks)


def root_mean_square(array: np.ndarray) -> float:
    """Compute the RMS, with the squares in at least float32 so that float16 does not overflow."""
    return float(np.sqrt(np.square(array, dtype=np.promote_types(array.dtype, np.float32)).mean(dtype=np.float64)))


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Divide the RMS error by the standard deviation of `expected`."""
    with np.errstate(all="ignore"):
        error = root_mean_square(actual.astype(np.float64) - expected) / (expected.std() or 1)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def softmax(logits: np.ndarray) -> np.ndarray:
    """Turn logits into float64 probabilities along the last axis."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.exp(log_softmax(logits)))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Turn logits into float64 log-probabilities along the last axis."""
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def kl_divergence(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Compute KL(expected || actual) for each row of logits, in nats. A row that is not a number counts as infinite."""
    if len(expected) > 1 and expected.ndim > 1 and expected.size > _KL_CHUNK_SIZE:
        return np.concatenate(list(map(kl_divergence, np.array_split(expected, 2), np.array_split(actual, 2))))
    with np.errstate(invalid="ignore", divide="ignore"):
        log_p, log_q = log_softmax(expected), log_softmax(actual)
        kl = np.where(np.isneginf(log_p), 0, np.exp(log_p) * (log_p - log_q)).sum(axis=-1)
    return np.where(np.isnan(kl), np.inf, kl.clip(min=0))


def normalize_rows(array: np.ndarray) -> np.ndarray:
    """Flatten each row and scale it to length 1. Rows of a single number, such as scores, form one vector together."""
    rows = np.atleast_2d(array).astype(np.float64)
    rows = rows.reshape(1, -1) if rows[0].size == 1 else rows.reshape(len(rows), -1)
    with np.errstate(invalid="ignore"):
        rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-300)
    return rows


def cosine_distance(expected: np.ndarray, actual: np.ndarray) -> float:
    """Compute 1 - cosine similarity, averaged over the rows. A one-dimensional array is a single row.

    A row of zeros has a cosine of 1 with another row of zeros, and of 0 with anything else. The cosine of two
    single numbers would compare only their signs, so they get that of two vectors with the same relative error.
    """
    if expected.size == actual.size == 1 and (score := float(expected.item())):
        distance = min(np.square((float(actual.item()) - score) / score) / 2, 2.0)
        return float(distance) if np.isfinite([score, actual.item()]).all() else np.inf
    theirs, ours = normalize_rows(expected), normalize_rows(actual)
    has_one_zero_side = theirs.any(axis=1) != ours.any(axis=1)
    # Half the squared distance between unit vectors equals 1 - cosine, and does not lose its small digits.
    ours -= theirs
    distances = np.einsum("ij,ij->i", ours, ours) * np.where(has_one_zero_side, 1, 0.5)
    return float(np.nan_to_num(distances.mean(), nan=np.inf, posinf=np.inf))


def magnitudes(waveforms: np.ndarray) -> np.ndarray:
    """Compute magnitude spectrograms: from (..., sample) to (..., frame, frequency), up to half the sampling rate."""
    padded = np.pad(waveforms, [(0, 0)] * (waveforms.ndim - 1) + [(_FFT_WINDOW // 2, _FFT_WINDOW // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FFT_WINDOW, axis=-1)[..., ::_FFT_HOP, :]
    with np.errstate(all="ignore"):
        return np.abs(np.fft.rfft(frames * np.hanning(_FFT_WINDOW)))


def spectral_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Compute the relative error between two waveforms' spectrograms. It ignores phase, as the ear largely does."""
    return relative_error(magnitudes(expected), magnitudes(actual))
