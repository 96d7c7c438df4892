"""A tensor as the set of its rows, each projected onto a few random directions.

Compared as sets, the two sides need not agree on layout: one may be padded, flattened to two axes, cut to its last
position, or computed a token at a time. The projection keeps distances, and lets every tensor of a model be held.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

_DIRECTIONS = 16
_MOST_QUERIES = 256
# A row far shorter than the others is mostly rounding, so its error is taken against this share of their length.
_FLOOR = 0.1


@dataclass(frozen=True, eq=False)
class Rows:
    width: int
    points: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, masks: Sequence[np.ndarray] = ()) -> Rows:
        """`masks` are (batch, length). Where the array's axes fit one, its padded rows are left out."""
        array = np.atleast_2d(array)
        width = array.shape[-1]
        with np.errstate(all="ignore"):
            points = array.reshape(-1, width).astype(np.float32, copy=False) @ _directions(width)
        return cls(width, points[_is_real(array.shape[:-1], masks).ravel()].astype(np.float64))

    @classmethod
    def joined(cls, pieces: Sequence[Rows]) -> Rows:
        return cls(pieces[0].width, np.concatenate([piece.points for piece in pieces]))

    @cached_property
    def finite(self) -> np.ndarray:
        return self.points[np.isfinite(self.points).all(axis=1)]

    @cached_property
    def telling(self) -> np.ndarray:
        """A row of zeros would match anywhere."""
        return self.finite[self.finite.any(axis=1)]

    def error_of(self, actual: Rows) -> float:
        """The largest relative distance from one of these rows to the nearest of `actual`.

        Where `actual` has fewer rows, it is enough that those it has are among these.
        """
        error = _farthest(self.telling, actual.finite)
        if len(actual.telling) == len(actual.points) < len(self.points):
            return min(error, _farthest(actual.telling, self.finite))
        return error

    def is_same(self, other: Rows) -> bool:
        return np.array_equal(self.points, other.points)


@lru_cache(maxsize=64)
def _directions(width: int) -> np.ndarray:
    return np.random.default_rng(width).standard_normal((width, _DIRECTIONS), np.float32) / np.float32(_DIRECTIONS)


def _is_real(shape: tuple[int, ...], masks: Sequence[np.ndarray]) -> np.ndarray:
    is_real = np.ones(shape, bool)
    for mask in masks:
        if shape[:2] == mask.shape or shape == (mask.size,):
            is_real[mask.reshape(shape[:2]) == 0] = False
        elif len(shape) == 3 and shape[::2] == mask.shape:
            is_real &= mask[:, None] != 0
    return is_real


def _farthest(queries: np.ndarray, pool: np.ndarray) -> float:
    if not len(queries) or not len(pool):
        return np.inf
    queries = queries[np.unique(np.linspace(0, len(queries) - 1, _MOST_QUERIES, dtype=int))]
    nearest = pool[((pool**2).sum(axis=1) - 2 * queries @ pool.T).argmin(axis=1)]
    lengths = np.linalg.norm(queries, axis=1)
    return float((np.linalg.norm(queries - nearest, axis=1) / lengths.clip(min=_FLOOR * np.median(lengths))).max())
