"""What `GreedySearch` and `Sampling` lack, or get wrong, is done to the logits before they see them."""

from __future__ import annotations

import numpy as np

from nbtools.surgery.builder import FLOAT, Symbol, constant, op, section
from nbtools.surgery.in_graph.search_op.inputs import Given
from nbtools.surgery.in_graph.search_op.plan import Plan
from nbtools.surgery.in_graph.tensors import is_among, largest

# Far enough that a token is never chosen while another is left. It is finite, in float16 too, because the operator
# may go on to ban all the others.
_FAR = 1e4


@section("mend")
def mended(plan: Plan, given: Given, logits: Symbol, tokens: Symbol, length: Symbol) -> Symbol:
    """`logits` is (rows, 1, vocabulary), and follows `tokens`, with which the sequences have reached `length`."""
    if plan.ends[1:] or plan.top_k:
        is_first = op.Equal(length, given.width)
        is_short = length < given.numbers["min_length"].to(length.dtype)
        logits = logits.to(FLOAT) - is_short.to(FLOAT) * _at(plan.ends, plan)
    if given.present is not None:
        # The operator takes the whole penalty off token 0. It is meant to come after the temperature.
        penalty = plan.variant.presence_penalty * plan.settings.temperature
        logits = logits.to(FLOAT) - op.Unsqueeze(given.present.to(FLOAT), [1]) * penalty
    if plan.top_k:
        logits = _top_k(plan.top_k, given, logits, is_first)
    if plan.ends[1:]:
        logits = logits + (_is_other_end(plan, tokens) & ~is_first).to(FLOAT) * _at(plan.ends[:1], plan)
    return logits


def _at(tokens: list[int], plan: Plan) -> Symbol:
    return constant(np.isin(np.arange(plan.vocab_size), tokens) * _FAR, FLOAT)


def _top_k(count: int, given: Given, logits: Symbol, is_first: Symbol) -> Symbol:
    """Of the tokens that the masks allow."""
    if given.allowed is not None:
        logits = logits - op.Equal(given.allowed, 0).to(FLOAT) * _FAR
    if given.allowed_first is not None:
        logits = logits - (op.Unsqueeze(op.Equal(given.allowed_first, 0), [1]) & is_first).to(FLOAT) * _FAR
    best, _ = largest(logits, count)
    return logits - (logits < op.Gather(best, [-1], axis=2)).to(FLOAT) * _FAR


def _is_other_end(plan: Plan, tokens: Symbol) -> Symbol:
    """The operator knows one end token, so each of the others is followed by that one, which is cut off later."""
    last = op.Unsqueeze(op.Gather(tokens, [-1], axis=1), [2])
    return is_among(last, constant(plan.ends[1:], last.dtype))
