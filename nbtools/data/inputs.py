"""Convert a user's inputs to arrays, and validate them.

A conversion that would change a value is refused. So are inputs that ONNX Runtime would get wrong silently or report
obscurely, such as token ids outside the vocabulary and texts beyond the position table.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral, Number
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.specs import EncoderInputSpec, TextSpec

Arrays = dict[str, np.ndarray]

# A model without a position table has no length limit of its own, and a mistyped length would exhaust the memory.
LONGEST_WITHOUT_TABLE = 32_768
# An encoder attends over its whole input at once, in memory that grows with the square of the length.
LONGEST_SOURCE = 8192
# From here on float64 skips integers.
_LARGEST_EXACT_FLOAT = 2**53


def as_array(name: str, value: Any) -> np.ndarray:
    """Convert a tensor, array or nested list to NumPy. `name` is what an error calls it."""
    with explain_errors(f"{name} is not an array", "Pass a tensor, an array, or lists of equal length."):
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            # NumPy has no such types, and float32 holds each of their values.
            value = value.float() if str(value.dtype).startswith(("torch.bfloat16", "torch.float8")) else value
        return np.asarray(value)


def shape_of(feed: Any) -> tuple[int, ...]:
    """Return the shape of an array or of nested lists, and no axes for a ragged sequence or a map."""
    try:
        return tuple(np.shape(feed))
    except ValueError:
        return ()


def cast_safely(name: str, value: Any, dtype: DTypeLike) -> np.ndarray:
    """Convert `value` to a C-contiguous array of `dtype`, and refuse if that would change a value.

    The values decide, not their type: 200 fits uint8 and 3.0 fits int64. The only change accepted is rounding a float
    to a narrower float type.
    """
    array, target = as_array(name, value), np.dtype(dtype)
    if target.kind == "O":
        return _cast_to_strings(name, value)
    if array.dtype == target:
        return np.asarray(array, order="C")
    if array.dtype.kind == "O" or (not _is_float(target) and _may_have_rounded(value, array)):
        return _cast_objects(name, np.array(value, dtype=object), target)
    if array.dtype.kind in "SUMm" or array.dtype.names:
        raise _not_numbers_error(name, value, target)
    return _cast_numbers(name, array, target)


def _cast_numbers(name: str, array: np.ndarray, target: np.dtype) -> np.ndarray:
    if array.dtype.kind == "c" and target.kind != "c":
        _refuse_changed(name, array, array.imag != 0, target)
        array = array.real
    with np.errstate(all="ignore"):
        result = array.astype(target, order="C")
        if not _is_float(target):
            changed = result != array
            if _is_float(array.dtype) and target.kind in "iu":
                # Some processors saturate, and the largest integer then compares equal to the float just above it.
                changed |= array.astype(np.float64) >= float(np.iinfo(target).max + 1)
        elif _is_float(array.dtype):
            changed = np.isfinite(array) & ~np.isfinite(result)
        else:
            changed = ~np.isfinite(result) | (result.real.astype(array.dtype) != array)
    _refuse_changed(name, array, changed, target)
    return result


def _may_have_rounded(value: Any, array: np.ndarray) -> bool:
    """Tell whether NumPy may have lost digits: it reads a list as float64 if that mixes ints and floats."""
    is_read_as_floats = isinstance(value, list | tuple) and array.dtype.kind == "f"
    return is_read_as_floats and bool((np.abs(array) >= np.float64(_LARGEST_EXACT_FLOAT)).any())


def _cast_objects(name: str, objects: np.ndarray, target: np.dtype) -> np.ndarray:
    """Cast one Python number at a time, since there may be no NumPy type that holds them all."""
    result = np.empty(objects.shape, target)
    for index, each in np.ndenumerate(objects):
        if not isinstance(each, Number | np.bool_):
            raise _not_numbers_error(name, each, target)
        number = np.asarray(each)
        if number.dtype.kind == "O":
            with explain_errors(f"{name} holds a number that {target} cannot hold", "Pass smaller ones."):
                number = np.asarray(float(each))  # type: ignore[arg-type]
            if isinstance(each, Integral) and (not _is_float(target) or number.item() != each):
                raise _changed_value_error(name, each, target)
        result[index] = _cast_numbers(name, number, target)
    return result


def _cast_to_strings(name: str, value: Any) -> np.ndarray:
    objects = np.array(value, dtype=object, order="C")
    if wrong := [each for each in objects.flat if not isinstance(each, str | bytes)]:
        raise Error(f"{name} must hold strings, and holds {wrong[0]!r:.40}. Convert it first.")
    return objects


def _is_float(dtype: np.dtype) -> bool:
    """Tell whether `dtype` is floating point, including ml_dtypes' bfloat16 and float8, which have no `kind`."""
    return dtype.kind in "fc" or "float" in dtype.name


def _refuse_changed(name: str, array: np.ndarray, changed: np.ndarray, target: np.dtype) -> None:
    if changed.any():
        raise _changed_value_error(name, array[changed].flat[0].item(), target)


def _changed_value_error(name: str, value: object, target: np.dtype) -> Error:
    if target.kind == "b":
        holds = "only 0 and 1"
    elif target.kind in "iu":
        holds = f"integers from {np.iinfo(target).min} to {np.iinfo(target).max}"
    elif target.kind == "f" and isinstance(value, float):
        holds = f"numbers up to {float(np.finfo(target).max):g}"
    else:
        holds = "no such number"
    return Error(
        f"{name} must be {target}, which holds {holds}, so its value {value!r:.40} would change. "
        "Check how it was made, or round or clip it yourself."
    )


