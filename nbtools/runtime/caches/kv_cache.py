"""The forms of a cache whose rows all have one length: growing, shared and indirect."""

from __future__ import annotations

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of
from nbtools.runtime.caches.buffers import Buffers, Moves
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import get_capacity, takes_one_token
from nbtools.runtime.role_runner import TOKENS, ArraysByPort, GraphOutputs, RoleRunner, as_past, is_stacked

# The kernels' scratch memory grows with the buffer, so a far-off max_length is not allocated at once.
_MOST_SPARE = 512
_LEAST_SPARE = 32


class DynamicKVCache:
    """Each step returns a cache that is longer than the one it was given."""

    def __init__(self, engine: Engine, prompt: str, step: str, expected: int = 0) -> None:
        """`prompt` and `step` are the parts for many tokens and for one. `expected` is the likely final length."""
        self._engine, self._expected = engine, expected
        self._step = RoleRunner(engine, step)
        self._prompt = self._step if prompt == step else RoleRunner(engine, prompt)
        self._has_prompt_graph = not takes_one_token(engine.bundle, prompt)
        self._entries: ArraysByPort = {}

    def takes_many(self, past: int) -> bool:
        """Whether several tokens can be run at once."""
        return self._has_prompt_graph

    def run(self, given: ArraysByPort, past: int, writers: np.ndarray) -> GraphOutputs:
        """`writers` names, for each row and position, the row that computed the entry."""
        results = self._stage(given, past).run({**given, **self._entries})
        presents = [port for port in results.ports if port.role == Role.PRESENT]
        self._entries = {as_past(port): results.ports.pop(port) for port in presents}
        return results

    def fork(self, copies: int, filled: int) -> None:
        """Let `copies` rows in a run go on from each one."""
        self._entries = {
            port: array.repeat(copies, axis=int(is_stacked(port))) for port, array in self._entries.items()
        }

    def move(self, moves: Moves) -> None:
        for port, array in self._entries.items():
            moves.make(array if is_stacked(port) else array[None])

    def read(self, filled: int) -> ArraysByPort:
        return self._entries

    def write(self, entries: ArraysByPort) -> None:
        """Start from a cache that an earlier run, or PyTorch, has filled."""
        ports = self._prompt.inputs(Role.PAST)
        self._entries = {port: fitted(array, dims_of(ports[port]) or []) for port, array in entries.items()}

    def _stage(self, given: ArraysByPort, past: int) -> RoleRunner:
        return self._step if past and given[TOKENS].shape[1] == 1 else self._prompt


class SharedKVCache(DynamicKVCache):
    """Past and present are one buffer, and the graph is told how much of it is filled."""

    _buffers: Buffers
    """Made in the first step, when the number of rows is known."""
    _is_allocated = False

    def run(self, given: ArraysByPort, past: int, writers: np.ndarray) -> GraphOutputs:
        self._reserve(len(writers), writers.shape[1], past)
        sizes = {Port(Role.PAST_LENGTH): np.array([past], np.int32), **self._tables(writers)}
        return self._buffers.run(self._stage(given, past), {**given, **sizes})

    def fork(self, copies: int, filled: int) -> None:
        sources = np.arange(self._buffers.rows).repeat(copies)
        self._buffers = self._buffers.copied(len(sources), self._buffers.capacity, filled, slice(None), sources)

    def move(self, moves: Moves) -> None:
        self._buffers.move(moves)

    def read(self, filled: int) -> ArraysByPort:
        return {port: array[:, :, :filled] for port, array in self._buffers.arrays().items()}

    def _tables(self, writers: np.ndarray) -> ArraysByPort:
        return {}

    def _reserve(self, rows: int, total: int, past: int) -> None:
        if self._is_allocated and total <= self._buffers.capacity:
            return
        room = get_capacity(self._engine.bundle)
        room.check_length(total, "This input")
        spare = min(self._expected - total, _MOST_SPARE) if self._expected >= total else max(_LEAST_SPARE, past)
        capacity = room.length or total + spare
        if self._is_allocated:
            self._buffers = self._buffers.copied(rows, capacity, past, slice(None), slice(None))
        else:
            self._buffers = Buffers(self._prompt.inputs(Role.PAST), rows, capacity, self._engine.runtime_options.device)
            self._is_allocated = True
            fill(self._buffers, self._entries)


class IndirectKVCache(SharedKVCache):
    """A shared buffer whose entries stay where they were written. The kernel follows a table to them."""

    _beams = 1

    def takes_many(self, past: int) -> bool:
        """The kernels follow the table only in a step of one token."""
        return self._has_prompt_graph and self._beams == 1

    def fork(self, copies: int, filled: int) -> None:
        """Only the first beam of each prompt gets its entries, since the table points there."""
        old, self._beams = self._buffers, copies
        self._buffers = old.copied(old.rows * copies, old.capacity, filled, slice(None, None, copies), slice(None))

    def move(self, moves: Moves) -> None:
        if self._beams == 1:
            super().move(moves)

    def _tables(self, writers: np.ndarray) -> ArraysByPort:
        table = np.zeros((len(writers), self._buffers.capacity), np.int32)
        table[:, : writers.shape[1]] = writers % self._beams
        return {
            Port(Role.BEAM_WIDTH): np.array([self._beams], np.int32),
            Port(Role.INDIRECTION): table.reshape(-1, self._beams, self._buffers.capacity),
        }


def aligned_cache(engine: Engine, prompt: str, step: str, expected: int = 0) -> DynamicKVCache:
    roles = {port.role for port in engine.bundle.ports[step].values()}
    form = (
        IndirectKVCache if Role.INDIRECTION in roles else SharedKVCache if Role.PAST_LENGTH in roles else DynamicKVCache
    )
    return form(engine, prompt, step, expected)


def fitted(entry: np.ndarray, dims: list[int | str | None]) -> np.ndarray:
    """A graph without grouped heads wants each of PyTorch's once for every query head that shares it."""
    heads, size = dims[1], dims[3]
    if not isinstance(heads, int) or not isinstance(size, int):
        return entry
    if not entry.shape[1] or heads % entry.shape[1] or entry.shape[3] != size:
        raise Error(f"cache holds an entry of shape {entry.shape}. It needs (batch, {heads}, length, {size}).")
    return entry if heads == entry.shape[1] else entry.repeat(heads // entry.shape[1], axis=1)


def fill(buffers: Buffers, entries: ArraysByPort, first_row: int = 0) -> None:
    arrays = buffers.arrays()
    for port, entry in entries.items():
        arrays[port][first_row : first_row + len(entry), :, : entry.shape[2]] = entry
