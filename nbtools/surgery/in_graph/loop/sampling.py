"""Temperature, top-k and top-p, and the draw itself."""

from __future__ import annotations

import math

from nbtools.surgery.builder import DOUBLE, FLOAT, INT64, Symbol, branch, op, section
from nbtools.surgery.in_graph.loop.ports import Knobs
from nbtools.surgery.in_graph.loop.rng import RandomGenerator
from nbtools.surgery.in_graph.tensors import Size, counting, cut, largest, size, vector


@section("sampling")
def warped(scores: Symbol, knobs: Knobs, least: Size) -> Symbol:
    """The scores to draw from. At least `least` tokens of each row stay in."""
    return branch(
        knobs["do_sample"],
        lambda: _top_p(_top_k(scores / knobs["temperature"], knobs["top_k"], least), knobs["top_p"], least),
        scores,
    )


@section("top_k")
def _top_k(scores: Symbol, top_k: Symbol, least: Size) -> Symbol:
    def kept() -> Symbol:
        best, _ = largest(scores, op.Min(op.Max(top_k, least), size(scores, 1)))
        return op.Where(scores < cut(best, -1), -math.inf, scores)

    return branch(top_k > 0, kept, scores)


@section("top_p")
def _top_p(scores: Symbol, top_p: Symbol, least: Size) -> Symbol:
    def kept() -> Symbol:
        # Sorting only what top-k has left is far quicker than sorting the vocabulary.
        left = op.Max(op.ReduceMax(op.ReduceSum((scores > -math.inf).to(INT64), [1]), keepdims=0), 1)
        best, tokens = largest(scores, left)
        tail = op.CumSum(op.Softmax(best).to(DOUBLE), 1, reverse=1)
        goes = (tail <= 1 - top_p.to(DOUBLE)) & (counting(left) >= least)
        return op.ScatterElements(scores, tokens, op.Where(goes, -math.inf, best), axis=1)

    return branch(top_p < 1, kept, scores)


@section("draw")
def drawn(scores: Symbol, chance: RandomGenerator, step: Symbol) -> Symbol:
    """One token for each row. The sums are doubles, in which the least likely tokens still add something."""
    sums = op.CumSum(op.Softmax(scores).to(DOUBLE), 1)
    target = chance.uniform(vector(size(scores, 0), 1), step) * cut(sums, -1)
    return op.ArgMax((sums >= target).to(FLOAT), axis=1, keepdims=0)


@section("draw")
def drawn_apart(scores: Symbol, count: Symbol, chance: RandomGenerator, step: Symbol) -> Symbol:
    """The indices of `count` different entries of each row, the one with the best score first."""
    _, places = largest(scores + chance.gumbel(op.Shape(scores), step).to(FLOAT), count)
    _, order = largest(op.GatherElements(scores, places, axis=1), count)
    return op.GatherElements(places, order, axis=1)
