"""One forward pass of a model that does not generate text.

The user's keywords are validated and completed, and padded if the graphs have fixed shapes. The graphs then run in
order, each feeding the next by name, and the outputs are cropped back to the size of the inputs.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import ForwardSpec, InputSpec
from nbtools.data.inputs import Arrays, as_numbers, cast_safely
from nbtools.graph.values import name_of, required_inputs
from nbtools.runtime.engine import Engine


def validate_inputs(spec: ForwardSpec, given: Mapping[str, Any]) -> Arrays:
    """Return the model's inputs among `given` as arrays. Refuse any keyword that the graphs do not support."""
    arrays = {}
    for name, value in given.items():
        if name in spec.inputs:
            arrays[name] = _validate_array(name, spec.inputs[name], value)
        elif name in spec.settings:
            _check_setting(name, value, spec.settings[name])
        elif name not in spec.ignored:
            raise unknown_name_error("input", name, spec.inputs)
    _check_sizes(spec, measure_axes(spec, arrays))
    _check_real_lengths(spec, arrays)
    return arrays


def measure_axes(spec: ForwardSpec, arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Return the size of each named axis in `arrays`. Inputs that share an axis have to agree on it."""
    sizes: dict[str, tuple[int, str]] = {}
    for name, array in arrays.items():
        for axis, size in zip(spec.inputs[name].shape, array.shape, strict=True):
            if isinstance(axis, str) and (size or spec.inputs[name].empty_along is None):
                earlier, other = sizes.setdefault(axis, (size, name))
                if earlier != size:
                    raise Error(f"{name} has a {axis} of {size}, and {other} of {earlier}. Give both the same.")
    return {axis: size for axis, (size, _) in sizes.items()}


def fill_defaults(spec: ForwardSpec, arrays: Arrays) -> Arrays:
    """Add to `arrays` each missing input that has a default and whose shape follows from the others."""
    sizes, filled = measure_axes(spec, arrays), dict(arrays)
    for name, each in spec.inputs.items():
        dims = [0 if index == each.empty_along else sizes.get(str(dim), dim) for index, dim in enumerate(each.shape)]
        shape = [dim for dim in dims if isinstance(dim, int)]
        if name not in arrays and each.default is not None and shape == dims:
            filled[name] = np.full(shape, each.default, each.dtype)
            sizes = {**dict(zip(map(str, each.shape), shape, strict=True)), **sizes}
    return filled


def _validate_array(name: str, spec: InputSpec, value: Any) -> np.ndarray:
    array = as_numbers(name, value)
    fits = array.ndim == len(spec.shape) and all(
        isinstance(dim, str) or dim == size for dim, size in zip(spec.shape, array.shape, strict=True)
    )
    if not fits:
        wanted = ", ".join(map(str, spec.shape))
        raise Error(f"{name} has the shape {array.shape}. It needs ({wanted}), as the model's processor makes it.")
    if not array.size:
        raise Error(f"{name} is empty. Give it at least one entry along each axis.")
    if spec.kind == "mask":
        if not ((array == 0) | (array == 1)).all():
            raise Error(f"{name} may hold only 1 (real) and 0 (padding).")
        return np.ascontiguousarray(array, spec.dtype)
    array = cast_safely(name, value, spec.dtype)
    if not np.isfinite(array).all():
        raise Error(f"{name} holds NaN or infinity. Check how it was made.")
    low, high = spec.span
    if spec.kind == "ids" and (outside := array[(array < low) | (array > high)]).size:
        raise Error(f"{name} holds {outside[0]}, and this model knows {low:.0f} to {high:.0f}. Check how it was made.")
    return array


def _check_setting(name: str, value: Any, supported: tuple[Any, ...]) -> None:
    if not isinstance(value, int | float | str) or value not in supported:
        choices = " or ".join(map(repr, supported))
        raise Error(f"{name}={value!r} is not possible: the graph was exported for {name}={choices}. Leave it out.")


def _check_sizes(spec: ForwardSpec, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        axis = spec.axes[name]
        if size < axis.least:
            raise Error(f"The input's {name} is {size}, and the model needs at least {axis.least}. Give it more.")
        if axis.longest and size > axis.longest:
            raise Error(f"The input's {name} is {size}, and the limit is {axis.longest}. Shorten it, or split it up.")


def _check_real_lengths(spec: ForwardSpec, arrays: Arrays) -> None:
    """Refuse a row that is nearly all padding. Its outputs mean nothing, and differ between attention kernels."""
    for name, array in arrays.items():
        each = spec.inputs[name]
        if each.kind == "mask" and array.ndim == 2 and (axis := spec.axes.get(str(each.shape[1]))):
            real = array.sum(axis=1)
            if real.min() < axis.least:
                raise Error(
                    f"Row {real.argmin()} of {name} marks {real.min():g} entries as real, and the model needs at least "
                    f"{axis.least}. Give that row more, or leave it out."
                )


def masked_axes(spec: ForwardSpec) -> set[str]:
    """Return the length axes along which a mask tells the model what is padding."""
    masks = [each.shape for each in spec.inputs.values() if each.kind == "mask"]
    return {axis for shape in masks for axis in shape[1:] if isinstance(axis, str)}


def batch_axes(spec: ForwardSpec) -> set[str]:
    """Return the names of the inputs' first axes."""
    return {each.shape[0] for each in spec.inputs.values() if each.shape and isinstance(each.shape[0], str)}


def pad_to_fixed_shapes(spec: ForwardSpec, arrays: Arrays) -> Arrays:
    """Pad a batch with copies of its last row, and a length with zeros, which a mask reads as padding."""
    if spec.fixed is None:
        return dict(arrays)
    fixed, batches = spec.fixed.sizes, batch_axes(spec)
    check_fixed_sizes(spec, measure_axes(spec, arrays))

    def pad(name: str, array: np.ndarray) -> np.ndarray:
        for index, axis in enumerate(spec.inputs[name].shape):
            if axis in fixed and array.shape[index]:
                widths = [(0, (fixed[str(axis)] - size) * (at == index)) for at, size in enumerate(array.shape)]
                array = np.pad(array, widths, "edge") if axis in batches else np.pad(array, widths)
        return array

    return {name: pad(name, array) for name, array in arrays.items()}


def crop_outputs(spec: ForwardSpec, outputs: Arrays, sizes: Mapping[str, int]) -> Arrays:
    """Crop `outputs` to the shapes that they would have for unpadded inputs of `sizes`."""
    shapes = spec.fixed.outputs if spec.fixed else {}
    # Two towers may give an output of one name, whose shape is then recorded with the batch axis of only one of them.
    if len(rows := {sizes[axis] for axis in batch_axes(spec) & sizes.keys()}) == 1:
        sizes = {**dict.fromkeys(batch_axes(spec), rows.pop()), **sizes}

    def to_slice(dim: int | str | None) -> slice:
        size = ir.SymbolicDim(dim).evaluate(sizes) if isinstance(dim, str) else None
        return slice(size if isinstance(size, int) else None)

    return {
        name: array[tuple(map(to_slice, shapes[name]))] if shapes.get(name) else array
        for name, array in outputs.items()
    }


def check_fixed_sizes(spec: ForwardSpec, sizes: Mapping[str, int]) -> None:
    """Refuse sizes that no padding can bring to the fixed ones."""
    for axis, size in sizes.items():
        fixed = spec.fixed.sizes.get(axis, size) if spec.fixed else size
        if size > fixed:
            raise Error(
                f"The input's {axis} is {size}, and fix_shapes has fixed it at {fixed}. "
                "Split the input up, or undo that step and choose a larger size."
            )
        if size < fixed and axis not in batch_axes(spec) | masked_axes(spec):
            raise Error(f"The input's {axis} is {size}. fix_shapes has fixed it at {fixed}, with no mask to pad by.")


def run_chain(engine: Engine, spec: ForwardSpec, arrays: Arrays) -> Arrays:
    """Run each graph for which the inputs suffice, so that one tower of several can be used alone.

    `arrays` have been validated. Where shapes are fixed they are padded, whether or not that changes the result.
    """
    bundle = engine.bundle
    known = fill_defaults(spec, arrays)
    parts = _select_graphs(bundle, spec, set(arrays), set(known))
    known = pad_to_fixed_shapes(spec, known)
    results: Arrays = {}
    for part in parts:
        taken = _list_inputs(bundle, part)
        made = engine.runner(part).run({name: known[name] for name in taken})
        results = {name: array for name, array in results.items() if name in spec.outputs or name not in taken} | made
        known |= made
    return crop_outputs(spec, results, measure_axes(spec, arrays))


def _select_graphs(bundle: Bundle, spec: ForwardSpec, given: set[str], known: set[str]) -> list[str]:
    """List the graphs that can run on the `known` inputs. Each input that the user has `given` must be used."""
    parts, unused = [], set(given)
    for part in bundle:
        taken, made = set(_list_inputs(bundle, part)), set(map(name_of, bundle[part].graph.outputs))
        if taken <= known:
            if twice := made & known:
                raise Error(
                    f"The {part} would make {min(twice)} from {', '.join(sorted(taken & given))}, and the other "
                    "inputs give that already. Pass one or the other."
                )
            parts.append(part)
            known, unused = known | made, unused - taken
    if unused or not parts:
        raise _missing_input_error(bundle, spec, unused, known)
    return parts


def _missing_input_error(bundle: Bundle, spec: ForwardSpec, unused: set[str], known: set[str]) -> Error:
    readers = [part for part in bundle if not unused or unused & set(_list_inputs(bundle, part))]
    if not readers:
        return Error(f"No graph takes {min(unused)} any more. Leave it out.")
    missing = [name for name in _list_inputs(bundle, readers[0]) if name not in known]
    required = [name for name in missing if name not in spec.inputs or spec.inputs[name].default is None]
    either = [name for name, each in spec.inputs.items() if each.empty_along]
    wanted = " and ".join(required) or " or ".join(either or missing)
    return Error(f"run() needs {wanted}, by keyword. s.processor makes the inputs from texts, images or audio.")


def _list_inputs(bundle: Bundle, part: str) -> list[str]:
    return [name_of(value) for value in required_inputs(bundle[part].graph)]
