"""Find out, by running the graphs, along which fixed axes padding leaves the outputs as they are."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import FixedShapes, ForwardSpec
from nbtools.data.dummy_inputs import draw_dummy_inputs
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import absolute_errors, compute_tolerance
from nbtools.graph.values import name_of, required_inputs
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward_pass import (
    batch_axes,
    check_fixed_sizes,
    crop_outputs,
    masked_axes,
    measure_axes,
    pad_to_fixed_shapes,
    run_chain,
    validate_inputs,
)

# Rows that affect each other do so in a small batch too.
_MAX_ROWS = 4
# An error still counts as rounding at this many times what changing the inputs' last bit does to the outputs.
_NOISE_FACTOR = 8
# A lossy graph rounds its activations coarsely, so another order of summation can move it this far (relative RMS).
_LOSSY_TOLERANCE = 0.02

_paddable_axes: WeakKeyDictionary[Engine, dict[str, bool]] = WeakKeyDictionary()


def run_forward_pass(engine: Engine, given: Mapping[str, Any]) -> Arrays:
    """Validate the PyTorch model's keywords, pad them where shapes are fixed and that is safe, and run the graphs."""
    spec = engine.bundle.forward_spec
    arrays = validate_inputs(spec, given)
    check_padding(engine, spec, arrays)
    return run_chain(engine, spec, arrays)


def check_padding(engine: Engine, spec: ForwardSpec, arrays: Arrays) -> None:
    """Refuse inputs that would have to be padded along an axis where that changes the result."""
    if spec.fixed is None:
        return
    sizes = measure_axes(spec, arrays)
    check_fixed_sizes(spec, sizes)
    for axis, size in sizes.items():
        fixed = spec.fixed.sizes.get(axis, size)
        if size < fixed and not can_pad(engine, axis):
            raise Error(
                f"The input's {axis} is {size}, and fix_shapes has fixed it at {fixed}. Padding it could change this "
                f"model's result, so that is not done for you. Fix the {axis} at {size} or leave it dynamic; or, if "
                f"you accept the change, pad the input to {fixed} yourself."
            )


def can_pad(engine: Engine, axis: str) -> bool:
    """Whether `run` may pad along the fixed `axis`. The graphs run at most once for each engine to answer that."""
    answers = _paddable_axes.setdefault(engine, {})
    if axis not in answers:
        answers[axis] = _is_safe_to_pad(engine, axis)
    return answers[axis]


def is_padding_exact(engine: Engine, fixed: FixedShapes, axis: str) -> bool:
    """Compare padded with unpadded runs of graphs in which `axis` is still dynamic. `fixed` is how it will be fixed."""
    spec = engine.bundle.forward_spec
    is_batch = axis in batch_axes(spec)
    full = min(fixed.sizes[axis], _MAX_ROWS) if is_batch else fixed.sizes[axis]
    earlier = spec.fixed.sizes if spec.fixed else {}
    padding = replace(spec, fixed=replace(fixed, sizes={**earlier, axis: full}))
    for size in _list_smaller_sizes(spec, axis, full):
        progress.report(f"padding the {axis} from {size} to {full}")
        for arrays in _draw_inputs(engine.bundle, spec, axis, size):
            expected, actual = run_chain(engine, spec, arrays), run_chain(engine, padding, arrays)
            if not _is_within_tolerance(actual, expected) and not _is_rounding(engine, spec, arrays, actual, expected):
                return False
    return True


def _is_safe_to_pad(engine: Engine, axis: str) -> bool:
    spec = engine.bundle.forward_spec
    assert spec.fixed is not None
    recorded = spec.fixed.paddable.get(axis)
    is_batch = axis in batch_axes(spec)
    if recorded is False or not (is_batch or axis in masked_axes(spec)):
        return False
    # Exact steps keep what fix_shapes found. Dynamic quantization takes its scales from the padding as well, but a
    # batch is filled with copies of a row, and those leave every minimum and maximum as it was.
    if recorded and (is_batch or not engine.bundle.lossy):
        return True
    if recorded is None and not is_batch and _may_count_padding(engine.bundle, spec, spec.fixed, axis):
        return False
    return _ignores_padded_values(engine, spec, spec.fixed, axis)


