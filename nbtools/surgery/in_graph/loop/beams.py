"""Beam search, which finds and ranks the same sequences as transformers'.

Each step extends the running beams to more candidates than there are beams. Those that end compete with the finished
ones, and the best of the others run on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nbtools.surgery.builder import DOUBLE, FLOAT, INT64, Symbol, branch, loop, op, section
from nbtools.surgery.in_graph.loop.decoder import LoopDecoder, State
from nbtools.surgery.in_graph.loop.greedy import padding_token
from nbtools.surgery.in_graph.loop.ports import EARLY_STOPPING, Inputs
from nbtools.surgery.in_graph.loop.processors import Processors, is_end, recorded
from nbtools.surgery.in_graph.loop.rng import RandomGenerator
from nbtools.surgery.in_graph.loop.sampling import drawn_apart, warped
from nbtools.surgery.in_graph.tensors import (
    appended,
    column,
    counting,
    cut,
    every,
    filled,
    first_or,
    largest,
    repeated_rows,
    shaped,
    size,
    some,
)

# transformers' score for what is out of the race. It is finite, so that it still ranks above a banned token.
_OUT = -1e9
_NO_PARENT = -1


@dataclass(frozen=True)
class Beams:
    """Hypotheses, as (batch, beams, ...)."""

    tokens: Symbol
    scores: Symbol
    parents: Symbol
    """For each new token, the row that it followed."""

    @classmethod
    def of(cls, state: State, kind: str) -> Beams:
        return cls(*(state[f"{kind}_{name}"] for name in ("tokens", "scores", "parents")))

    def named(self, kind: str) -> State:
        return {f"{kind}_{name}": value for name, value in vars(self).items()}

    def each(self, change: Callable[[Symbol], Symbol]) -> Beams:
        return Beams(*map(change, vars(self).values()))

    def picked(self, places: Symbol) -> Beams:
        indices = column(places)
        return self.each(lambda value: op.GatherND(value, indices, batch_dims=1))

    def beside(self, other: Beams) -> Beams:
        return Beams(*(op.Concat(own, getattr(other, name), axis=1) for name, own in vars(self).items()))


class BeamSearch:
    @section("settings")
    def __init__(self, decoder: LoopDecoder, inputs: Inputs, vocab_size: int) -> None:
        knobs = self._knobs = inputs.knobs
        self._inputs, self._vocab_size = inputs, vocab_size
        self._batch, self._beams = size(inputs.prompt, 0), knobs["num_beams"]
        self._items = repeated_rows(self._batch, self._beams)
        self._decoder = decoder.for_rows(self._items)
        self._process = Processors(knobs, op.Gather(inputs.prompt_mask, self._items), vocab_size)
        self._chance = RandomGenerator(knobs["seed"]) if "seed" in knobs else None
        # Enough candidates that, even if every beam ends in every way, as many as there are beams run on.
        self._per_beam = op.Max(op.Size(knobs["eos_token_id"]) + 1, 2)
        self._stops_early = op.Equal(knobs["early_stopping"], EARLY_STOPPING[True])
        # transformers takes a pad id of 0 for none here.
        padding = padding_token(knobs)
        has_end = op.Size(knobs["eos_token_id"]) > 0
        self._filler = op.Where(has_end & (padding > 0), padding, first_or(knobs["eos_token_id"], -1))

    def outputs(self) -> dict[str, Symbol]:
        last, scores = loop(self._knobs["max_new_tokens"], self._first_state(), self._step)
        return {**self._results(Beams.of(last, "finished")), "scores": scores}

    @section("first_step")
    def _first_state(self) -> State:
        batch, beams, prompt, mask = self._batch, self._beams, self._inputs.prompt, self._inputs.prompt_mask
        tokens = shaped(op.Gather(prompt, self._items), batch, beams, -1)
        parents = filled(_NO_PARENT, batch, beams, 0)
        out = filled(_OUT, batch, beams)
        # The beams start out alike, so only the first may branch.
        running = Beams(tokens, op.Where(counting(beams) < 1, 0.0, out), parents)
        # For the same reason a prompt runs only once, unless the source has been repeated for the beams already.
        rows = self._items
        if self._decoder.context:
            prompt, mask, rows = op.Gather(prompt, rows), op.Gather(mask, rows), counting(batch * beams)
        return {
            **running.named("running"),
            **Beams(tokens, out, parents).named("finished"),
            "is_finished": filled(False, batch, beams),
            "can_improve": filled(True, batch),
            "decoder_rows": rows,
            **self._decoder.start(prompt, mask),
        }

    def _step(self, step: Symbol, state: State) -> tuple[Symbol, State, Symbol]:
        logits, stepped = self._decoder.step(state, step)
        before = Beams.of(state, "running")
        scores = op.Gather(op.LogSoftmax(logits), state["decoder_rows"])
        scores = self._process(scores, op.Flatten(before.tokens, axis=2))
        if self._chance is not None:
            scores = warped(scores, self._knobs, least=self._per_beam)
        goes_on, after = self._advanced(state, stepped, self._candidates(before, scores, step), step + 1)
        return goes_on, after, recorded(scores, self._knobs)

    @section("next_step")
    def _advanced(self, state: State, stepped: State, candidates: Beams, count: Symbol) -> tuple[Symbol, State]:
        """Whether the search goes on, and its state with `count` new tokens. `stepped` is the decoder's."""
        with section("candidates"):
            ends = is_end(_last(candidates.tokens), self._knobs) | (count >= self._knobs["max_new_tokens"])
        running = self._running(candidates, ends)
        finished, is_finished = self._finished(state, candidates, ends, count)
        can_improve = state["can_improve"] & self._can_improve(running, finished, is_finished, count)
        parents = op.Gather(state["decoder_rows"], shaped(_last(running.parents), -1))
        after = {
            **running.named("running"),
            **finished.named("finished"),
            "is_finished": is_finished,
            "can_improve": can_improve,
            "decoder_rows": counting(self._batch * self._beams),
            **self._decoder.fed(stepped, shaped(_last(running.tokens), -1), parents),
        }
        return some(can_improve) & ~(every(is_finished) & self._stops_early) & ~every(ends), after

    @section("candidates")
    def _candidates(self, running: Beams, scores: Symbol, step: Symbol) -> Beams:
        totals = shaped(scores + shaped(running.scores, -1, 1), self._batch, -1)
        count, chance = self._per_beam * self._beams, self._chance
        _, places = largest(totals, count)
        if chance is not None:
            places = branch(self._knobs["do_sample"], lambda: drawn_apart(totals, count, chance, step), places)
        beams = places / self._vocab_size
        rows, followed = beams + column(counting(self._batch) * self._beams), running.picked(beams)
        tokens = appended(followed.tokens, places % self._vocab_size)
        return Beams(tokens, op.GatherElements(totals, places, axis=1), appended(followed.parents, rows))

    @section("running_beams")
    def _running(self, candidates: Beams, ends: Symbol) -> Beams:
        scores = _unless(ends, candidates.scores)
        return Beams(candidates.tokens, scores, candidates.parents).picked(largest(scores, self._beams)[1])

    @section("finished_beams")
    def _finished(self, state: State, candidates: Beams, ends: Symbol, count: Symbol) -> tuple[Beams, Symbol]:
        """The candidates beyond the number of beams are only there to run on."""
        finishes = ends & (counting(size(ends, 1)) < self._beams)
        scores = self._normalised(candidates.scores, count)
        is_full = every(state["is_finished"], 1) & self._stops_early
        for is_out in (column(is_full), column(~state["can_improve"]), ~finishes):
            scores = _unless(is_out, scores)
        earlier = Beams.of(state, "finished")
        earlier = Beams(appended(earlier.tokens, self._filler), earlier.scores, appended(earlier.parents, _NO_PARENT))
        both = earlier.beside(Beams(candidates.tokens, scores, candidates.parents))
        _, best = largest(both.scores, self._beams)
        return both.picked(best), op.GatherElements(op.Concat(state["is_finished"], finishes, axis=1), best, axis=1)

    @section("early_stopping")
    def _can_improve(self, running: Beams, finished: Beams, is_finished: Symbol, count: Symbol) -> Symbol:
        knobs = self._knobs
        looks_ahead = op.Equal(knobs["early_stopping"], EARLY_STOPPING["never"]) & (knobs["length_penalty"] > 0)
        hope = self._normalised(cut(running.scores, 0, 1), op.Where(looks_ahead, knobs["max_new_tokens"], count))
        return some(hope > op.Where(is_finished, op.ReduceMin(finished.scores, [1]), _OUT), 1)

    def _normalised(self, scores: Symbol, count: Symbol) -> Symbol:
        return scores / (count.to(DOUBLE) ** self._knobs["length_penalty"].to(DOUBLE)).to(FLOAT)

    @section("results")
    def _results(self, finished: Beams) -> dict[str, Symbol]:
        """The best of each prompt as rows, cut to the longest of them."""
        returned = self._knobs["num_return_sequences"]
        best = finished.each(lambda value: cut(value, 0, returned, axis=1))
        tokens, parents = op.Flatten(best.tokens, axis=2), op.Flatten(best.parents, axis=2)
        count = op.ReduceMax(op.ReduceSum((parents >= 0).to(INT64), [1]), keepdims=0)
        return {
            "sequences": cut(tokens, 0, size(self._inputs.prompt, 1) + count),
            "sequences_scores": shaped(best.scores, -1),
            "beam_indices": cut(parents, 0, count),
        }


def _last(tensor: Symbol) -> Symbol:
    return op.Gather(tensor, -1, axis=2)


def _unless(is_out: Symbol, scores: Symbol) -> Symbol:
    return scores + is_out.to(FLOAT) * _OUT
