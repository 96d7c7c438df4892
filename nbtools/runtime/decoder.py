"""The decoder, which takes a batch of sequences through the prefill and the decode steps of any generating model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.roles import Port, Role
from nbtools.graph.analysis.generation_nodes import find_last_token_gather
from nbtools.runtime.caches import CACHES
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import check_verified_limits, find_prefill_graph, get_capacity
from nbtools.runtime.media import Embedder, EncodedMedia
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

__all__ = ["ArraysByPort", "Decoder", "EncoderState", "encode"]

_BRANCH = Port(Role.BRANCH)


class EncoderState(ArraysByPort):
    """All that a decoder may need from the encoder: its input and mask, its output and the cross-attention cache."""

    outputs: Mapping[str, np.ndarray] = {}
    """Those outputs of the encoder that have no role."""
    media: EncodedMedia | None = None
    """The images or audio in a multimodal decoder's prompt."""


def encode(engine: Engine, source: np.ndarray, mask: np.ndarray | None = None) -> EncoderState:
    """Run the encoder on its input `source`.

    Nothing runs yet if encoder and decoder are one graph, or if the encoder writes into a slot of a static cache.
    """
    bundle = engine.bundle
    state = EncoderState({ENCODER_INPUT: source})
    if mask is not None:
        state[ENCODER_MASK] = mask
    part = bundle.part_with(Role.ENCODER_INPUT)
    check_verified_limits(bundle.spec, rows=len(source), source_length=source.shape[1])
    if bundle.named(part, Role.SLOT):
        get_capacity(bundle).check_source(source.shape[1])
    elif part != bundle.decoder:
        outputs = RoleRunner(engine, part).run(state)
        state.update(outputs.ports)
        state.outputs = outputs.others
    return state