def _ignores_padded_values(engine: Engine, spec: ForwardSpec, fixed: FixedShapes, axis: str) -> bool:
    """Whether other values in the padding leave the outputs as they are. A fixed graph cannot run without any."""
    full = fixed.sizes[axis]
    is_batch = axis in batch_axes(spec)
    for size in _list_smaller_sizes(spec, axis, full):
        progress.report(f"trying the padding of the {axis}")
        for arrays in _draw_inputs(engine.bundle, spec, axis, full if is_batch else size):
            real = {name: _take_along_axis(spec, name, array, axis, np.arange(size)) for name, array in arrays.items()}
            # Repeating the real tokens brings in no new end token, by which a model may choose where to pool.
            other = pad_to_fixed_shapes(spec, real) | {
                name: _take_along_axis(spec, name, array, axis, np.arange(full))
                for name, array in arrays.items()
                if is_batch or spec.inputs[name].kind != "mask"
            }
            usual = run_chain(engine, spec, real)
            varied = crop_outputs(spec, run_chain(engine, spec, other), measure_axes(spec, real))
            if not _is_within_tolerance(
                varied, {name: array for name, array in usual.items() if name in fixed.outputs}
            ):
                return False
    return True


def _may_count_padding(bundle: Bundle, spec: ForwardSpec, fixed: FixedShapes, axis: str) -> bool:
    """Whether a signal, or anything in custom code, is pooled. Only an unpadded run would show zeros in a mean."""
    config = json.loads(bundle.assets.get("config.json", b"{}"))
    is_custom = bundle.origin.family == "general" and (not config or "auto_map" in config)
    is_signal = any(each.kind == "values" and axis in each.shape for each in spec.inputs.values())
    return (is_signal or is_custom) and any(axis not in str(fixed.outputs.get(name, axis)) for name in spec.outputs)


def _take_along_axis(spec: ForwardSpec, name: str, array: np.ndarray, axis: str, indices: np.ndarray) -> np.ndarray:
    for index, dim in enumerate(spec.inputs[name].shape):
        array = array.take(indices, index, mode="wrap") if dim == axis else array
    return array


def _list_smaller_sizes(spec: ForwardSpec, axis: str, full: int) -> list[int]:
    """List the sizes to pad from: much padding shows most faults, and a little shows a stride that reads too far."""
    least = spec.axes[axis].least
    return sorted({size for size in (max(least, full // 4), full // 2 + 1, full - 1) if least <= size < full})


def _draw_inputs(bundle: Bundle, spec: ForwardSpec, axis: str, size: int) -> Iterator[Arrays]:
    """Yield dummy inputs: one set for all graphs, or one for each if they are alternatives with the same output."""
    made = [name_of(value) for model in bundle.values() for value in model.graph.outputs]
    groups = [{name_of(value) for value in required_inputs(model.graph)} for model in bundle.values()]
    sizes = {name: each.typical for name, each in spec.axes.items()} | (spec.fixed.sizes if spec.fixed else {})
    for group in groups if len(set(made)) < len(made) else [set().union(*groups)]:
        inputs = {name: each for name, each in spec.inputs.items() if name in group and name not in made}
        if any(axis in each.shape for each in inputs.values()):
            yield draw_dummy_inputs(inputs, spec.axes, sizes | {axis: size}, False)


def _is_within_tolerance(actual: Arrays, expected: Mapping[str, np.ndarray]) -> bool:
    return all(_largest_error(actual[name], array) <= compute_tolerance(array) for name, array in expected.items())


def _largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    return float(
        np.where((actual != actual) & (expected != expected), 0, absolute_errors(actual, expected)).max(initial=0)
    )


def _is_rounding(engine: Engine, spec: ForwardSpec, arrays: Arrays, actual: Arrays, expected: Arrays) -> bool:
    """Whether a difference beyond the usual tolerance is still this graph's own rounding."""
    nudged = {
        name: np.nextafter(array, array + 1)
        if spec.inputs[name].kind == "values" and array.dtype.kind == "f"
        else array
        for name, array in arrays.items()
    }
    noisy = run_chain(engine, spec, nudged)
    for name, array in expected.items():
        error = _largest_error(actual[name], array)
        if error <= max(compute_tolerance(array), _NOISE_FACTOR * _largest_error(noisy[name], array)):
            continue
        if not engine.bundle.lossy or error == np.inf:
            return False
        error_norm = np.linalg.norm(absolute_errors(actual[name], array))
        if error_norm > _LOSSY_TOLERANCE * np.linalg.norm(array.astype(np.float64)):
            return False
    return True
