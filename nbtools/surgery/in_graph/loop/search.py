"""Greedy search, sampling and beam search as an ONNX `Loop`. They find and rank the same sequences as transformers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nbtools.surgery.builder import DOUBLE, FLOAT, INT64, Symbol, branch, loop, op, section
from nbtools.surgery.in_graph.decoder import InlinedDecoder, LoopState
from nbtools.surgery.in_graph.hooks import LoopInputs, SettingInputs
from nbtools.surgery.in_graph.loop.inputs import EARLY_STOPPING
from nbtools.surgery.in_graph.loop.logits_processors import InGraphLogitsProcessors
from nbtools.surgery.in_graph.loop.sampling import InGraphRng, sample_tokens, sample_without_replacement, warp_scores
from nbtools.surgery.in_graph.tensors import (
    add_last_axis,
    append,
    arange,
    first_or,
    full,
    isin,
    reduce_all,
    reduce_any,
    repeat_row_indices,
    reshape,
    size,
    slice_axis,
    topk,
)

# transformers' score for a beam that is ruled out. It is finite, so that it still ranks above a banned token.
_EXCLUDED_SCORE = -1e9
_NO_PARENT = -1


def build_greedy_search(decoder: InlinedDecoder, inputs: LoopInputs, vocab_size: int) -> dict[str, Symbol]:
    """Build the loop of greedy search or sampling, which runs until every row has finished. Return its outputs."""
    prompt, mask, settings = inputs.prompt, inputs.prompt_mask, inputs.settings
    if "num_return_sequences" in settings:
        rows = repeat_row_indices(size(prompt, 0), settings["num_return_sequences"])
        decoder = decoder.select_rows(rows)
        prompt, mask = op.Gather(prompt, rows), op.Gather(mask, rows)
    process_logits = InGraphLogitsProcessors(settings, mask, vocab_size)
    pad_token = choose_pad_token(settings)
    rng = InGraphRng(settings["seed"]) if "seed" in settings else None

    def build_step(step: Symbol, state: LoopState) -> tuple[Symbol, LoopState, Symbol]:
        logits, decoder_state = decoder.step(state, step)
        scores = process_logits(logits, state["so_far"])
        if rng is not None:
            scores = warp_scores(scores, settings, min_tokens_to_keep=1)
        token_ids = op.Where(state["is_open"], _choose_tokens(scores, settings, rng, step), pad_token)
        is_unfinished = state["is_open"] & ~isin(token_ids, settings["eos_token_id"])
        next_state = {
            "so_far": append(state["so_far"], token_ids),
            "is_open": is_unfinished,
            **decoder.build_next_state(decoder_state, token_ids),
        }
        return reduce_any(is_unfinished), next_state, _record_scores(scores, settings)

    first = {"so_far": prompt, "is_open": full(True, size(prompt, 0)), **decoder.build_prefill_state(prompt, mask)}
    last, scores = loop(settings["max_new_tokens"], first, build_step)
    return {"sequences": last["so_far"], "scores": scores}


def choose_pad_token(settings: SettingInputs) -> Symbol:
    """Choose `pad_token_id` or, if there is none, the first end token."""
    return op.Where(settings["pad_token_id"] < 0, first_or(settings["eos_token_id"], -1), settings["pad_token_id"])


def _choose_tokens(scores: Symbol, settings: SettingInputs, rng: InGraphRng | None, step: Symbol) -> Symbol:
    best = op.ArgMax(scores, axis=1, keepdims=0)
    return best if rng is None else branch(settings["do_sample"], lambda: sample_tokens(scores, rng, step), best)


@section("output_scores")
def _record_scores(scores: Symbol, settings: SettingInputs) -> Symbol:
    """Build a step's entry in the output `scores`. It is empty unless asked for, since all steps together are large."""
    return slice_axis(scores, 0, op.Where(settings["output_scores"], size(scores, 1), 0))


@dataclass(frozen=True)
class _BeamTensors:
    """A set of beam hypotheses. Each tensor has the shape (batch, beams, ...).

    Attributes:
        tokens: The prompt and the new tokens.
        scores: The sum of the log-probabilities. For a finished beam it includes the length penalty.
        parents: For each new token, the row that it extended. This becomes `beam_indices`.
    """

    tokens: Symbol
    scores: Symbol
    parents: Symbol

    @classmethod
    def from_state(cls, state: LoopState, prefix: str) -> _BeamTensors:
        return cls(*(state[f"{prefix}_{name}"] for name in ("tokens", "scores", "parents")))

    def to_state(self, prefix: str) -> LoopState:
        return {f"{prefix}_{name}": value for name, value in vars(self).items()}

    def map(self, function: Callable[[Symbol], Symbol]) -> _BeamTensors:
        return _BeamTensors(*map(function, vars(self).values()))

    def gather(self, beam_indices: Symbol) -> _BeamTensors:
        indices = add_last_axis(beam_indices)
        return self.map(lambda value: op.GatherND(value, indices, batch_dims=1))

    def concat(self, other: _BeamTensors) -> _BeamTensors:
        return _BeamTensors(*(op.Concat(value, getattr(other, name), axis=1) for name, value in vars(self).items()))


