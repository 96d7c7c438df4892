"""A batch of sequences on its way through a decoder."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.roles import Port, Role
from nbtools.graph.analysis.last_token import find_last_token_gather
from nbtools.runtime.caches.buffers import Moves
from nbtools.runtime.caches.kv_cache import aligned_cache
from nbtools.runtime.caches.static import StaticKVCache
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import check_verified_limits, find_prefill_graph, get_capacity
from nbtools.runtime.role_runner import (
    ENCODER_INPUT,
    ENCODER_MASK,
    LARGEST_POSITION,
    LOGITS,
    LOGITS_TO_KEEP,
    MASK,
    POSITIONS,
    TOKENS,
    ArraysByPort,
    GraphOutputs,
    RoleRunner,
)

__all__ = ["ArraysByPort", "Decoder", "encode", "find_prefill_graph"]

_BRANCH = Port(Role.BRANCH)


class EncoderState(ArraysByPort):
    """All that a decoder can need of its source."""

    outputs: Mapping[str, np.ndarray] = {}
    """Those outputs of the encoder that have no role."""


def encode(engine: Engine, source: np.ndarray, mask: np.ndarray | None = None) -> EncoderState:
    """A monolith takes the source itself, and the encoder of a static cache runs only once there is a slot."""
    bundle, context = (
        engine.bundle,
        EncoderState({ENCODER_INPUT: source, **({} if mask is None else {ENCODER_MASK: mask})}),
    )
    part = bundle.part_with(Role.ENCODER_INPUT)
    check_verified_limits(bundle.spec, rows=len(source), source_length=source.shape[1])
    if bundle.named(part, Role.SLOT):
        get_capacity(bundle).check_source(source.shape[1])
    elif part != bundle.decoder:
        results = RoleRunner(engine, part).run(context)
        context.update(results.ports)
        context.outputs = results.others
    return context


class Decoder:
    """Feeds tokens to the decoder and keeps what it has seen: the keys and values, or the tokens if it has no cache.

    `copies` says that so many rows in a run start alike, as beams do, so that their prompt runs once. `expected` is the
    likely final length, for which a buffer is made. With `last_only`, a step gives only its last token's logits.

    After `last_token_logits`, a row that ends in padding gets the logits of its last real token. With `for_search` it
    gets those of the last position, from which transformers' `generate` goes on.
    """

    def __init__(
        self,
        engine: Engine,
        context: Mapping[Port, np.ndarray] | None = None,
        *,
        copies: int = 1,
        expected: int = 0,
        last_only: bool = False,
        for_search: bool = False,
    ) -> None:
        bundle = engine.bundle
        self._roles = {port.role for port in bundle.ports[bundle.decoder].values()}
        form = StaticKVCache if Role.CACHE_POSITIONS in self._roles else aligned_cache
        self._new_cache = partial(form, engine, find_prefill_graph(bundle), bundle.decoder, expected)
        self._cache, self._spec = self._new_cache(), bundle.spec
        self._rebuilds_after = bundle.spec.length_rules.rebuilds_cache_after if Role.PAST in self._roles else None
        self.may_rebuild = True
        """Switched off during a chunked prefill, in which the model's own `generate` never rebuilds."""
        self._history: ArraysByPort = {}
        """The tokens and positions so far, for as long as a rebuild may need them."""
        self._copies, self._last_only = copies, last_only or Role.LAST_LOGITS in self._roles
        self._for_search, self._prompt_graph = for_search, bundle[find_prefill_graph(bundle)].graph
        self._earlier: ArraysByPort = {}
        self._latest: ArraysByPort = {}
        self._writers = np.zeros((0, 0), np.int64)
        """For each row and position, the row that computed its entry. Rows that agree there hold the same entry."""
        self._encoder_outputs = context.outputs if isinstance(context, EncoderState) else {}
        self.context: ArraysByPort = dict(context or {})
        """What belongs to the source. A row's beams all share it, so it is never reordered."""
        self.length = 0
        self.cross_attentions: list[np.ndarray] = []
        self.outputs: dict[str, np.ndarray] = {}
        """Those outputs of the encoder and of the latest step that have no role, such as one that a surgery exposed."""

    @property
    def cache(self) -> ArraysByPort:
        """The keys and values so far. Set it, together with `length`, before the first step."""
        return self._cache.read(self.length)

    @cache.setter
    def cache(self, entries: ArraysByPort) -> None:
        self._cache.write(entries)

    def step(
        self, tokens: np.ndarray, mask: np.ndarray | None = None, positions: np.ndarray | None = None
    ) -> np.ndarray:
        """The logits for `tokens`, or for the last of them if the graph gives no more. `mask` covers the past too."""
        given = self._latest = self._given(tokens, mask, positions)
        copies = self._copies if self._starts_alike(given) else 1
        given = self._rebuild_if_due(given)
        results = self._run({port: array[::copies] for port, array in given.items()} if copies > 1 else given)
        logits = results.logits[:, -1 if self._last_only else -tokens.shape[1] :]
        results.ports = {port: array for port, array in results.ports.items() if port.role not in LOGITS}
        if copies > 1:
            self._cache.fork(copies, self.length)
            self._writers, logits = (self._writers * copies).repeat(copies, axis=0), logits.repeat(copies, axis=0)
            results.ports = {port: array.repeat(copies, axis=0) for port, array in results.ports.items()}
        self._keep(results)
        return logits

    def advance(self, tokens: np.ndarray) -> np.ndarray:
        """The logits for `tokens`, which follow the latest step's last. More than one a row needs `may_guess`."""
        (rows, count), latest = tokens.shape, self._latest
        mask = np.ones((rows, self.length + count), np.int64)
        mask[:, : self.length] = latest[MASK]
        given = {TOKENS: tokens, MASK: mask, POSITIONS: latest[POSITIONS][:, -1:] + np.arange(1, count + 1)}
        if Role.PAST not in self._roles or self._history:
            return self.step(*given.values())
        self._latest = given
        results = self._run_at_once({**given, **self.context}, last_only=count == 1)
        self._keep(results)
        return results.logits

    def roll_back(self, count: int) -> None:
        """Forget the last tokens of the latest step, but not its first. This needs `may_guess`."""
        if count:
            self.length -= count
            self._writers = self._writers[:, :-count]
            self._latest = {port: array[:, :-count] for port, array in self._latest.items()}

    def reorder(self, rows: np.ndarray) -> None:
        """Continue each row from the one named for it, as beam search asks. Only entries that differ are moved."""
        inherited = self._writers[rows]
        targets, columns = np.nonzero(inherited != self._writers)
        if targets.size:
            self._cache.move(Moves(targets, rows[targets], columns))
        self._writers = inherited
        self._earlier = {port: array[rows] for port, array in self._earlier.items()}
        self._history = {port: array[rows] for port, array in self._history.items()}

    def _rebuild_if_due(self, given: ArraysByPort) -> ArraysByPort:
        """Return `given`, or on the way past the length of a rebuild empty the cache and return the whole sequence."""
        # The tokens behind a cache that was set from outside are not known. `forward` does not rebuild one either.
        if self._rebuilds_after is None or (self.length and not self._history):
            return given
        whole = self._history = _extend(self._history, {port: given[port] for port in (TOKENS, POSITIONS)})
        if given[MASK].shape[1] <= self._rebuilds_after:
            return given
        self._history = {}
        if not (self.length and self.may_rebuild):
            return given
        self._cache, self.length, self._writers = self._new_cache(), 0, np.zeros((0, 0), np.int64)
        return {**given, **whole}

    def _given(self, tokens: np.ndarray, mask: np.ndarray | None, positions: np.ndarray | None) -> ArraysByPort:
        total = self.length + tokens.shape[1]
        positions = np.arange(self.length, total) if positions is None else positions
        given = {TOKENS: tokens, POSITIONS: np.broadcast_to(positions, tokens.shape)}
        if Role.PAST not in self._roles:
            given = self._earlier = _extend(self._earlier, given)
        if Role.MASK not in self._roles and mask is not None and not mask.all():
            raise Error("This decoder takes no mask, so its prompts cannot be padded. Export it without layout=.")
        return {**given, MASK: np.ones((len(tokens), total), np.int64) if mask is None else mask, **self.context}

    def _starts_alike(self, given: ArraysByPort) -> bool:
        if self.length or self._copies == 1 or Role.PAST not in self._roles or len(given[TOKENS]) % self._copies:
            return False
        prompts = (given[port] for port in (TOKENS, MASK, POSITIONS))
        return all(np.array_equal(each[:: self._copies].repeat(self._copies, axis=0), each) for each in prompts)

    def _run(self, given: ArraysByPort) -> GraphOutputs:
        count = given[TOKENS].shape[1]
        if count > 1 and Role.LAST_LOGITS in self._roles and not given[MASK][:, -1].all():
            return self._run_right_padded(given)
        if count == 1 or self._cache.takes_many(self.length):
            return self._run_at_once(given, self._last_only)
        return self._run_in_chunks(given, [1] * count)

    def _run_right_padded(self, given: ArraysByPort) -> GraphOutputs:
        """For a graph that gives the logits of one position, which may not be the one that is wanted."""
        count, takes_many = given[TOKENS].shape[1], self._cache.takes_many(self.length)
        gives_last_real_token = find_last_token_gather(self._prompt_graph) is not None
        if takes_many and gives_last_real_token != self._for_search:
            return self._run_at_once(given, True)
        if Role.PAST not in self._roles:
            raise Error(
                "After last_token_logits, a graph without a KV cache cannot do this for a row that ends in padding. "
                "Pad on the left, or undo that step."
            )
        if self._for_search:
            return self._run_in_chunks(given, [count - 1, 1] if takes_many else [1] * count)
        results = self._run_in_chunks(given, [1] * count)
        last_real = given[MASK][:, -count:].cumsum(axis=1).argmax(axis=1)
        results.ports[Port(Role.LAST_LOGITS)] = np.take_along_axis(results.logits, last_real[:, None, None], axis=1)
        return results

    def _run_in_chunks(self, given: ArraysByPort, sizes: list[int]) -> GraphOutputs:
        steps, start, given = [], 0, self._with_largest_position(given)
        for size in sizes:
            chunk = {port: given[port][:, start : start + size] for port in (TOKENS, POSITIONS)}
            steps.append(self._run_at_once({**given, **chunk, MASK: given[MASK][:, : self.length + size]}, True))
            start += size
        return _in_sequence(steps)

    def _run_at_once(self, given: ArraysByPort, last_only: bool) -> GraphOutputs:
        (rows, total), known = given[MASK].shape, self._writers.shape[1]
        check_verified_limits(self._spec, rows=rows, length=total)
        own = np.arange(rows)[:, None].repeat(total - known, axis=1)
        self._writers = np.concatenate([self._writers, own], axis=1) if known else own
        switches = {_BRANCH: np.array([self.length > 0]), LOGITS_TO_KEEP: np.array([int(last_only)])}
        results = self._cache.run(self._with_largest_position(given) | switches, self.length, self._writers)
        self.length = total
        return results

    def _with_largest_position(self, given: ArraysByPort) -> ArraysByPort:
        if Role.LARGEST_POSITION not in self._roles:
            return given
        return {LARGEST_POSITION: np.array([given[POSITIONS].max()]), **given}

    def _keep(self, results: GraphOutputs) -> None:
        self.cross_attentions, self.outputs = [], {**self._encoder_outputs, **results.others}
        for port in sorted(results.ports, key=lambda port: port.slot):
            if port.role in (Role.CROSS, Role.ENCODED):
                self.context.setdefault(port, results.ports[port])
            elif port.role == Role.CROSS_ATTENTION:
                self.cross_attentions.append(results.ports[port])


def _extend(earlier: ArraysByPort, later: ArraysByPort) -> ArraysByPort:
    return {port: np.concatenate([earlier.get(port, new[:, :0]), new], axis=1) for port, new in later.items()}


def _in_sequence(steps: list[GraphOutputs]) -> GraphOutputs:
    """The results of single tokens, as one pass over all of them would give them."""
    whole, last = steps[0], steps[-1]
    for port in last.ports:
        if axis := 1 if port.role in LOGITS else 2 if port.role == Role.CROSS_ATTENTION else 0:
            whole.ports[port] = np.concatenate([step.ports[port] for step in steps], axis=axis)
    for name, array in last.others.items():
        is_per_token = array.ndim == 3 and array.shape[1] == 1
        whole.others[name] = np.concatenate([step.others[name] for step in steps], axis=1) if is_per_token else array
    return whole
