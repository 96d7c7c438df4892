"""A static cache: a fixed number of rows, each of which holds a sequence at its own position."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of
from nbtools.runtime.caches.buffers import Buffers, Moves
from nbtools.runtime.caches.kv_cache import DynamicKVCache, aligned_cache, fill, fitted
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import find_prefill_graph, get_capacity
from nbtools.runtime.role_runner import (
    ENCODED,
    ENCODER_INPUT,
    ENCODER_MASK,
    LARGEST_POSITION,
    MASK,
    POSITIONS,
    TOKENS,
    ArraysByPort,
    GraphOutputs,
    RoleRunner,
)

PLACES = Port(Role.CACHE_POSITIONS)


class Slots:
    """`rows` sequences. If they are more than the graph has slots, they run in several turns."""

    def __init__(self, engine: Engine, rows: int) -> None:
        self._engine, self._room = engine, get_capacity(engine.bundle)
        self._width, self._length = self._room.slots or 1, self._room.length or 1
        self._step = RoleRunner(engine, engine.bundle.decoder)
        self._rows = rows
        ports = self._step.inputs(Role.PAST, Role.CROSS)
        self.buffers = Buffers(ports, self._rounded(rows), self._length, engine.runtime_options.device)
        self._source_mask = np.ones((rows, self._room.source_length or 0), np.int64)
        has_source = engine.bundle.text_spec.encoder_input
        self._encoder = RoleRunner(engine, engine.bundle.part_with(Role.ENCODER_INPUT)) if has_source else None

    def encode(self, row: int, source: np.ndarray, mask: np.ndarray | None) -> GraphOutputs:
        """The encoder writes the cross cache for one `source`, which has no batch axis, into `row`."""
        assert self._encoder is not None
        given = {ENCODER_INPUT: source[None], Port(Role.SLOT): np.array([row % self._width])}
        # Whisper has a mask for its own loop, which its encoder does not take.
        mask = mask if self._room.source_length else None
        if mask is not None:
            self._room.check_source(len(source))
            given[ENCODER_INPUT] = _padded(source, self._source_mask.shape[1])[None]
            self._source_mask[row] = _padded(mask, self._source_mask.shape[1])
            given[ENCODER_MASK] = self._source_mask[row][None]
        results = self.buffers.run(self._encoder, given, self._turn(row - row % self._width))
        if mask is not None:
            results.ports[ENCODED] = results.ports[ENCODED][:, : len(source)]
        return results

    def prefill(self, first_row: int, given: ArraysByPort) -> GraphOutputs:
        """Run whole prompts in the prompt graph, and put their entries into the rows from `first_row` on."""
        part, shape = find_prefill_graph(self._engine.bundle), given[TOKENS].shape
        cache = aligned_cache(self._engine, part, part, expected=shape[1])
        results = cache.run(given, 0, np.zeros(shape, np.int64))
        fill(self.buffers, cache.read(shape[1]), first_row)
        return results

    def step(self, given: ArraysByPort) -> GraphOutputs:
        """One token for every row. `given` holds each row's place in the cache."""
        mask = np.ones((self._rows, self._length), np.int64)
        if MASK in given:
            mask[:, : given[MASK].shape[1]] = given[MASK]
        feeds = {port: given[port] for port in (TOKENS, POSITIONS, PLACES)} | {
            MASK: mask,
            ENCODER_MASK: self._source_mask,
        }
        largest = {LARGEST_POSITION: given[LARGEST_POSITION]} if LARGEST_POSITION in given else {}
        turns = []
        for turn in map(self._turn, range(0, self._rows, self._width)):
            # Spare slots repeat the last row, so that every row sees a key.
            picks = np.arange(turn.start, turn.stop).clip(max=self._rows - 1)
            picked = {port: array[picks] for port, array in feeds.items()}
            turns.append(self.buffers.run(self._step, picked | largest, turn))
        return joined(turns, lambda arrays: _rows_of(arrays, self._width, self._rows))

    def fork(self, copies: int, filled: int) -> None:
        sources = np.arange(self._rows).repeat(copies)
        self._rows, self._source_mask = len(sources), self._source_mask[sources]
        self.buffers = self.buffers.copied(self._rounded(self._rows), self._length, filled, slice(self._rows), sources)

    def _turn(self, first_row: int) -> slice:
        return slice(first_row, first_row + self._width)

    def _rounded(self, rows: int) -> int:
        return -(-rows // self._width) * self._width


class StaticKVCache(DynamicKVCache):
    """Slots for a batch whose rows all stand at one position, as in `generate`."""

    _slots: Slots
    """Made in the first step, when the number of rows is known."""
    _rows = 0

    def takes_many(self, past: int) -> bool:
        return self._has_prompt_graph and past == 0

    def run(self, given: ArraysByPort, past: int, writers: np.ndarray) -> GraphOutputs:
        get_capacity(self._engine.bundle).check_length(writers.shape[1], "This input")
        encoded = GraphOutputs({}, {}) if self._rows else self._start(given)
        if self.takes_many(past):
            return self._slots.prefill(0, given)
        results = self._slots.step({**given, PLACES: np.full(self._rows, past)})
        return GraphOutputs(encoded.ports | results.ports, encoded.others | results.others)

    def fork(self, copies: int, filled: int) -> None:
        self._rows *= copies
        self._slots.fork(copies, filled)

    def move(self, moves: Moves) -> None:
        self._slots.buffers.move(moves)

    def read(self, filled: int) -> ArraysByPort:
        arrays = self._slots.buffers.arrays()
        return {port: array[: self._rows, :, :filled] for port, array in arrays.items() if port.role == Role.PAST}

    def _start(self, given: ArraysByPort) -> GraphOutputs:
        self._rows = len(given[TOKENS])
        self._slots = Slots(self._engine, self._rows)
        ports = self._step.inputs(Role.PAST)
        fill(
            self._slots.buffers,
            {port: fitted(each, dims_of(ports[port]) or []) for port, each in self._entries.items()},
        )
        if ENCODER_INPUT not in given:
            return GraphOutputs({}, {})
        masks = given.get(ENCODER_MASK, [None] * self._rows)
        return joined(
            [self._slots.encode(row, given[ENCODER_INPUT][row], masks[row]) for row in range(self._rows)], _stacked
        )


def joined(pieces: Sequence[GraphOutputs], join: Callable[[list[np.ndarray]], np.ndarray]) -> GraphOutputs:
    ports = {port: join([piece.ports[port] for piece in pieces]) for port in pieces[0].ports}
    return GraphOutputs(ports, {name: join([piece.others[name] for piece in pieces]) for name in pieces[0].others})


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    return _rows_of(arrays, 1, len(arrays))


def _rows_of(arrays: list[np.ndarray], width: int, rows: int) -> np.ndarray:
    """An exposed value need not have the rows on its first axis, and is then left as the first turn gave it."""
    if arrays[0].shape[:1] != (width,):
        return arrays[0]
    return (np.concatenate(arrays) if len(arrays) > 1 else arrays[0])[:rows]


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, [(0, length - len(array)), *[(0, 0)] * (array.ndim - 1)])
