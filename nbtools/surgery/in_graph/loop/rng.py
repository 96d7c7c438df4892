"""Random numbers from a seed that is given at run time.

ONNX's random operators take their seed as an attribute. So each number here is a hash of the seed, the step and its
own place, in integer operators.
"""

from __future__ import annotations

from nbtools.surgery.builder import DOUBLE, INT64, Symbol, op, section
from nbtools.surgery.in_graph.tensors import counting, fresh_seed

_WORD = 2**32
_FRESH_BITS = 48
# Odd and below 2**31, so that a product with a 32-bit word is a bijection that fits into an int64.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
_SHIFTS = (16, 15, 15)
# Keeps a seed of 0 away from the hash's fixed point.
_GOLDEN = 0x9E3779B9


class RandomGenerator:
    """Make it before the loop. With a negative seed, each run draws one of its own."""

    @section("seed")
    def __init__(self, seed: Symbol) -> None:
        seed = op.Where(seed < 0, fresh_seed(_FRESH_BITS, INT64), seed)
        self._key = _hashed(_hashed(seed) + seed / _WORD)

    @section("random_numbers")
    def uniform(self, shape: Symbol, step: Symbol) -> Symbol:
        """Doubles that lie strictly between 0 and 1."""
        places = op.Reshape(counting(op.ReduceProd(shape, keepdims=0)), shape)
        stream = _hashed(_hashed(step) + self._key)
        words = _hashed(_hashed(places + stream) + self._key)
        return (words.to(DOUBLE) + 0.5) / float(_WORD)

    def gumbel(self, shape: Symbol, step: Symbol) -> Symbol:
        """Added to log-probabilities, it makes the k largest a draw of k without replacement."""
        return -op.Log(-op.Log(self.uniform(shape, step)))


def _hashed(number: Symbol) -> Symbol:
    """A 32-bit word in which each bit depends on all of the lowest 32 of `number`."""
    word = _low_word(_low_word(number) + _GOLDEN)
    for shift, multiplier in zip(_SHIFTS, _MULTIPLIERS, strict=False):
        word = _low_word(op.BitwiseXor(word, word / 2**shift) * multiplier)
    return op.BitwiseXor(word, word / 2 ** _SHIFTS[-1])


def _low_word(number: Symbol) -> Symbol:
    return op.BitwiseAnd(number, _WORD - 1)