def _not_numbers_error(name: str, value: Any, target: np.dtype) -> Error:
    return Error(f"{name} must be {target}, and got {value!r:.60}. Pass an array of numbers.")


def as_numbers(name: str, value: Any) -> np.ndarray:
    """Convert to an array and refuse anything but numbers, for which an error about the shape would mislead."""
    array = as_array(name, value)
    holds_numbers = array.dtype.kind == "O" and all(isinstance(each, Number) for each in array.flat)
    if array.dtype.kind in "OSU" and not holds_numbers:
        raise Error(
            f"{name} must be an array of numbers, and got {value!r:.60}. Pass what the model's processor makes; "
            "generate() and parity() also take a text, or a list of texts."
        )
    return array


def validate_cache_arrays(cache: Any, count: int, rows: int) -> list[np.ndarray]:
    """Flatten a transformers cache, or (key, value) pairs, into each layer's keys and values in turn."""
    with explain_errors("cache is not a cache", "Pass a transformers Cache, or a (key, value) pair for each layer."):
        arrays = [as_numbers("cache", each) for layer in cache for each in layer[:2] if each is not None]
    if arrays and (len(arrays) != count or any(array.ndim != 4 or len(array) != rows for array in arrays)):
        raise Error(f"cache needs {count // 2} pairs of shape ({rows}, heads, length, head size), one per layer.")
    return arrays


def validate_token_id_array(name: str, value: Any, vocab_size: int) -> np.ndarray:
    """Validate a (batch, length) array of token ids against the vocabulary, and return it as int64."""
    ids = _validate_integer_rows(name, value)
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise Error(
            f"{name} holds the id {outside[0]}, outside the vocabulary (0 to {vocab_size - 1}). "
            "Use the tokenizer that belongs to this model."
        )
    return ids


def validate_prompt_ids(name: str, value: Any, spec: TextSpec) -> np.ndarray:
    """Validate a decoder's token ids. The placeholder of an image may lie beyond the vocabulary."""
    if spec.media is None:
        return validate_token_id_array(name, value, spec.vocab_size)
    ids = _validate_integer_rows(name, value)
    validate_token_id_array(name, ids * (ids != spec.media.token_id), spec.vocab_size)
    return ids


def validate_attention_mask(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Validate an attention mask of the given shape, and return it as int64. `None` gives all ones."""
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


def validate_position_ids(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Validate position ids, and broadcast them to `shape`."""
    positions = _validate_integer_rows("position_ids", value)
    if positions.shape not in (shape, (1, shape[1])):
        raise Error(f"position_ids has the shape {positions.shape}. It needs {shape}, like input_ids.")
    if positions.min() < 0:
        raise Error(f"position_ids holds {positions.min()}. Positions start at 0.")
    return np.ascontiguousarray(np.broadcast_to(positions, shape))


def compute_position_ids(mask: np.ndarray) -> np.ndarray:
    """Compute position ids from an attention mask, as transformers' `generate` does."""
    return np.where(mask == 1, mask.cumsum(axis=1) - 1, 0)


def validate_encoder_input(spec: EncoderInputSpec, value: Any, mask: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Validate an encoder input. Return it with its attention mask, or with `None` if the graph takes none."""
    array = (
        validate_token_id_array(spec.name, value, spec.vocab_size)
        if spec.vocab_size
        else _validate_features(spec.name, value)
    )
    if not spec.is_masked:
        return array, None
    longest = spec.longest or LONGEST_SOURCE
    if array.shape[1] > longest:
        limit = "the encoder's position table holds" if spec.longest else "the limit is"
        raise Error(f"The input has {array.shape[1]} tokens, and {limit} {longest}. Shorten it, or split it up.")
    return array, validate_attention_mask("attention_mask", mask, array.shape[:2])


def draw_random_features(shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """Draw dummy audio or image features. They lie above -1, since Pix2Struct reads some of them as indices."""
    return random.uniform(-0.99, 2, shape).astype(np.float32)


def check_length(spec: TextSpec, positions: int, asked: str, advice: str) -> None:
    """Refuse more positions than the model has. `asked` starts the error message, and `advice` ends it."""
    if spec.has_position_table and spec.declared_positions:
        longest, limit = spec.declared_positions, "the model's position table holds"
    else:
        longest, limit = max(spec.declared_positions or 0, LONGEST_WITHOUT_TABLE), "the limit for this model is"
    if positions > longest:
        raise Error(f"{asked} needs {positions} positions, and {limit} {longest}. {advice}")


def _validate_features(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    if array.dtype.kind not in "iuf" or array.ndim < 3 or array.size == 0:
        raise Error(
            f"{name} must be a batch of floats from the model's processor, not {array.dtype} of shape {array.shape}."
        )
    if not np.isfinite(array).all():
        raise Error(f"{name} holds NaN or infinity. Check how it was made.")
    return cast_safely(name, array, np.float32)


def _validate_integer_rows(name: str, value: Any) -> np.ndarray:
    array = as_numbers(name, value)
    if array.size == 0:
        raise Error(f"{name} is empty. Give at least one row with at least one token.")
    if array.ndim != 2:
        raise Error(f"{name} has the shape {array.shape}. It needs two axes, (batch, length), even for one row.")
    return cast_safely(name, value, np.int64)


def drop_unused_inputs(text: TextSpec, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` without the inputs that change nothing in PyTorch. Refuse one that would."""
    for name in text.zero_default_inputs:
        if given.get(name) is not None and as_numbers(name, given[name]).any():
            raise Error(
                f"This model reads {name}, and its graph was exported with their default of all zeros. "
                "Pass zeros, or leave them out."
            )
    unused = {*text.ignored_inputs, *text.zero_default_inputs}
    return {name: value for name, value in given.items() if name not in unused}
