"""The search that keeps one sequence for each row: by the best token, or by a drawn one."""

from __future__ import annotations

from nbtools.surgery.builder import Symbol, branch, loop, op
from nbtools.surgery.in_graph.loop.decoder import LoopDecoder, State
from nbtools.surgery.in_graph.loop.ports import Inputs, Knobs
from nbtools.surgery.in_graph.loop.processors import Processors, is_end, recorded
from nbtools.surgery.in_graph.loop.rng import RandomGenerator
from nbtools.surgery.in_graph.loop.sampling import drawn, warped
from nbtools.surgery.in_graph.tensors import appended, filled, first_or, repeated_rows, size, some


def greedy_search(decoder: LoopDecoder, inputs: Inputs, vocab_size: int) -> dict[str, Symbol]:
    prompt, mask, knobs = inputs.prompt, inputs.prompt_mask, inputs.knobs
    if "num_return_sequences" in knobs:
        rows = repeated_rows(size(prompt, 0), knobs["num_return_sequences"])
        decoder, prompt, mask = decoder.for_rows(rows), op.Gather(prompt, rows), op.Gather(mask, rows)
    process, padding = Processors(knobs, mask, vocab_size), padding_token(knobs)
    chance = RandomGenerator(knobs["seed"]) if "seed" in knobs else None

    def one_step(step: Symbol, state: State) -> tuple[Symbol, State, Symbol]:
        logits, stepped = decoder.step(state, step)
        scores = process(logits, state["so_far"])
        if chance is not None:
            scores = warped(scores, knobs, least=1)
        tokens = op.Where(state["is_open"], _chosen(scores, knobs, chance, step), padding)
        is_open = state["is_open"] & ~is_end(tokens, knobs)
        after = {"so_far": appended(state["so_far"], tokens), "is_open": is_open, **decoder.fed(stepped, tokens)}
        return some(is_open), after, recorded(scores, knobs)

    first = {"so_far": prompt, "is_open": filled(True, size(prompt, 0)), **decoder.start(prompt, mask)}
    last, scores = loop(knobs["max_new_tokens"], first, one_step)
    return {"sequences": last["so_far"], "scores": scores}


def padding_token(knobs: Knobs) -> Symbol:
    """With none of its own, a model pads with its first end token."""
    return op.Where(knobs["pad_token_id"] < 0, first_or(knobs["eos_token_id"], -1), knobs["pad_token_id"])


def _chosen(scores: Symbol, knobs: Knobs, chance: RandomGenerator | None, step: Symbol) -> Symbol:
    best = op.ArgMax(scores, axis=1, keepdims=0)
    return best if chance is None else branch(knobs["do_sample"], lambda: drawn(scores, chance, step), best)
