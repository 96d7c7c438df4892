"""A user's keywords as the arrays that a model with one forward pass takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtools.base.errors import Error, unknown
from nbtools.bundle.forward import ForwardFacts, InputFacts
from nbtools.runtime.casting import cast_safely
from nbtools.runtime.inputs import as_numbers

Arrays = dict[str, np.ndarray]


def checked(facts: ForwardFacts, given: Mapping[str, Any]) -> Arrays:
    """The inputs among `given`. A keyword that the graphs cannot honour is refused."""
    arrays = {}
    for name, value in given.items():
        if name in facts.inputs:
            arrays[name] = _array(name, facts.inputs[name], value)
        elif name in facts.settings:
            _check_setting(name, value, facts.settings[name])
        elif name not in facts.ignored:
            raise unknown("input", name, facts.inputs)
    _check_sizes(facts, sizes_of(facts, arrays))
    _check_real_lengths(facts, arrays)
    return arrays


def sizes_of(facts: ForwardFacts, arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    sizes: dict[str, tuple[int, str]] = {}
    for name, array in arrays.items():
        for axis, size in zip(facts.inputs[name].shape, array.shape, strict=True):
            if isinstance(axis, str) and (size or facts.inputs[name].empty_along is None):
                earlier, other = sizes.setdefault(axis, (size, name))
                if earlier != size:
                    raise Error(f"{name} has a {axis} of {size}, and {other} of {earlier}. Give both the same.")
    return {axis: size for axis, (size, _) in sizes.items()}


def with_defaults(facts: ForwardFacts, arrays: Arrays) -> Arrays:
    """`arrays`, and each input that has a default and whose shape follows from them."""
    sizes, filled = sizes_of(facts, arrays), dict(arrays)
    for name, each in facts.inputs.items():
        dims = [0 if index == each.empty_along else sizes.get(str(dim), dim) for index, dim in enumerate(each.shape)]
        shape = [dim for dim in dims if isinstance(dim, int)]
        if name not in arrays and each.default is not None and shape == dims:
            filled[name] = np.full(shape, each.default, each.dtype)
            sizes = {**dict(zip(map(str, each.shape), shape, strict=True)), **sizes}
    return filled


def _array(name: str, facts: InputFacts, value: Any) -> np.ndarray:
    array = as_numbers(name, value)
    fits = array.ndim == len(facts.shape) and all(
        isinstance(dim, str) or dim == size for dim, size in zip(facts.shape, array.shape, strict=True)
    )
    if not fits:
        wanted = ", ".join(map(str, facts.shape))
        raise Error(f"{name} has the shape {array.shape}. It needs ({wanted}), as the model's processor makes it.")
    if not array.size:
        raise Error(f"{name} is empty. Give it at least one entry along each axis.")
    if facts.kind == "mask":
        if not np.isin(array, (0, 1)).all():
            raise Error(f"{name} may hold only 1 (real) and 0 (padding).")
        return np.ascontiguousarray(array, facts.dtype)
    array = cast_safely(name, value, facts.dtype)
    if not np.isfinite(array).all():
        raise Error(f"{name} holds NaN or infinity. Check how it was made.")
    low, high = facts.span
    if facts.kind == "ids" and (outside := array[(array < low) | (array > high)]).size:
        raise Error(f"{name} holds {outside[0]}, and this model knows {low:.0f} to {high:.0f}. Check how it was made.")
    return array


def _check_setting(name: str, value: Any, honoured: tuple[Any, ...]) -> None:
    if not isinstance(value, int | float | str) or value not in honoured:
        choices = " or ".join(map(repr, honoured))
        raise Error(f"{name}={value!r} is not possible: the graph was exported for {name}={choices}. Leave it out.")


def _check_sizes(facts: ForwardFacts, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        axis = facts.axes[name]
        if size < axis.least:
            raise Error(f"The input's {name} is {size}, and the model needs at least {axis.least}. Give it more.")
        if axis.longest and size > axis.longest:
            raise Error(f"The input's {name} is {size}, and the limit is {axis.longest}. Shorten it, or split it up.")


def _check_real_lengths(facts: ForwardFacts, arrays: Arrays) -> None:
    """A row that is all padding gives numbers that mean nothing, and that differ between attention kernels."""
    for name, array in arrays.items():
        each = facts.inputs[name]
        if each.kind == "mask" and array.ndim == 2 and (axis := facts.axes.get(str(each.shape[1]))):
            real = array.sum(axis=1)
            if real.min() < axis.least:
                raise Error(
                    f"Row {real.argmin()} of {name} marks {real.min():g} entries as real, and the model needs at least "
                    f"{axis.least}. Give that row more, or leave it out."
                )
