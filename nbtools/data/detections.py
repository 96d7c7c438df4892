"""Line up two runs of a detector, whose queries are a set.

RT-DETR and its kind pick their queries by score, best first. Two scores that are equal up to rounding may come in
either order, and every output of those two queries then changes places.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

_BOXES = "pred_boxes"
# Only near ties change places, and those are neighbours.
_FARTHEST_MOVE = 3


def align_queries(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Put a detector's queries in the order that `expected` has. Any other outputs are returned as they are."""
    aligned = dict(actual)
    if _BOXES not in actual or _BOXES not in expected or actual[_BOXES].shape != expected[_BOXES].shape:
        return aligned
    if actual[_BOXES].ndim != 3:
        return aligned
    orders = np.array([_match_boxes(*pair) for pair in zip(actual[_BOXES], expected[_BOXES], strict=True)])
    rows, count = orders.shape
    for name, array in actual.items():
        # The queries are the second axis, or the third after one for the decoder's layers.
        axis = next((axis for axis in (1, 2) if array.shape[axis : axis + 1] == (count,)), None)
        if axis and len(array) == rows and name in expected and array.shape == expected[name].shape:
            moved = np.stack([row.take(order, axis - 1) for row, order in zip(array, orders, strict=True)])
            # An output whose axis only happens to have that size stays.
            if np.abs(moved - expected[name]).sum() < np.abs(array - expected[name]).sum():
                aligned[name] = moved
    return aligned


def _match_boxes(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each expected box, find the nearest among its neighbours. Keep the order unless that pairs them all."""
    unchanged = np.arange(len(expected))
    distances = np.abs(expected[:, None] - actual).max(axis=-1)
    distances[np.abs(unchanged[:, None] - unchanged) > _FARTHEST_MOVE] = np.inf
    nearest: np.ndarray = distances.argmin(axis=1)
    return nearest if np.array_equal(np.sort(nearest), unchanged) else unchanged
