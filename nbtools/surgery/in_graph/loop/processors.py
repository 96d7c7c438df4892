"""transformers' logits processors, in its order. Scores are (rows, vocabulary), and sequences (rows, length)."""

from __future__ import annotations

import math

from nbtools.surgery.builder import Symbol, branch, constant, op, section
from nbtools.surgery.in_graph.loop.ports import Knobs
from nbtools.surgery.in_graph.tensors import column, counting, cut, every, filled, is_among, size


class Processors:
    """Make it before the loop, since what stays the same from step to step is worked out here."""

    @section("settings")
    def __init__(self, knobs: Knobs, prompt_mask: Symbol, vocab_size: int) -> None:
        self._knobs = knobs
        self._vocabulary = counting(constant(vocab_size))
        self._width = size(prompt_mask, 1)
        self._padding = column(op.ArgMax(prompt_mask, axis=1, keepdims=0))
        least_new, first = knobs["min_new_tokens"], knobs["forced_bos_token_id"]
        self._least = op.Where(least_new < 0, knobs["min_length"], least_new + self._width)
        # The tokens that are suppressed at the beginning wait for a forced first one.
        self._beginning = op.Where((first >= 0) & (self._width < 2), self._width + 1, self._width)
        self._bans = {
            name: op.Where(self._marked(knobs[name]), -math.inf, 0.0)
            for name in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
        }
        self._only_first = op.Where(op.Equal(self._vocabulary, first), 0.0, -math.inf)
        self._only_last = op.Where(self._marked(knobs["forced_eos_token_id"]), 0.0, -math.inf)

    def __call__(self, scores: Symbol, sequences: Symbol) -> Symbol:
        length = size(sequences, 1)
        scores = self._penalised(scores, sequences, length)
        scores = _without_repeated_ngrams(scores, sequences, length, self._knobs["no_repeat_ngram_size"])
        with section("min_length"):
            scores = scores + op.Where(length < self._least, self._bans["eos_token_id"], 0.0)
        scores = self._forced(scores, length)
        with section("suppress_tokens"):
            at_first = op.Where(op.Equal(length, self._beginning), self._bans["begin_suppress_tokens"], 0.0)
            return scores + (self._bans["suppress_tokens"] + at_first)

    def _marked(self, tokens: Symbol) -> Symbol:
        """A flag for each token of the vocabulary. An id beyond it, which some configs have, goes to a spare place."""
        spare = size(self._vocabulary, 0)
        places = op.Concat(op.Where(tokens < 0, spare, op.Min(tokens, spare)), column(spare), axis=0)
        return cut(op.ScatterElements(filled(False, spare + 1), places, op.Expand(True, op.Shape(places))), 0, spare)

    @section("repetition_penalty")
    def _penalised(self, scores: Symbol, sequences: Symbol, length: Symbol) -> Symbol:
        penalty = self._knobs["repetition_penalty"]
        # Padding on the left does not count. The last token stands in for it, since a token is penalised only once.
        seen = op.Where(counting(length) < self._padding, cut(sequences, -1), sequences)
        own = op.GatherElements(scores, seen, axis=1)
        return op.ScatterElements(scores, seen, op.Where(own < 0, own * penalty, own / penalty), axis=1)

    @section("forced_tokens")
    def _forced(self, scores: Symbol, length: Symbol) -> Symbol:
        knobs = self._knobs
        is_first = op.Equal(length, 1) & (knobs["forced_bos_token_id"] >= 0)
        has_last = op.Size(knobs["forced_eos_token_id"]) > 0
        is_last = op.Equal(length - self._width + 1, knobs["max_new_tokens"]) & has_last
        return branch(
            is_first | is_last,
            lambda: op.Expand(op.Where(is_last, self._only_last, self._only_first), op.Shape(scores)),
            scores,
        )


@section("no_repeat_ngram_size")
def _without_repeated_ngrams(scores: Symbol, sequences: Symbol, length: Symbol, ngram: Symbol) -> Symbol:
    def blocked() -> Symbol:
        starts, offsets = length - ngram + 1, counting(ngram)
        earlier = op.Gather(sequences, column(counting(starts)) + offsets, axis=1)
        # The n-gram that the next token would complete. Its last place is still open, and matches anything.
        coming = op.Gather(sequences, op.Unsqueeze(op.Min(starts + offsets, length - 1), [0]), axis=1)
        repeats = every(op.Equal(earlier, coming) | op.Equal(offsets, ngram - 1), -1)
        bans = op.Where(repeats, -math.inf, 0.0)
        return op.ScatterElements(scores, cut(sequences, ngram - 1), bans, axis=1, reduction="add")

    return branch((ngram > 0) & (length >= ngram), blocked, scores)


@section("output_scores")
def recorded(scores: Symbol, knobs: Knobs) -> Symbol:
    """A step's entry in the output `scores`. It is empty unless asked for, since all steps together are large."""
    return cut(scores, 0, op.Where(knobs["output_scores"], size(scores, 1), 0))


def is_end(tokens: Symbol, knobs: Knobs) -> Symbol:
    return is_among(tokens, knobs["eos_token_id"])
