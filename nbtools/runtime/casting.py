"""Convert a user's values to the type of an input, and refuse any conversion that would change one."""

from __future__ import annotations

from numbers import Integral, Number
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbtools.base.errors import Error, explained

# From here on float64 skips integers.
_LARGEST_EXACT_FLOAT = 2**53


def as_array(name: str, value: Any) -> np.ndarray:
    with explained(f"{name} is not an array", "Pass a tensor, an array, or lists of equal length."):
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            # NumPy has no such types, and float32 holds each of their values.
            value = value.float() if str(value.dtype).startswith(("torch.bfloat16", "torch.float8")) else value
        return np.asarray(value)


def cast_safely(name: str, value: Any, dtype: DTypeLike) -> np.ndarray:
    """`value` as a C-contiguous array of `dtype`.

    It goes by the values, not by their type: 200 fits uint8 and 3.0 fits int64. The one change that is allowed is the
    rounding of a float to the nearest one of a narrower type.
    """
    array, target = as_array(name, value), np.dtype(dtype)
    if target.kind == "O":
        return _cast_to_strings(name, value)
    if array.dtype == target:
        return np.asarray(array, order="C")
    if array.dtype.kind == "O" or (not _is_float(target) and _may_have_rounded(value, array)):
        return _cast_objects(name, np.array(value, dtype=object), target)
    if array.dtype.kind in "SUMm" or array.dtype.names:
        raise _not_numbers(name, value, target)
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
    """NumPy reads a list as float64 if it mixes integers with floats, or uint64 with int64."""
    is_read_as_floats = isinstance(value, list | tuple) and array.dtype.kind == "f"
    return is_read_as_floats and bool((np.abs(array) >= np.float64(_LARGEST_EXACT_FLOAT)).any())


def _cast_objects(name: str, objects: np.ndarray, target: np.dtype) -> np.ndarray:
    """One Python number at a time, since no NumPy type need hold them all."""
    result = np.empty(objects.shape, target)
    for index, each in np.ndenumerate(objects):
        if not isinstance(each, Number | np.bool_):
            raise _not_numbers(name, each, target)
        number = np.asarray(each)
        if number.dtype.kind == "O":
            with explained(f"{name} holds a number that {target} cannot hold", "Pass smaller ones."):
                number = np.asarray(float(each))  # type: ignore[arg-type]
            if isinstance(each, Integral) and (not _is_float(target) or number.item() != each):
                raise _would_change(name, each, target)
        result[index] = _cast_numbers(name, number, target)
    return result


def _cast_to_strings(name: str, value: Any) -> np.ndarray:
    objects = np.array(value, dtype=object, order="C")
    if wrong := [each for each in objects.flat if not isinstance(each, str | bytes)]:
        raise Error(f"{name} must hold strings, and holds {wrong[0]!r:.40}. Convert it first.")
    return objects


def _is_float(dtype: np.dtype) -> bool:
    """bfloat16 and the 8-bit floats come from ml_dtypes, and have no kind of their own."""
    return dtype.kind in "fc" or "float" in dtype.name


def _refuse_changed(name: str, array: np.ndarray, changed: np.ndarray, target: np.dtype) -> None:
    if changed.any():
        raise _would_change(name, array[changed].flat[0].item(), target)


def _would_change(name: str, value: object, target: np.dtype) -> Error:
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


def _not_numbers(name: str, value: Any, target: np.dtype) -> Error:
    return Error(f"{name} must be {target}, and got {value!r:.60}. Pass an array of numbers.")
