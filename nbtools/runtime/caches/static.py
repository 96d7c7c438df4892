"""The static layout: a fixed number of rows, or slots, each of which holds a sequence at its own position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbtools.bundle.roles import Port, Role
from nbtools.runtime.caches.buffers import Buffers
from nbtools.runtime.caches.cache import Cache, Moves
from nbtools.runtime.caches.dynamic import DynamicStateCache
from nbtools.runtime.chunks import Chunk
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
    Feeds,
    GraphOutputs,
    RoleRunner,
)

PLACES = Port(Role.CACHE_POSITIONS)


class Slots:
    """The buffers of `rows` sequences. If there are more of them than the graph has slots, a step runs in chunks."""

    def __init__(self, engine: Engine, rows: int) -> None:
        bundle = engine.bundle
        self._engine = engine
        self._rows = rows
        self._capacity = get_capacity(bundle)
        self._slots = self._capacity.slots or 1
        self._max_length = self._capacity.length or 1
        self._step = RoleRunner(engine, bundle.decoder)
        self.buffers = Buffers(engine, self._step.inputs(Role.PAST, Role.CROSS), self._round_up(rows), self._max_length)
        self._encoder_mask = np.ones((rows, self._capacity.source_length or 0), np.int64)
        has_encoder = bundle.text_spec.encoder_input is not None
        self._encoder = RoleRunner(engine, bundle.part_with(Role.ENCODER_INPUT)) if has_encoder else None

    def encode(self, row: int, encoder_input: np.ndarray, mask: np.ndarray | None) -> GraphOutputs:
        """Encode one input, which has no batch axis, and write its cross-attention cache into `row`."""
        assert self._encoder is not None
        feeds = {ENCODER_INPUT: encoder_input[None], Port(Role.SLOT): np.array([row % self._slots])}
        # An input of fixed length may come with a mask that only the model's own generation loop reads.
        mask = mask if self._capacity.source_length else None
        if mask is not None:
            self._capacity.check_source(len(encoder_input))
            feeds[ENCODER_INPUT] = _pad(encoder_input, self._encoder_mask.shape[1])[None]
            self._encoder_mask[row] = _pad(mask, self._encoder_mask.shape[1])
            feeds[ENCODER_MASK] = self._encoder_mask[row][None]
        outputs = self.buffers.run(self._encoder, feeds, self._chunk_from(row - row % self._slots))
        if mask is not None:
            outputs.ports[ENCODED] = outputs.ports[ENCODED][:, : len(encoder_input)]
        return outputs

    def prefill(self, first_row: int, feeds: Feeds) -> GraphOutputs:
        """Run whole prompts in the prefill graph, whose cache is dynamic, and copy it to the rows from `first_row`."""
        part = find_prefill_graph(self._engine.bundle)
        cache = DynamicStateCache(self._engine, part, part)
        outputs = cache.run(feeds)
        self.buffers.write(cache.read(), first_row)
        return outputs

    def step(self, feeds: Feeds) -> GraphOutputs:
        """Run one token for every row. `feeds` holds each row's position in the cache."""
        mask = np.ones((self._rows, self._max_length), np.int64)
        if MASK in feeds:
            mask[:, : feeds[MASK].shape[1]] = feeds[MASK]
        by_row = {port: feeds[port] for port in (TOKENS, POSITIONS, PLACES)}
        by_row |= {MASK: mask, ENCODER_MASK: self._encoder_mask}
        for_all = {LARGEST_POSITION: feeds[LARGEST_POSITION]} if LARGEST_POSITION in feeds else {}
        outputs = []
        for chunk in map(self._chunk_from, range(0, self._rows, self._slots)):
            # Spare slots repeat the last row, so that every row attends to some key.
            rows = np.arange(chunk.start, chunk.stop).clip(max=self._rows - 1)
            selected = {port: array[rows] for port, array in by_row.items()}
            outputs.append(self.buffers.run(self._step, selected | for_all, chunk))
        return _join_chunks(outputs, self._slots, self._rows)

    def fork(self, copies: int, length: int) -> None:
        """Repeat each row `copies` times. `length` positions of each are filled."""
        sources = np.arange(self._rows).repeat(copies)
        self._rows = len(sources)
        self._encoder_mask = self._encoder_mask[sources]
        allocated = self._round_up(self._rows)
        self.buffers = self.buffers.copy(allocated, self._max_length, length, slice(self._rows), sources)

    def _chunk_from(self, first_row: int) -> slice:
        return slice(first_row, first_row + self._slots)

    def _round_up(self, rows: int) -> int:
        return -(-rows // self._slots) * self._slots


class StaticKVCache(Cache):
    """Uses the slots for a batch whose rows are all at the same position, as in `generate`."""

    _slots: Slots
    """Allocated in the first step, when the number of rows is known."""
    _rows = 0

    @property
    def accepts_many_tokens(self) -> bool:
        return self._has_prefill_graph and self.length == 0

    def read(self) -> ArraysByPort:
        return self._slots.buffers.read(self._rows, self.length)

    def _plan_chunks(self, feeds: Feeds) -> list[Chunk]:
        """The prefill graph has a cache of its own, which runs the chunks."""
        return []

    def _run(self, feeds: Feeds, rows: int, total: int) -> GraphOutputs:
        get_capacity(self._engine.bundle).check_length(total, "This input")
        encoded = GraphOutputs({}, {}) if self._rows else self._allocate_and_encode(feeds, rows)
        if self.accepts_many_tokens:
            return self._slots.prefill(0, feeds)
        outputs = self._slots.step({**feeds, PLACES: np.full(self._rows, self.length)})
        return GraphOutputs(encoded.ports | outputs.ports, encoded.others | outputs.others)

    def _reorder(self, rows: np.ndarray, moves: Moves) -> None:
        self._slots.buffers.move(moves)

    def _fork(self, copies: int) -> None:
        self._rows *= copies
        self._slots.fork(copies, self.length)

    def _allocate_and_encode(self, feeds: Feeds, rows: int) -> GraphOutputs:
        self._rows = rows
        self._slots = Slots(self._engine, rows)
        self._slots.buffers.write(self._arrays)
        if ENCODER_INPUT not in feeds:
            return GraphOutputs({}, {})
        masks = feeds.get(ENCODER_MASK, [None] * rows)
        outputs = [self._slots.encode(row, feeds[ENCODER_INPUT][row], masks[row]) for row in range(rows)]
        return _join_chunks(outputs, 1, rows)


def _join_chunks(chunks: Sequence[GraphOutputs], rows_per_chunk: int, rows: int) -> GraphOutputs:
    """Concatenate the outputs of several runs along the batch, and drop the spare slots."""

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        # An exposed value need not have the batch on its first axis, and is then left as the first chunk gave it.
        if arrays[0].shape[:1] != (rows_per_chunk,):
            return arrays[0]
        return (np.concatenate(arrays) if len(arrays) > 1 else arrays[0])[:rows]

    ports = {port: join([chunk.ports[port] for chunk in chunks]) for port in chunks[0].ports}
    return GraphOutputs(ports, {name: join([chunk.others[name] for chunk in chunks]) for name in chunks[0].others})


def _pad(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, [(0, length - len(array)), *[(0, 0)] * (array.ndim - 1)])
