"""How far two float32 computations of the same thing may lie apart. docs/parity.md gives the measurements."""

from __future__ import annotations

import numpy as np

_OF_THE_SPREAD = 1e-4
_OF_THE_SIZE = 1e-5
_NARROW = 8


def allowed_error(expected: np.ndarray) -> float:
    """The largest difference from `expected` that rounding explains.

    The two terms are apart because logits often share a large offset (about -100 in GPT-2). It coarsens their last
    digits, but must not buy the slack that a real fault could hide in.
    """
    finite = expected[np.isfinite(expected)] if expected.dtype.kind == "f" else expected[:0]
    if not finite.size:
        return 0.0
    rows = np.atleast_1d(np.where(np.isfinite(expected), expected, finite.mean()))
    spread = np.abs(rows - rows.mean(axis=-1, keepdims=True)).max()
    return float(_OF_THE_SPREAD * spread + _OF_THE_SIZE * np.abs(finite).max())


def is_narrow(array: np.ndarray) -> bool:
    """Whether its rows are too short to show their spread, as with one score or two classes."""
    return array.dtype.kind == "f" and (array.ndim < 2 or array.shape[-1] < _NARROW)


def errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The absolute differences. NaN on either side counts as infinite, so that no comparison can let it through."""
    if expected.dtype.kind != "f":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        difference = np.abs(actual - expected)
    return np.where(actual == expected, 0, np.where(np.isnan(difference), np.inf, difference))
