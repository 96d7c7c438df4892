"""What the graphs compute at the modules' borders during one trial, over all their runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from nbtools.parity.rows import Rows
from nbtools.parity.trial import Trial
from nbtools.parity.wiring import Wiring
from nbtools.runtime.engine import Engine
from nbtools.runtime.probe import Probe


class Observed:
    def __init__(self, trial: Trial, engine: Engine, wiring: Wiring, widths: Collection[int]) -> None:
        pieces: dict[int, dict[str, list[Rows]]] = defaultdict(lambda: defaultdict(list))

        def hear(part: str, name: str, array: np.ndarray) -> None:
            if array.dtype.kind != "f" or not array.size:
                return
            # Two reshapes in a row are merged, so a value may cross a border with its heads still apart.
            joined = [array.reshape(*array.shape[:-2], -1)] if array.ndim > 2 and name not in wiring.results else []
            for form in (np.atleast_1d(array), *joined):
                if form.shape[-1] in widths:
                    pieces[form.shape[-1]][name].append(Rows.of(form))

        trial.actual(Probe(engine.bundle, engine.placement, lambda value: value.name in wiring.watched, hear))
        self._by_width = {
            width: {name: Rows.joined(each) for name, each in named.items()} for width, named in pieces.items()
        }

    def like(self, expected: Rows) -> dict[str, Rows]:
        return self._by_width.get(expected.width, {})

    def equal_to(self, expected: Rows, allowed: float) -> dict[str, float]:
        """Each with its error. One direction of one row rules out nearly all the others."""
        if not len(expected.telling):
            return {}
        row, reach = expected.telling[-1], allowed * np.linalg.norm(expected.telling, axis=1).max()
        near = (name for name, rows in self.like(expected).items() if _has_row(rows.finite, row, reach))
        errors = {name: expected.error_of(self.like(expected)[name]) for name in near}
        return {name: error for name, error in errors.items() if error <= allowed}


def _has_row(points: np.ndarray, row: np.ndarray, reach: float) -> bool:
    close = points[np.abs(points[:, 0] - row[0]) <= reach]
    return bool(len(close) and (np.abs(close - row) <= reach).all(axis=1).any())
