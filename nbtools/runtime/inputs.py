"""Users' inputs as arrays, checked for what ONNX Runtime would get wrong in silence or report too late."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explained
from nbtools.bundle.bundle import SourceFacts, TextFacts
from nbtools.runtime.casting import as_array as as_array
from nbtools.runtime.casting import cast_safely

# With no position table a model has no end of its own, and a mistyped length would exhaust the memory instead.
LONGEST_WITHOUT_TABLE = 32_768
# An encoder attends over its whole source at once, in memory that grows with the square of its length.
LONGEST_SOURCE = 8192


def as_numbers(name: str, value: Any) -> np.ndarray:
    """NumPy makes an array of anything, and a complaint about that array's shape would miss the point."""
    array = as_array(name, value)
    holds_numbers = array.dtype.kind == "O" and all(isinstance(each, Number) for each in array.flat)
    if array.dtype.kind in "OSU" and not holds_numbers:
        raise Error(
            f"{name} must be an array of numbers, and got {value!r:.60}. Pass what the model's processor makes; "
            "generate() and parity() also take a text, or a list of texts."
        )
    return array


def cache_arrays(cache: Any, count: int, rows: int) -> list[np.ndarray]:
    """Each layer's keys and values in turn, from a transformers cache or the pairs that an earlier run returned."""
    with explained("cache is not a cache", "Pass a transformers Cache, or a (key, value) pair for each layer."):
        arrays = [as_numbers("cache", each) for layer in cache for each in layer[:2] if each is not None]
    if arrays and (len(arrays) != count or any(array.ndim != 4 or len(array) != rows for array in arrays)):
        raise Error(f"cache needs {count // 2} pairs of shape ({rows}, heads, length, head size), one per layer.")
    return arrays


def token_ids(name: str, value: Any, vocab_size: int) -> np.ndarray:
    ids = _integer_rows(name, value)
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise Error(
            f"{name} holds the id {outside[0]}, outside the vocabulary (0 to {vocab_size - 1}). "
            "Use the tokenizer that belongs to this model."
        )
    return ids


def attention_mask(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    if value is None:
        return np.ones(shape, np.int64)
    mask = as_array(name, value)
    if mask.shape != shape:
        raise Error(f"{name} has the shape {mask.shape}. It needs {shape}: one entry for each token, cached ones too.")
    if not np.isin(mask, (0, 1)).all():
        raise Error(f"{name} may hold only 1 (a token) and 0 (padding).")
    if not mask.any(axis=1).all():
        raise Error(f"Row {mask.any(axis=1).argmin()} of {name} is all zeros, so its prompt is empty. Give it a token.")
    return mask.astype(np.int64)


def position_ids(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    positions = _integer_rows("position_ids", value)
    if positions.shape not in (shape, (1, shape[1])):
        raise Error(f"position_ids has the shape {positions.shape}. It needs {shape}, like input_ids.")
    if positions.min() < 0:
        raise Error(f"position_ids holds {positions.min()}. Positions start at 0.")
    return np.ascontiguousarray(np.broadcast_to(positions, shape))


def positions_from(mask: np.ndarray) -> np.ndarray:
    """Each token's place among the real tokens of its row, as transformers' `generate` counts it."""
    return np.where(mask == 1, mask.cumsum(axis=1) - 1, 0)


def source(facts: SourceFacts, value: Any, mask: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """What an encoder reads, and its mask if the graph takes one."""
    array = token_ids(facts.name, value, facts.vocab_size) if facts.vocab_size else _features(facts.name, value)
    if not facts.is_masked:
        return array, None
    longest = facts.longest or LONGEST_SOURCE
    if array.shape[1] > longest:
        limit = "the encoder's position table holds" if facts.longest else "the limit is"
        raise Error(f"The input has {array.shape[1]} tokens, and {limit} {longest}. Shorten it, or split it up.")
    return array, attention_mask("attention_mask", mask, array.shape[:2])


def random_features(shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """Above -1, since Pix2Struct reads some of its features as indices."""
    return random.uniform(-0.99, 2, shape).astype(np.float32)


def check_length(facts: TextFacts, positions: int, asked: str, advice: str) -> None:
    if facts.has_position_table and facts.declared_positions:
        longest, limit = facts.declared_positions, "the model's position table holds"
    else:
        longest, limit = max(facts.declared_positions or 0, LONGEST_WITHOUT_TABLE), "the limit for this model is"
    if positions > longest:
        raise Error(f"{asked} needs {positions} positions, and {limit} {longest}. {advice}")


def _features(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    if array.dtype.kind not in "iuf" or array.ndim < 3 or array.size == 0:
        raise Error(
            f"{name} must be a batch of floats from the model's processor, not {array.dtype} of shape {array.shape}."
        )
    if not np.isfinite(array).all():
        raise Error(f"{name} holds NaN or infinity. Check how it was made.")
    return cast_safely(name, array, np.float32)


def _integer_rows(name: str, value: Any) -> np.ndarray:
    array = as_numbers(name, value)
    if array.size == 0:
        raise Error(f"{name} is empty. Give at least one row with at least one token.")
    if array.ndim != 2:
        raise Error(f"{name} has the shape {array.shape}. It needs two axes, (batch, length), even for one row.")
    return cast_safely(name, value, np.int64)
