"""From what the operator returns to the outputs of the file."""

from __future__ import annotations

from collections.abc import Sequence

from nbtools.surgery.builder import FLOAT, INT64, Symbol, constant, graph_output, op, section
from nbtools.surgery.in_graph.search_op.inputs import INT32, Given
from nbtools.surgery.in_graph.search_op.plan import Plan
from nbtools.surgery.in_graph.tensors import counting, is_among, largest, size


@section("results")
def put_out(plan: Plan, given: Given, raw: Sequence[Symbol], penalty: Symbol | None) -> None:
    """`penalty` is the length penalty by which `BeamSearch` ranked."""
    sequences, ended = _padded(plan, given, raw[0])
    if penalty is None:
        graph_output(sequences, "sequences", ["batch_size", "max_length"])
        return
    max_length = size(sequences, [-1])
    # The operator divides by the length of the prompt and the new tokens, less the end token.
    kept = max_length - op.ReduceSum(ended.to(INT64), [-1], keepdims=0)
    new = op.Where(kept < max_length, kept + 1, kept) - given.width
    totals = raw[1] * kept.to(FLOAT) ** penalty
    scores = totals / new.to(FLOAT) ** given.numbers["length_penalty"]
    best, order = largest(scores, op.Squeeze(given.numbers["num_return_sequences"]).to(INT64))
    chosen = op.GatherND(sequences, op.Unsqueeze(order, [2]), batch_dims=1)
    graph_output(chosen, "sequences", ["batch_size", "num_return_sequences", "max_length"])
    if plan.variant.output_sequences_scores is not False:
        graph_output(best, "sequences_scores", ["batch_size", "num_return_sequences"])
    if plan.variant.output_token_scores:
        dims: list[int | str] = ["max_length - sequence_length", "batch_size", "num_beams", plan.vocab_size]
        graph_output(_steps_that_ran(raw[2], op.ReduceMax(new, keepdims=0)), "scores", dims)


def _padded(plan: Plan, given: Given, tokens: Symbol) -> tuple[Symbol, Symbol]:
    """The sequences with padding after each end token, and which places are that token or later.

    The operator pads with the end token, as it was told to. After the last row has ended it leaves raw memory.
    """
    is_new = counting(size(tokens, -1)) >= given.width
    if plan.hides_padding:
        prompts = op.Pad(given.source, op.Concat([0, 0, 0], size(tokens, [-1]) - given.width, axis=0))
        tokens = op.Where(is_new, tokens, op.Unsqueeze(prompts, [1]) if plan.has_beams else prompts)
    ends = (is_among(tokens, constant(plan.ends, INT32)) & is_new).to(INT32)
    seen = op.CumSum(ends, -1)
    return op.Where(seen > ends, plan.padding or 0, tokens), seen > 0


def _steps_that_ran(scores: Symbol, steps: Symbol) -> Symbol:
    """Zeros, in place of raw memory, from the step after the longest beam's last."""
    return op.Where(op.Reshape(counting(size(scores, 0)) < steps, [-1, 1, 1, 1]), scores, 0.0)
