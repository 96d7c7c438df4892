"""Chunked prefill: where a long prompt is cut, what each chunk is fed, and how the chunks' outputs are joined.

Attention holds a score for each pair of a new token and a key. With a bounded number of new tokens in a pass, memory
grows with the prompt's length and not with its square.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nbtools.base.memory import check_memory
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.graph.analysis.generation_nodes import find_last_token_gather
from nbtools.graph.values import dims_of
from nbtools.runtime.layout import find_prefill_graph
from nbtools.runtime.memory import LOGIT_BYTES, peak_bytes
from nbtools.runtime.role_runner import LOGITS, LOGITS_TO_KEEP, MASK, POSITIONS, TOKENS, Feeds, GraphOutputs

CHUNK_SIZE = 512
"""The tokens of each row in a chunk. Up to twice as many run at once, so parity still tries one long pass."""

_TOKEN_TYPES = Port(Role.TOKEN_TYPES)
_FOR_NEW_TOKENS = (TOKENS, POSITIONS, Port(Role.LAYER_EMBEDDINGS))
_FOR_ALL_TOKENS = (MASK, _TOKEN_TYPES)


@dataclass(frozen=True)
class Chunk:
    """The new tokens from `start` up to `end`.

    Attributes:
        largest_position: Set if RoPE takes its frequencies from the largest position of a pass. The chunk then runs
            with one more token at this position, which none of its own sees and which is rolled back.
    """

    start: int
    end: int
    largest_position: int | None = None

    @property
    def extra_tokens(self) -> int:
        return int(self.largest_position is not None)

    def select_feeds(self, feeds: Feeds) -> Feeds:
        """Cut this chunk's inputs out of those of the whole pass."""
        past, end = feeds[MASK].shape[1] - feeds[TOKENS].shape[1], self.end + self.extra_tokens
        own = {port: feeds[port][:, self.start : end] for port in _FOR_NEW_TOKENS if port in feeds}
        own |= {port: feeds[port][:, : past + end] for port in _FOR_ALL_TOKENS if port in feeds}
        if self.largest_position is not None:
            own[POSITIONS] = own[POSITIONS].copy()
            own[POSITIONS][:, -1] = self.largest_position
        return {**feeds, **own}


def count_tokens_at_once(bundle: Bundle, count: int) -> int:
    """Return how many of `count` new tokens in a row usually share a pass."""
    return CHUNK_SIZE if count > 2 * CHUNK_SIZE and _supports_chunks(bundle) else count


def estimate_pass_bytes(
    bundle: Bundle, part: str, rows: int, new: int, total: int, source: tuple[int, ...] = ()
) -> int:
    """Estimate the peak memory of a pass over the last `new` of `total` tokens. `source` is the encoder's shape."""
    shapes: dict[Role, tuple[int, ...]] = {Role.TOKENS: (rows, new), Role.MASK: (rows, total)}
    shapes |= {Role.ENCODER_INPUT: source, Role.ENCODER_MASK: source[:2]}
    named = {name: shapes[port.role] for name, port in bundle.named(part, *shapes).items()}
    for name, port in bundle.named(part, Role.PAST).items():
        if (state := bundle.states.get(port)) and state.sequence_axis is not None:
            # Of the axes before the sequence, the estimate reads only the batch. The graph has the others.
            named[name] = (rows,) * state.sequence_axis + (total - new,)
    return peak_bytes(bundle[part].graph, named)


