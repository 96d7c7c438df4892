"""The shared and indirect layouts, in which past and present are one buffer that the graph writes in place."""

from __future__ import annotations

from functools import partial

import numpy as np

from nbtools.bundle.roles import Port, Role
from nbtools.runtime.caches.buffers import Buffers
from nbtools.runtime.caches.cache import Cache, Moves
from nbtools.runtime.layout import get_capacity
from nbtools.runtime.role_runner import ArraysByPort, Feeds, GraphOutputs

# The kernels' scratch memory grows with the buffer, so a far-off max_length is not allocated at once.
_MAX_SPARE_POSITIONS = 512
_MIN_SPARE_POSITIONS = 32
_PAST_LENGTH = Port(Role.PAST_LENGTH)


class SharedKVCache(Cache):
    """Tells the graph how much of the buffer is filled, and enlarges the buffer when it is full."""

    _buffers: Buffers
    """Allocated in the first step, when the number of rows is known."""
    _is_allocated = False

    def read(self) -> ArraysByPort:
        return self._buffers.read(self._buffers.rows, self.length)

    def _run(self, feeds: Feeds, rows: int, total: int) -> GraphOutputs:
        self._reserve(rows, total)
        feeds = {**feeds, _PAST_LENGTH: np.array([self.length], np.int32), **self._build_beam_inputs()}
        run = partial(self._buffers.run, self._choose_graph(total))
        return self._run_each_row(feeds, run) if self.runs_row_by_row(rows, total) else run(feeds)

    def _reorder(self, rows: np.ndarray, moves: Moves) -> None:
        self._buffers.move(moves)

    def _fork(self, copies: int) -> None:
        sources = np.arange(self._buffers.rows).repeat(copies)
        self._buffers = self._buffers.copy(len(sources), self._buffers.capacity, self.length, sources=sources)

    def _build_beam_inputs(self) -> ArraysByPort:
        return {}

    def _reserve(self, rows: int, total: int) -> None:
        if self._is_allocated and total <= self._buffers.capacity:
            return
        limits = get_capacity(self._engine.bundle)
        limits.check_length(total, "This input")
        if self._expected_length >= total:
            spare = min(self._expected_length - total, _MAX_SPARE_POSITIONS)
        else:
            spare = max(_MIN_SPARE_POSITIONS, self.length)
        capacity = limits.length or total + spare
        if self._is_allocated:
            self._buffers = self._buffers.copy(rows, capacity, self.length)
        else:
            self._buffers = Buffers(self._engine, self._prefill.inputs(Role.PAST), rows, capacity)
            self._buffers.write(self._arrays)
            self._is_allocated = True


class IndirectKVCache(SharedKVCache):
    """A shared buffer whose entries stay in the row where they were written. The kernel finds them through a table."""

    _beams = 1

    @property
    def accepts_many_tokens(self) -> bool:
        """The kernels follow the table only in a step of one token."""
        return self._has_prefill_graph and self._beams == 1

    def _reorder(self, rows: np.ndarray, moves: Moves) -> None:
        if self._beams == 1:
            super()._reorder(rows, moves)

    def _fork(self, copies: int) -> None:
        """Copy each prompt's entries only to its first beam, since the table points there."""
        old = self._buffers
        self._buffers = old.copy(old.rows * copies, old.capacity, self.length, targets=slice(None, None, copies))
        self._beams = copies

    def _build_beam_inputs(self) -> ArraysByPort:
        rows, total = self._writers.shape
        table = np.zeros((rows, self._buffers.capacity), np.int32)
        table[:, :total] = self._writers % self._beams
        return {
            Port(Role.BEAM_WIDTH): np.array([self._beams], np.int32),
            Port(Role.INDIRECTION): table.reshape(-1, self._beams, self._buffers.capacity),
        }
