"""The dynamic layout, in which each step takes the state as inputs and returns the new one as outputs."""

from __future__ import annotations

import numpy as np

from nbtools.bundle.roles import Role
from nbtools.runtime.caches.cache import Cache, Moves
from nbtools.runtime.role_runner import ArraysByPort, Feeds, GraphOutputs, as_past


class DynamicStateCache(Cache):
    """Holds any kind of state as plain arrays. A KV cache gets longer with each step."""

    def read(self) -> ArraysByPort:
        return self._arrays

    def roll_back(self, count: int) -> None:
        super().roll_back(count)
        kept = slice(self.length)
        self._arrays = {port: array[self._states[port].index(positions=kept)] for port, array in self._arrays.items()}

    def _run(self, feeds: Feeds, rows: int, total: int) -> GraphOutputs:
        graph, feeds = self._choose_graph(total), {**feeds, **self._arrays}
        if self.runs_row_by_row(rows, total):
            outputs = self._run_each_row(feeds, lambda row_feeds, _: graph.run(row_feeds))
        else:
            outputs = graph.run(feeds, new_positions=total - self.length)
        presents = [port for port in outputs.ports if port.role == Role.PRESENT]
        self._arrays = {as_past(port): outputs.ports.pop(port) for port in presents}
        return outputs

    def _reorder(self, rows: np.ndarray, moves: Moves) -> None:
        for port, array in self._arrays.items():
            state = self._states[port]
            if state.sequence_axis is None:
                self._arrays[port] = array.take(rows, state.batch_axis)
            else:
                moves.apply(array[None], state)

    def _fork(self, copies: int) -> None:
        self._arrays = {
            port: array.repeat(copies, self._states[port].batch_axis) for port, array in self._arrays.items()
        }