def plan_chunks(bundle: Bundle, feeds: Feeds) -> list[Chunk]:
    """Cut a pass into chunks that give its results. There are none if it is short, or has to run at once."""
    count = feeds[TOKENS].shape[1] if TOKENS in feeds else 0
    if count_tokens_at_once(bundle, count) == count:
        return []
    # The tokens of one image may all see each other.
    is_media = feeds[_TOKEN_TYPES][:, -count:] != 0 if _TOKEN_TYPES in feeds else np.zeros((1, count), bool)
    possible_starts = 1 + np.flatnonzero(~(is_media[:, :-1] & is_media[:, 1:]).any(axis=0))
    starts = [0]
    for start in possible_starts.tolist():
        if start - starts[-1] >= CHUNK_SIZE:
            starts.append(start)
    if (threshold := bundle.text_spec.rope_changes_after) is None:
        return [Chunk(*bounds) for bounds in pairwise([*starts, count])]
    takes_positions = bundle.named(find_prefill_graph(bundle), Role.POSITIONS, Role.POSITION_AXES)
    largest = int(feeds[POSITIONS].max()) if takes_positions else feeds[MASK].shape[1] - 1
    if largest < threshold:
        return [Chunk(*bounds) for bounds in pairwise([*starts, count])]
    # The last token runs alone, since only then can all rows share their pass, and with it the largest position.
    last = count - 1
    ends_with_largest = takes_positions and feeds[POSITIONS][:, last].max() == largest
    if not (ends_with_largest and last in possible_starts and bundle.cache.is_attention_only):
        return []
    return [*(Chunk(*bounds, largest) for bounds in pairwise(sorted({*starts, last}))), Chunk(last, count)]


def _supports_chunks(bundle: Bundle) -> bool:
    """Whether this is a causal decoder with a cache, whose further outputs, if any, have one entry for each token."""
    part = find_prefill_graph(bundle)
    graph, ports = bundle[part].graph, bundle.ports[part]
    if bundle.text_spec.encoder_input or not bundle.named(part, Role.PAST):
        return False
    tokens = next(dims_of(value) or [] for value in graph.inputs if ports.get(value.name or "") == TOKENS)
    others = [dims_of(value) or [] for value in graph.outputs if value.name not in ports]
    return all(dims[:2] == tokens[:2] and all(isinstance(size, int) for size in dims[2:]) for dims in others)


class JoinedOutputs:
    """Collects the outputs of the chunks into what one pass on `feeds` would return.

    Where only the last token's logits are wanted, it keeps no others.
    """

    def __init__(self, bundle: Bundle, feeds: Feeds) -> None:
        part = find_prefill_graph(bundle)
        self.outputs = GraphOutputs({}, {})
        self._bundle = bundle
        self._mask = feeds[MASK][:, -feeds[TOKENS].shape[1] :]
        (self._logits_port,) = bundle.named(part, *LOGITS).values()
        self._last_only = self._logits_port.role == Role.LAST_LOGITS or bool(np.any(feeds.get(LOGITS_TO_KEEP)))
        self._skips_padding = find_last_token_gather(bundle[part].graph) is not None

    def check_size(self, total: int, device: str) -> None:
        """Refuse before the first chunk if the last, on `total` positions, would not fit beside all the logits."""
        bundle, (rows, count) = self._bundle, self._mask.shape
        needed = rows * (1 if self._last_only else count) * bundle.text_spec.vocab_size * LOGIT_BYTES
        if device == "cpu":
            needed += estimate_pass_bytes(bundle, find_prefill_graph(bundle), rows, CHUNK_SIZE, total)
        check_memory(needed, f"A pass on tokens of shape {rows, count}", "Pass fewer rows at a time, or shorter ones.")

    def add(self, chunk: Chunk, outputs: GraphOutputs) -> None:
        logits = self.outputs.ports.get(self._logits_port)
        if not self._last_only:
            logits = self._place(logits, chunk, outputs.logits)
        elif logits is None or not self._skips_padding:
            logits = outputs.logits[:, -1:].copy()
        else:
            has_a_token = self._mask[:, chunk.start : chunk.end].any(axis=1)
            logits[has_a_token] = outputs.logits[has_a_token]
        self.outputs.ports[self._logits_port] = logits
        for name, array in outputs.others.items():
            self.outputs.others[name] = self._place(self.outputs.others.get(name), chunk, array)

    def _place(self, whole: np.ndarray | None, chunk: Chunk, piece: np.ndarray) -> np.ndarray:
        whole = np.empty((*self._mask.shape, *piece.shape[2:]), piece.dtype) if whole is None else whole
        whole[:, chunk.start : chunk.end] = piece[:, : chunk.end - chunk.start]
        return whole
