"""Sampling as ONNX nodes: temperature, top-k, top-p, the draw, and a random number generator with a run-time seed."""

from __future__ import annotations

import math

from nbtools.surgery.builder import DOUBLE, FLOAT, INT64, Symbol, branch, op, section
from nbtools.surgery.in_graph.hooks import SettingInputs
from nbtools.surgery.in_graph.tensors import Size, arange, draw_seed, size, slice_axis, topk, vector

_WORD = 2**32
_SEED_BITS = 48
# Odd and below 2**31, so that a product with a 32-bit word is a bijection that fits into an int64.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
_SHIFTS = (16, 15, 15)
# Keeps a seed of 0 away from the hash's fixed point.
_GOLDEN_RATIO = 0x9E3779B9


class InGraphRng:
    """A counter-based random number generator. Create it outside the loop. A negative seed draws a new one each run.

    ONNX's random operators take their seed as an attribute, so it cannot be an input. Here each number is a hash of
    the seed, the step and the number's index, computed with integer operators.
    """

    @section("seed")
    def __init__(self, seed: Symbol) -> None:
        seed = op.Where(seed < 0, draw_seed(_SEED_BITS, INT64), seed)
        self._key = _hash(_hash(seed) + seed / _WORD)

    @section("random_numbers")
    def uniform(self, shape: Symbol, step: Symbol) -> Symbol:
        """Draw doubles that lie strictly between 0 and 1."""
        indices = op.Reshape(arange(op.ReduceProd(shape, keepdims=0)), shape)
        stream = _hash(_hash(step) + self._key)
        words = _hash(_hash(indices + stream) + self._key)
        return (words.to(DOUBLE) + 0.5) / float(_WORD)

    def gumbel(self, shape: Symbol, step: Symbol) -> Symbol:
        """Draw standard Gumbel noise."""
        return -op.Log(-op.Log(self.uniform(shape, step)))


def _hash(number: Symbol) -> Symbol:
    """Hash the lowest 32 bits of `number` into a 32-bit word, in which each bit depends on all of them."""
    word = _low_word(_low_word(number) + _GOLDEN_RATIO)
    for shift, multiplier in zip(_SHIFTS, _MULTIPLIERS, strict=False):
        word = _low_word(op.BitwiseXor(word, word / 2**shift) * multiplier)
    return op.BitwiseXor(word, word / 2 ** _SHIFTS[-1])


def _low_word(number: Symbol) -> Symbol:
    return op.BitwiseAnd(number, _WORD - 1)


@section("sampling")
def warp_scores(scores: Symbol, settings: SettingInputs, min_tokens_to_keep: Size) -> Symbol:
    """Apply the temperature, top-k and top-p, if the input `do_sample` is true."""

    def warp() -> Symbol:
        filtered = _apply_top_k(scores / settings["temperature"], settings["top_k"], min_tokens_to_keep)
        return _apply_top_p(filtered, settings["top_p"], min_tokens_to_keep)

    return branch(settings["do_sample"], warp, scores)


@section("top_k")
def _apply_top_k(scores: Symbol, top_k: Symbol, min_tokens_to_keep: Size) -> Symbol:
    def filter_scores() -> Symbol:
        best, _ = topk(scores, op.Min(op.Max(top_k, min_tokens_to_keep), size(scores, 1)))
        return op.Where(scores < slice_axis(best, -1), -math.inf, scores)

    return branch(top_k > 0, filter_scores, scores)


@section("top_p")
def _apply_top_p(scores: Symbol, top_p: Symbol, min_tokens_to_keep: Size) -> Symbol:
    def filter_scores() -> Symbol:
        # Sorting only what top-k has left is far quicker than sorting the vocabulary.
        remaining = op.Max(op.ReduceMax(op.ReduceSum((scores > -math.inf).to(INT64), [1]), keepdims=0), 1)
        best, token_ids = topk(scores, remaining)
        tail_mass = op.CumSum(op.Softmax(best).to(DOUBLE), 1, reverse=1)
        is_removed = (tail_mass <= 1 - top_p.to(DOUBLE)) & (arange(remaining) >= min_tokens_to_keep)
        return op.ScatterElements(scores, token_ids, op.Where(is_removed, -math.inf, best), axis=1)

    return branch(top_p < 1, filter_scores, scores)


@section("draw")
def sample_tokens(scores: Symbol, rng: InGraphRng, step: Symbol) -> Symbol:
    """Draw one token for each row from the softmax of `scores`."""
    # In doubles, so that the least likely tokens still add something to the sum.
    cumulative = op.CumSum(op.Softmax(scores).to(DOUBLE), 1)
    target = rng.uniform(vector(size(scores, 0), 1), step) * slice_axis(cumulative, -1)
    return op.ArgMax((cumulative >= target).to(FLOAT), axis=1, keepdims=0)


@section("draw")
def sample_without_replacement(scores: Symbol, count: Symbol, rng: InGraphRng, step: Symbol) -> Symbol:
    """Draw `count` different indices for each row with the Gumbel top-k trick, and sort them by descending score."""
    _, indices = topk(scores + rng.gumbel(op.Shape(scores), step).to(FLOAT), count)
    _, order = topk(op.GatherElements(scores, indices, axis=1), count)
    return op.GatherElements(indices, order, axis=1)
