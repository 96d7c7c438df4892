"""The interface through which the decoder runs, reorders, forks and rolls back its state, whatever the layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.roles import Role
from nbtools.bundle.state import StateKind, StateSpec
from nbtools.graph.values import dims_of
from nbtools.runtime.chunks import Chunk, JoinedOutputs, plan_chunks
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import takes_one_token
from nbtools.runtime.role_runner import MASK, ArraysByPort, Feeds, GraphOutputs, RoleRunner


@dataclass(frozen=True)
class Moves:
    """The cache entries that a reordering changes: the row of each, the row it is copied from, its position."""

    targets: np.ndarray
    sources: np.ndarray
    positions: np.ndarray

    def apply(self, arrays: np.ndarray, state: StateSpec) -> None:
        """Copy the entries in place. The first axis of `arrays` goes over states that have the axes of `state`."""
        arrays[:, *state.index(self.targets, self.positions)] = arrays[:, *state.index(self.sources, self.positions)]


class Cache(ABC):
    """The state of one batch of sequences, and the graphs that update it.

    The public methods keep the books that all layouts need. A subclass stores the arrays.

    Attributes:
        length: The number of positions that the state covers.
    """

    def __init__(self, engine: Engine, prefill: str, step: str, expected_length: int = 0) -> None:
        """`prefill` and `step` name the graphs for many tokens and for one. `expected_length` sizes any buffers."""
        self.length = 0
        self._engine = engine
        self._expected_length = expected_length
        self._states = engine.bundle.states
        self._step = RoleRunner(engine, step)
        self._prefill = self._step if prefill == step else RoleRunner(engine, prefill)
        self._has_prefill_graph = not takes_one_token(engine.bundle, prefill)
        self._arrays: ArraysByPort = {}
        """The state as plain arrays. A layout with buffers copies them in before its first step."""
        self._writers = np.zeros((0, 0), np.int64)
        """For each row and position, the row that computed its entry. Rows that agree there hold the same entry."""

    @property
    def accepts_many_tokens(self) -> bool:
        """Whether the next run may have more than one token per row."""
        return self._has_prefill_graph

    def runs_row_by_row(self, rows: int, total: int) -> bool:
        """Whether a step up to `total` positions has to run each row alone, as `GroupQueryAttention` demands."""
        if rows == 1 or not self.length or total == self.length + 1:
            return False
        return any(node.op_type == "GroupQueryAttention" for node in self._prefill.graph)

    def run(self, feeds: Feeds) -> GraphOutputs:
        """Run one step and keep the new state. The mask in `feeds` covers the cached positions and the new ones.

        A long step runs in chunks.
        """
        if not (chunks := self._plan_chunks(feeds)):
            return self._run_at_once(feeds)
        joined = JoinedOutputs(self._engine.bundle, feeds)
        joined.check_size(feeds[MASK].shape[1], self._engine.runtime_options.device)
        self._reserve(*feeds[MASK].shape)
        for chunk in chunks:
            progress.report(f"prefilling token {chunk.start:,} of {chunks[-1].end:,}")
            joined.add(chunk, self._run_at_once(chunk.select_feeds(feeds)))
            if chunk.extra_tokens:
                self.roll_back(chunk.extra_tokens)
        return joined.outputs

    def reorder(self, rows: np.ndarray) -> None:
        """Continue each row `i` from row `rows[i]`, as beam search does. Only entries that differ are copied."""
        inherited = self._writers[rows]
        targets, positions = np.nonzero(inherited != self._writers)
        if targets.size:
            self._reorder(rows, Moves(targets, rows[targets], positions))
        self._writers = inherited

    def fork(self, copies: int) -> None:
        """Repeat each row `copies` times, once per beam."""
        self._fork(copies)
        self._writers = (self._writers * copies).repeat(copies, axis=0)

    def roll_back(self, count: int) -> None:
        """Forget the last `count` positions. In a buffer, the next step writes over them."""
        for state in self._states.values():
            if state.sequence_axis is None:
                raise Error(
                    f"The {state.kind} state of layer {state.layer} has no sequence axis, so it cannot be rolled "
                    "back. Generate without speculative decoding."
                )
        self.length -= count
        self._writers = self._writers[:, : self.length]

    def write(self, arrays: ArraysByPort, length: int) -> None:
        """Start from the state of `length` positions that an earlier run or PyTorch left. Call it before any step."""
        inputs = self._prefill.inputs(Role.PAST)
        self.length = length
        self._arrays = {
            port: _repeat_heads(array, dims_of(inputs[port]) or [])
            if self._states[port].kind == StateKind.KV
            else array
            for port, array in arrays.items()
        }

    @abstractmethod
    def read(self) -> ArraysByPort:
        """Return the state after the latest step, without the cross-attention cache."""

    @abstractmethod
    def _run(self, feeds: Feeds, rows: int, total: int) -> GraphOutputs:
        """Run the positions from `self.length` up to `total`."""

    @abstractmethod
    def _reorder(self, rows: np.ndarray, moves: Moves) -> None: ...

    @abstractmethod
    def _fork(self, copies: int) -> None: ...

    def _reserve(self, rows: int, total: int) -> None:  # noqa: B027
        """Make sure that any buffers hold `total` positions."""

    def _plan_chunks(self, feeds: Feeds) -> list[Chunk]:
        return plan_chunks(self._engine.bundle, feeds) if self._engine.runs_in_chunks else []

    def _run_at_once(self, feeds: Feeds) -> GraphOutputs:
        rows, total = feeds[MASK].shape
        known = self._writers.shape[1]
        new_writers = np.arange(rows)[:, None].repeat(total - known, axis=1)
        self._writers = np.concatenate([self._writers, new_writers], axis=1) if known else new_writers
        outputs = self._run(feeds, rows, total)
        self.length = total
        return outputs

    def _run_each_row(self, feeds: Feeds, run: Callable[[Feeds, slice], GraphOutputs]) -> GraphOutputs:
        """Call `run` with the feeds of each row and its slice of the batch, and join the outputs."""
        runs = []
        for row in (slice(index, index + 1) for index in range(len(feeds[MASK]))):
            # Switches and lengths have one axis, and hold for all rows.
            runs.append(run({key: array[row] if array.ndim > 1 else array for key, array in feeds.items()}, row))
        ports = {port: np.concatenate([each.ports[port] for each in runs]) for port in runs[0].ports}
        return GraphOutputs(ports, {name: _join_rows([each.others[name] for each in runs]) for name in runs[0].others})

    def _choose_graph(self, total: int) -> RoleRunner:
        return self._step if self.length and total == self.length + 1 else self._prefill


def _join_rows(arrays: list[np.ndarray]) -> np.ndarray:
    """Join an exposed value's rows. One that has no batch axis is the same for all."""
    return np.concatenate(arrays) if arrays[0].shape[:1] == (1,) else arrays[0]


def _repeat_heads(array: np.ndarray, dims: list[int | str | None]) -> np.ndarray:
    """Repeat PyTorch's grouped keys or values for a graph that stores them once per query head."""
    heads, head_size = dims[1], dims[3]
    if not isinstance(heads, int) or not isinstance(head_size, int):
        return array
    if not array.shape[1] or heads % array.shape[1] or array.shape[3] != head_size:
        raise Error(f"cache holds an entry of shape {array.shape}. It needs (batch, {heads}, length, {head_size}).")
    return array if heads == array.shape[1] else array.repeat(heads // array.shape[1], axis=1)