class Decoder:
    """Feeds the decoder's graphs and keeps their state. For graphs that have no cache, it keeps the tokens instead.

    Args:
        engine: The graphs.
        context: What `encode` returned, for a model with an encoder.
        copies: How many consecutive rows have the same prompt, as beams do. That prompt then runs only once.
        expected: The likely final length, for which buffers are allocated.
        last_only: Whether a step returns only the logits of its last token.
        for_search: After `last_token_logits`, a row that ends in padding gets the logits of its last real token. With
            this it gets those of the last position, from which transformers' `generate` continues.

    Attributes:
        context: The encoder's state. All beams of a prompt share it, so it is never reordered.
        cross_attentions: The latest step's cross-attention weights, by layer, if the graph returns them.
        outputs: The outputs of the encoder and of the latest step that have no role, such as an exposed value.
        may_rebuild: Whether the cache is rebuilt at `TextSpec.rebuilds_cache_after`. It is switched off during a
            chunked prefill, in which the model's own `generate` never does so.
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
        prefill, step = find_prefill_graph(bundle), bundle.decoder
        self.context: ArraysByPort = dict(context or {})
        self.cross_attentions: list[np.ndarray] = []
        self.outputs: dict[str, np.ndarray] = {}
        self.may_rebuild = True
        self._engine = engine
        self._spec = bundle.spec
        self._roles = {port.role for port in bundle.ports[step].values()}
        self._prefill_graph = bundle[prefill].graph
        self._create_cache = partial(CACHES[bundle.cache.layout], engine, prefill, step, expected)
        self._cache = self._create_cache()
        self._rebuilds_after = bundle.spec.length_rules.rebuilds_cache_after if Role.PAST in self._roles else None
        self._copies = copies
        self._last_only = last_only or Role.LAST_LOGITS in self._roles
        self._for_search = for_search
        self._encoder_outputs = context.outputs if isinstance(context, EncoderState) else {}
        self._expected = expected
        media = self._media = context.media if isinstance(context, EncoderState) else None
        self._embedder = (
            Embedder(engine, media) if any(bundle.named(part, Role.EMBEDDINGS) for part in bundle) else None
        )
        self._history: ArraysByPort = {}
        """The tokens and positions so far, for as long as a rebuild may need them."""
        self._uncached: ArraysByPort = {}
        """The tokens and positions so far, for a graph without a cache."""
        self._latest: ArraysByPort = {}
        """The inputs of the latest step."""

    @property
    def length(self) -> int:
        """The number of positions that have run."""
        return self._cache.length

    @property
    def cache(self) -> ArraysByPort:
        """The state after the latest step, without the cross-attention cache."""
        return self._cache.read()

    @property
    def mask(self) -> np.ndarray:
        """The attention mask of the positions that have run."""
        return self._latest[MASK]

    def copy_to(self, engine: Engine) -> Decoder:
        """Return a decoder that goes on from here on other graphs with the same state, such as quantized ones."""
        context = EncoderState(self.context)
        context.media = self._media
        other = Decoder(engine, context, expected=self._expected, last_only=True, for_search=self._for_search)
        other.resume(self.cache, self.length)
        other._latest = self._latest
        return other

    def resume(self, cache: ArraysByPort, length: int) -> None:
        """Start from the state of `length` positions that an earlier run left. Call it before the first step."""
        self._cache.write(cache, length)

    def step(
        self, tokens: np.ndarray, mask: np.ndarray | None = None, positions: np.ndarray | None = None
    ) -> np.ndarray:
        """Run `tokens` and return their logits, or only the last one's. `mask` covers the cached positions too."""
        feeds = self._latest = self._build_feeds(tokens, mask, positions)
        copies = self._copies if self._has_repeated_prompts(feeds) else 1
        feeds = self._rebuild_if_due(feeds)
        outputs = self._run({port: array[::copies] for port, array in feeds.items()} if copies > 1 else feeds)
        logits = outputs.logits[:, -1 if self._last_only else -tokens.shape[1] :]
        outputs.ports = {port: array for port, array in outputs.ports.items() if port.role not in LOGITS}
        if copies > 1:
            self._cache.fork(copies)
            logits = logits.repeat(copies, axis=0)
            outputs.ports = {port: array.repeat(copies, axis=0) for port, array in outputs.ports.items()}
        self._keep_outputs(outputs)
        return logits

    def step_by_name(
        self, inputs: Mapping[str, np.ndarray], shape: tuple[int, int], mask: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Run a decoder that reads something other than token ids, such as spectrogram frames or audio codes.

        Args:
            inputs: The inputs that have no role, by name.
            shape: The number of rows and of new positions in them.
            mask: The attention mask of the cached and the new positions. By default, all ones.

        Returns:
            The outputs that have no role, by name.
        """
        rows, count = shape
        mask = np.ones((rows, self.length + count), np.int64) if mask is None else mask
        feeds: dict[Port | str, np.ndarray] = {MASK: mask}
        feeds.update((*inputs.items(), *self.context.items()))
        outputs = self._cache.run(feeds)
        self._engine.observe_step(None, self.length - count, self.length, self.length)
        self._keep_outputs(outputs)
        return outputs.others

    def advance(self, tokens: np.ndarray, last_only: bool = False) -> np.ndarray:
        """Run `tokens` right after the latest step, extending its mask and positions, and return their logits.

        This is the fast path of a search. With `last_only`, only the last position of the result counts. Without it,
        more than one token per row needs a bundle for which `find_speculation_obstacle` finds nothing.
        """
        rows, count = tokens.shape
        mask = np.ones((rows, self.length + count), np.int64)
        mask[:, : self.length] = self._latest[MASK]
        positions = self._latest[POSITIONS][:, -1:] + np.arange(1, count + 1)
        if Role.PAST not in self._roles or self._history or (count > 1 and not self._cache.accepts_many_tokens):
            return self.step(tokens, mask, positions)
        self._latest = {TOKENS: tokens, MASK: mask, POSITIONS: positions}
        outputs = self._run_at_once({**self._latest, **self.context}, last_only or count == 1)
        self._keep_outputs(outputs)
        return outputs.logits

    def roll_back(self, count: int) -> None:
        """Forget the last `count` tokens that `advance` has run, such as rejected draft tokens."""
        if count:
            self._cache.roll_back(count)
            self._latest = {MASK: self.mask[:, :-count], POSITIONS: self._latest[POSITIONS][:, -1:] - count}
            self._uncached = {port: array[:, :-count] for port, array in self._uncached.items()}
            self._history = {port: array[:, :-count] for port, array in self._history.items()}

    def reorder(self, rows: np.ndarray) -> None:
        """Continue each row `i` from row `rows[i]`, as beam search does."""
        self._cache.reorder(rows)
        self._engine.observe_reorder(rows)
        self._uncached = {port: array[rows] for port, array in self._uncached.items()}
        self._history = {port: array[rows] for port, array in self._history.items()}

    def _rebuild_if_due(self, feeds: ArraysByPort) -> ArraysByPort:
        """Return `feeds`. In the step that passes the rebuild length, empty the cache and return the whole sequence."""
        # The tokens behind a cache that was passed in are not known. PyTorch's `forward` does not rebuild one either.
        if self._rebuilds_after is None or (self.length and not self._history):
            return feeds
        whole = self._history = _extend(self._history, {port: feeds[port] for port in (TOKENS, POSITIONS)})
        if feeds[MASK].shape[1] <= self._rebuilds_after:
            return feeds
        self._history = {}
        if not (self.length and self.may_rebuild):
            return feeds
        self._cache = self._create_cache()
        return {**feeds, **whole}

    def _build_feeds(self, tokens: np.ndarray, mask: np.ndarray | None, positions: np.ndarray | None) -> ArraysByPort:
        total = self.length + tokens.shape[1]
        positions = np.arange(self.length, total) if positions is None else positions
        feeds = {TOKENS: tokens, POSITIONS: np.broadcast_to(positions, tokens.shape)}
        if Role.PAST not in self._roles:
            feeds = self._uncached = _extend(self._uncached, feeds)
        if Role.MASK not in self._roles and mask is not None and not mask.all():
            raise Error("This decoder takes no mask, so its prompts cannot be padded. Export it without layout=.")
        return {**feeds, MASK: np.ones((len(tokens), total), np.int64) if mask is None else mask, **self.context}

    def _has_repeated_prompts(self, feeds: ArraysByPort) -> bool:
        """Whether this is the first step, and each prompt is really there `copies` times."""
        if self.length or self._copies == 1 or Role.PAST not in self._roles or len(feeds[TOKENS]) % self._copies:
            return False
        prompts = (feeds[port] for port in (TOKENS, MASK, POSITIONS))
        return all(np.array_equal(each[:: self._copies].repeat(self._copies, axis=0), each) for each in prompts)

    def _run(self, feeds: ArraysByPort) -> GraphOutputs:
        count = feeds[TOKENS].shape[1]
        if count > 1 and Role.LAST_LOGITS in self._roles and not feeds[MASK][:, -1].all():
            return self._run_right_padded(feeds)
        if count == 1 or self._cache.accepts_many_tokens:
            return self._run_at_once(feeds, self._last_only)
        return self._run_in_chunks(feeds, [1] * count)

    def _run_right_padded(self, feeds: ArraysByPort) -> GraphOutputs:
        """Run a graph that returns the logits of one position, which under padding may not be the one wanted."""
        count = feeds[TOKENS].shape[1]
        accepts_many = self._cache.accepts_many_tokens
        gives_last_real_token = find_last_token_gather(self._prefill_graph) is not None
        if accepts_many and gives_last_real_token != self._for_search:
            return self._run_at_once(feeds, True)
        if Role.PAST not in self._roles:
            raise Error(
                "After last_token_logits, a graph without a KV cache cannot do this for a row that ends in padding. "
                "Pad on the left, or undo that step."
            )
        if self._for_search:
            return self._run_in_chunks(feeds, [count - 1, 1] if accepts_many else [1] * count)
        outputs = self._run_in_chunks(feeds, [1] * count)
        last_real = feeds[MASK][:, -count:].cumsum(axis=1).argmax(axis=1)
        outputs.ports[Port(Role.LAST_LOGITS)] = np.take_along_axis(outputs.logits, last_real[:, None, None], axis=1)
        return outputs

    def _run_in_chunks(self, feeds: ArraysByPort, sizes: list[int]) -> GraphOutputs:
        feeds = self._with_largest_position(feeds)
        steps, start = [], 0
        for size in sizes:
            chunk = {port: feeds[port][:, start : start + size] for port in (TOKENS, POSITIONS)}
            steps.append(self._run_at_once({**feeds, **chunk, MASK: feeds[MASK][:, : self.length + size]}, True))
            start += size
        return _join_steps(steps)

    def _run_at_once(self, feeds: ArraysByPort, last_only: bool) -> GraphOutputs:
        rows, total = feeds[MASK].shape
        check_verified_limits(self._spec, rows=rows, length=total)
        switches = {_BRANCH: np.array([self.length > 0]), LOGITS_TO_KEEP: np.array([int(last_only)])}
        if self._spec.length_rules.rope_changes_after and self._cache.runs_row_by_row(rows, total):
            return self._run_rows_with_common_rope(feeds | switches)
        return self._run_graphs(self._with_largest_position(feeds) | switches)

    def _run_graphs(self, feeds: ArraysByPort) -> GraphOutputs:
        past_length = self.length
        outputs = self._cache.run(self._embedder.embed(feeds) if self._embedder else feeds)
        self._engine.observe_step(feeds[TOKENS], past_length, self.length, self._latest[MASK].shape[1])
        return outputs

    def _run_rows_with_common_rope(self, feeds: ArraysByPort) -> GraphOutputs:
        """Run rows one by one, each with the RoPE frequencies of the whole batch, which its largest position sets.

        Each row's last token carries that position, as no earlier token sees it. Then all rows run it again, together.
        """
        positions, is_real = feeds[POSITIONS].copy(), feeds[MASK][:, -1] != 0
        last_positions, largest = positions[:, -1:].copy(), positions.max()
        positions[:, -1] = largest
        outputs = self._run_graphs({**feeds, POSITIONS: positions})
        self._cache.roll_back(1)
        if last_positions.max() < largest:
            last_positions[~is_real] = largest
        last = self._run_graphs({**feeds, TOKENS: feeds[TOKENS][:, -1:], POSITIONS: last_positions})
        redone = is_real if find_last_token_gather(self._prefill_graph) else slice(None)
        outputs.logits[redone, -1] = last.logits[redone, -1]
        for name, array in last.others.items():
            if array.ndim == 3 and array.shape[:2] == (len(positions), 1):
                outputs.others[name][:, -1] = array[:, 0]
        return outputs

    def _with_largest_position(self, feeds: ArraysByPort) -> ArraysByPort:
        if Role.LARGEST_POSITION not in self._roles:
            return feeds
        return {LARGEST_POSITION: np.array([feeds[POSITIONS].max()]), **feeds}

    def _keep_outputs(self, outputs: GraphOutputs) -> None:
        self.cross_attentions = []
        self.outputs = {**self._encoder_outputs, **outputs.others}
        for port in sorted(outputs.ports, key=lambda port: port.slot):
            if port.role in (Role.CROSS, Role.ENCODED):
                self.context.setdefault(port, outputs.ports[port])
            elif port.role == Role.CROSS_ATTENTION:
                self.cross_attentions.append(outputs.ports[port])


def _extend(earlier: ArraysByPort, later: ArraysByPort) -> ArraysByPort:
    return {port: np.concatenate([earlier.get(port, new[:, :0]), new], axis=1) for port, new in later.items()}


def _join_steps(steps: list[GraphOutputs]) -> GraphOutputs:
    """Join the outputs of single tokens into what one pass over all of them would return."""
    whole, last = steps[0], steps[-1]
    for port in last.ports:
        if axis := 1 if port.role in LOGITS else 2 if port.role == Role.CROSS_ATTENTION else 0:
            whole.ports[port] = np.concatenate([step.ports[port] for step in steps], axis=axis)
    for name, array in last.others.items():
        is_per_token = array.ndim == 3 and array.shape[1] == 1
        whole.others[name] = np.concatenate([step.others[name] for step in steps], axis=1) if is_per_token else array
    return whole
