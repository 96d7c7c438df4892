"""transformers' logits processors as ONNX nodes, in its order.

Scores have the shape (rows, vocabulary), and sequences (rows, length).
"""

from __future__ import annotations

import math

from nbtools.surgery.builder import Symbol, branch, constant, op, section
from nbtools.surgery.in_graph.hooks import SettingInputs
from nbtools.surgery.in_graph.tensors import add_last_axis, arange, full, reduce_all, size, slice_axis


class InGraphLogitsProcessors:
    """Applies the penalties, bans and forced tokens. Create it outside the loop, which precomputes its masks once."""

    @section("settings")
    def __init__(self, settings: SettingInputs, prompt_mask: Symbol, vocab_size: int) -> None:
        self._settings = settings
        self._vocabulary = arange(constant(vocab_size))
        self._prompt_length = length = size(prompt_mask, 1)
        self._left_padding = add_last_axis(op.ArgMax(prompt_mask, axis=1, keepdims=0))
        min_new_tokens = settings["min_new_tokens"]
        self._min_length = op.Where(min_new_tokens < 0, settings["min_length"], min_new_tokens + length)
        # `begin_suppress_tokens` applies one step later if the first token is forced.
        forced_bos = settings["forced_bos_token_id"]
        self._begin_index = op.Where((forced_bos >= 0) & (length < 2), length + 1, length)
        self._bans = {
            name: op.Where(self._mark_tokens(settings[name]), -math.inf, 0.0)
            for name in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
        }
        self._forced_bos_scores = op.Where(op.Equal(self._vocabulary, forced_bos), 0.0, -math.inf)
        self._forced_eos_scores = op.Where(self._mark_tokens(settings["forced_eos_token_id"]), 0.0, -math.inf)

    def __call__(self, scores: Symbol, sequences: Symbol) -> Symbol:
        length = size(sequences, 1)
        scores = self._apply_repetition_penalty(scores, sequences, length)
        scores = _ban_repeated_ngrams(scores, sequences, length, self._settings["no_repeat_ngram_size"])
        with section("min_length"):
            scores = scores + op.Where(length < self._min_length, self._bans["eos_token_id"], 0.0)
        scores = self._force_tokens(scores, length)
        with section("suppress_tokens"):
            begin_bans = op.Where(op.Equal(length, self._begin_index), self._bans["begin_suppress_tokens"], 0.0)
            return scores + (self._bans["suppress_tokens"] + begin_bans)

    def _mark_tokens(self, token_ids: Symbol) -> Symbol:
        """Build a boolean mask over the vocabulary that is true at `token_ids`."""
        # Some configs name ids outside the vocabulary. Those go to a spare last entry, which is then cut off.
        spare = size(self._vocabulary, 0)
        indices = op.Concat(op.Where(token_ids < 0, spare, op.Min(token_ids, spare)), add_last_axis(spare), axis=0)
        marks = op.ScatterElements(full(False, spare + 1), indices, op.Expand(True, op.Shape(indices)))
        return slice_axis(marks, 0, spare)

    @section("repetition_penalty")
    def _apply_repetition_penalty(self, scores: Symbol, sequences: Symbol, length: Symbol) -> Symbol:
        penalty = self._settings["repetition_penalty"]
        # Padding on the left does not count. The last token stands in for it, since a token is penalised only once.
        seen = op.Where(arange(length) < self._left_padding, slice_axis(sequences, -1), sequences)
        before = op.GatherElements(scores, seen, axis=1)
        return op.ScatterElements(scores, seen, op.Where(before < 0, before * penalty, before / penalty), axis=1)

    @section("forced_tokens")
    def _force_tokens(self, scores: Symbol, length: Symbol) -> Symbol:
        settings = self._settings
        forces_bos = op.Equal(length, 1) & (settings["forced_bos_token_id"] >= 0)
        has_forced_eos = op.Size(settings["forced_eos_token_id"]) > 0
        forces_eos = op.Equal(length - self._prompt_length + 1, settings["max_new_tokens"]) & has_forced_eos
        return branch(
            forces_bos | forces_eos,
            lambda: op.Expand(op.Where(forces_eos, self._forced_eos_scores, self._forced_bos_scores), op.Shape(scores)),
            scores,
        )


@section("no_repeat_ngram_size")
def _ban_repeated_ngrams(scores: Symbol, sequences: Symbol, length: Symbol, ngram_size: Symbol) -> Symbol:
    def ban() -> Symbol:
        ngram_count = length - ngram_size + 1
        offsets = arange(ngram_size)
        earlier = op.Gather(sequences, add_last_axis(arange(ngram_count)) + offsets, axis=1)
        # The n-gram that the next token would complete. Its last token is still unknown, and matches anything.
        current = op.Gather(sequences, op.Unsqueeze(op.Min(ngram_count + offsets, length - 1), [0]), axis=1)
        repeats = reduce_all(op.Equal(earlier, current) | op.Equal(offsets, ngram_size - 1), -1)
        bans = op.Where(repeats, -math.inf, 0.0)
        return op.ScatterElements(scores, slice_axis(sequences, ngram_size - 1), bans, axis=1, reduction="add")

    return branch((ngram_size > 0) & (length >= ngram_size), ban, scores)