class BeamSearchBuilder:
    """Builds the loop of beam search, with or without sampling.

    Each step extends the running beams to more candidates than there are beams. The candidates that end compete with
    the finished beams, and the best of the others keep running.
    """

    @section("settings")
    def __init__(self, decoder: InlinedDecoder, inputs: LoopInputs, vocab_size: int) -> None:
        self._settings = settings = inputs.settings
        self._inputs = inputs
        self._vocab_size = vocab_size
        self._batch_size = size(inputs.prompt, 0)
        self._num_beams = settings["num_beams"]
        self._prompt_rows = repeat_row_indices(self._batch_size, self._num_beams)
        self._decoder = decoder.select_rows(self._prompt_rows)
        prompt_mask = op.Gather(inputs.prompt_mask, self._prompt_rows)
        self._process_logits = InGraphLogitsProcessors(settings, prompt_mask, vocab_size)
        self._rng = InGraphRng(settings["seed"]) if "seed" in settings else None
        # Enough that `num_beams` candidates keep running even if every beam is extended by every end token.
        self._candidates_per_beam = op.Max(op.Size(settings["eos_token_id"]) + 1, 2)
        self._stops_early = op.Equal(settings["early_stopping"], EARLY_STOPPING[True])
        # transformers' beam search treats a pad token of 0 as unset.
        pad_token = choose_pad_token(settings)
        has_eos = op.Size(settings["eos_token_id"]) > 0
        self._pad_token = op.Where(has_eos & (pad_token > 0), pad_token, first_or(settings["eos_token_id"], -1))

    def build(self) -> dict[str, Symbol]:
        """Add the loop to the current graph, and return its outputs by name."""
        last, scores = loop(self._settings["max_new_tokens"], self._build_first_state(), self._build_step)
        return {**self._build_outputs(_BeamTensors.from_state(last, "finished")), "scores": scores}

    @section("first_step")
    def _build_first_state(self) -> LoopState:
        batch_size, num_beams = self._batch_size, self._num_beams
        prompt, mask = self._inputs.prompt, self._inputs.prompt_mask
        tokens = reshape(op.Gather(prompt, self._prompt_rows), batch_size, num_beams, -1)
        parents = full(_NO_PARENT, batch_size, num_beams, 0)
        excluded = full(_EXCLUDED_SCORE, batch_size, num_beams)
        # The beams start out alike, so only the first may branch.
        running = _BeamTensors(tokens, op.Where(arange(num_beams) < 1, 0.0, excluded), parents)
        # For the same reason each prompt is prefilled once, unless the encoder's outputs are already repeated per beam.
        decoder_rows = self._prompt_rows
        if self._decoder.encoder_values:
            prompt, mask = op.Gather(prompt, decoder_rows), op.Gather(mask, decoder_rows)
            decoder_rows = arange(batch_size * num_beams)
        return {
            **running.to_state("running"),
            **_BeamTensors(tokens, excluded, parents).to_state("finished"),
            "is_finished": full(False, batch_size, num_beams),
            "can_improve": full(True, batch_size),
            "decoder_rows": decoder_rows,
            **self._decoder.build_prefill_state(prompt, mask),
        }

    def _build_step(self, step: Symbol, state: LoopState) -> tuple[Symbol, LoopState, Symbol]:
        logits, decoder_state = self._decoder.step(state, step)
        running = _BeamTensors.from_state(state, "running")
        scores = op.Gather(op.LogSoftmax(logits), state["decoder_rows"])
        scores = self._process_logits(scores, op.Flatten(running.tokens, axis=2))
        if self._rng is not None:
            scores = warp_scores(scores, self._settings, min_tokens_to_keep=self._candidates_per_beam)
        candidates = self._extend_beams(running, scores, step)
        keep_going, next_state = self._build_next_state(state, decoder_state, candidates, step + 1)
        return keep_going, next_state, _record_scores(scores, self._settings)

    @section("next_step")
    def _build_next_state(
        self, state: LoopState, decoder_state: LoopState, candidates: _BeamTensors, new_tokens: Symbol
    ) -> tuple[Symbol, LoopState]:
        """Split `candidates` into running and finished beams. Return whether the search continues, and its state."""
        with section("candidates"):
            is_eos = isin(_take_last(candidates.tokens), self._settings["eos_token_id"])
            has_ended = is_eos | (new_tokens >= self._settings["max_new_tokens"])
        running = self._select_running(candidates, has_ended)
        finished, is_finished = self._update_finished(state, candidates, has_ended, new_tokens)
        can_improve = state["can_improve"] & self._can_improve(running, finished, is_finished, new_tokens)
        parents = op.Gather(state["decoder_rows"], reshape(_take_last(running.parents), -1))
        next_state = {
            **running.to_state("running"),
            **finished.to_state("finished"),
            "is_finished": is_finished,
            "can_improve": can_improve,
            "decoder_rows": arange(self._batch_size * self._num_beams),
            **self._decoder.build_next_state(decoder_state, reshape(_take_last(running.tokens), -1), parents),
        }
        keep_going = reduce_any(can_improve) & ~(reduce_all(is_finished) & self._stops_early) & ~reduce_all(has_ended)
        return keep_going, next_state

    @section("candidates")
    def _extend_beams(self, running: _BeamTensors, scores: Symbol, step: Symbol) -> _BeamTensors:
        """Choose the best, or sampled, one-token extensions of each prompt's running beams."""
        totals = reshape(scores + reshape(running.scores, -1, 1), self._batch_size, -1)
        count = self._candidates_per_beam * self._num_beams
        _, indices = topk(totals, count)
        if (rng := self._rng) is not None:
            do_sample = self._settings["do_sample"]
            indices = branch(do_sample, lambda: sample_without_replacement(totals, count, rng, step), indices)
        beams = indices / self._vocab_size
        rows = beams + add_last_axis(arange(self._batch_size) * self._num_beams)
        extended = running.gather(beams)
        tokens = append(extended.tokens, indices % self._vocab_size)
        return _BeamTensors(tokens, op.GatherElements(totals, indices, axis=1), append(extended.parents, rows))

    @section("running_beams")
    def _select_running(self, candidates: _BeamTensors, has_ended: Symbol) -> _BeamTensors:
        scores = _exclude(has_ended, candidates.scores)
        _, best = topk(scores, self._num_beams)
        return _BeamTensors(candidates.tokens, scores, candidates.parents).gather(best)

    @section("finished_beams")
    def _update_finished(
        self, state: LoopState, candidates: _BeamTensors, has_ended: Symbol, new_tokens: Symbol
    ) -> tuple[_BeamTensors, Symbol]:
        """Keep the best of the finished beams and the candidates that end. Also return which slots are filled."""
        # Only the first `num_beams` candidates may finish. The others are spares for the running beams.
        finishes = has_ended & (arange(size(has_ended, 1)) < self._num_beams)
        scores = self._apply_length_penalty(candidates.scores, new_tokens)
        is_full = reduce_all(state["is_finished"], 1) & self._stops_early
        for is_excluded in (add_last_axis(is_full), add_last_axis(~state["can_improve"]), ~finishes):
            scores = _exclude(is_excluded, scores)
        earlier = _BeamTensors.from_state(state, "finished")
        padded = _BeamTensors(
            append(earlier.tokens, self._pad_token), earlier.scores, append(earlier.parents, _NO_PARENT)
        )
        merged = padded.concat(_BeamTensors(candidates.tokens, scores, candidates.parents))
        _, best = topk(merged.scores, self._num_beams)
        return merged.gather(best), op.GatherElements(op.Concat(state["is_finished"], finishes, axis=1), best, axis=1)

    @section("early_stopping")
    def _can_improve(
        self, running: _BeamTensors, finished: _BeamTensors, is_finished: Symbol, new_tokens: Symbol
    ) -> Symbol:
        """Test for each prompt whether its best running beam could still beat its worst finished one."""
        settings = self._settings
        looks_ahead = op.Equal(settings["early_stopping"], EARLY_STOPPING["never"]) & (settings["length_penalty"] > 0)
        best_possible = self._apply_length_penalty(
            slice_axis(running.scores, 0, 1), op.Where(looks_ahead, settings["max_new_tokens"], new_tokens)
        )
        worst_finished = op.Where(is_finished, op.ReduceMin(finished.scores, [1]), _EXCLUDED_SCORE)
        return reduce_any(best_possible > worst_finished, 1)

    def _apply_length_penalty(self, scores: Symbol, new_tokens: Symbol) -> Symbol:
        return scores / (new_tokens.to(DOUBLE) ** self._settings["length_penalty"].to(DOUBLE)).to(FLOAT)

    @section("results")
    def _build_outputs(self, finished: _BeamTensors) -> dict[str, Symbol]:
        """Flatten the best `num_return_sequences` beams of each prompt into rows, cut to the longest of them."""
        best = finished.map(lambda value: slice_axis(value, 0, self._settings["num_return_sequences"], axis=1))
        tokens, parents = op.Flatten(best.tokens, axis=2), op.Flatten(best.parents, axis=2)
        new_tokens = op.ReduceMax(op.ReduceSum((parents >= 0).to(INT64), [1]), keepdims=0)
        return {
            "sequences": slice_axis(tokens, 0, size(self._inputs.prompt, 1) + new_tokens),
            "sequences_scores": reshape(best.scores, -1),
            "beam_indices": slice_axis(parents, 0, new_tokens),
        }


def _take_last(tensor: Symbol) -> Symbol:
    return op.Gather(tensor, -1, axis=2)


def _exclude(is_excluded: Symbol, scores: Symbol) -> Symbol:
    return scores + is_excluded.to(FLOAT) * _EXCLUDED_SCORE
