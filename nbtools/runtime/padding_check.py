"""Find out, by running the graphs, along which fixed axes padding leaves the outputs as they are."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.rounding import allowed_error, errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.forward import FixedShapes, ForwardFacts
from nbtools.graph.values import name_of, required_inputs
from nbtools.runtime.chain import run_chain
from nbtools.runtime.engine import Engine
from nbtools.runtime.feeding import Arrays, sizes_of
from nbtools.runtime.made_up import drawn
from nbtools.runtime.padding import batch_axes, check_fixed_sizes, cropped, masked_axes, padded

# Rows that affect each other do so in a small batch too.
_MOST_ROWS = 4
# How many times a model's response to the last bit of its inputs still counts as rounding.
_NOISE_FACTOR = 8
# A lossy graph rounds its activations coarsely, so another order of summation can move it this far (relative RMS).
_LOSSY_TOLERANCE = 0.02

_answers: WeakKeyDictionary[Engine, dict[str, bool]] = WeakKeyDictionary()


def check_padding(engine: Engine, facts: ForwardFacts, arrays: Arrays) -> None:
    """Refuse inputs that would have to be padded along an axis where that changes the result."""
    if facts.fixed is None:
        return
    sizes = sizes_of(facts, arrays)
    check_fixed_sizes(facts, sizes)
    for axis, size in sizes.items():
        fixed = facts.fixed.sizes.get(axis, size)
        if size < fixed and not can_pad(engine, axis):
            raise Error(
                f"The input's {axis} is {size}, and fix_shapes has fixed it at {fixed}. Padding it could change this "
                f"model's result, so that is not done for you. Fix the {axis} at {size} or leave it dynamic; or, if "
                f"you accept the change, pad the input to {fixed} yourself."
            )


def can_pad(engine: Engine, axis: str) -> bool:
    """Whether `run` may pad along the fixed `axis`. The graphs run at most once for each engine to answer that."""
    answers = _answers.setdefault(engine, {})
    if axis not in answers:
        answers[axis] = _decide(engine, axis)
    return answers[axis]


def is_padding_exact(engine: Engine, fixed: FixedShapes, axis: str) -> bool:
    """Compare padded with unpadded runs of graphs in which `axis` is still dynamic. `fixed` is how it will be fixed."""
    facts = engine.bundle.forward
    assert facts is not None
    is_batch = axis in batch_axes(facts)
    full = min(fixed.sizes[axis], _MOST_ROWS) if is_batch else fixed.sizes[axis]
    earlier = facts.fixed.sizes if facts.fixed else {}
    padding = replace(facts, fixed=replace(fixed, sizes={**earlier, axis: full}))
    for size in _smaller_sizes(facts, axis, full):
        progress.report(f"padding the {axis} from {size} to {full}")
        for arrays in _dummy_inputs(engine.bundle, facts, axis, size):
            expected, actual = run_chain(engine, facts, arrays), run_chain(engine, padding, arrays)
            if not _agree(actual, expected) and not _is_rounding(engine, facts, arrays, actual, expected):
                return False
    return True


def _decide(engine: Engine, axis: str) -> bool:
    facts = engine.bundle.forward
    assert facts is not None
    assert facts.fixed is not None
    recorded, is_batch = facts.fixed.paddable.get(axis), axis in batch_axes(facts)
    if recorded is False or not (is_batch or axis in masked_axes(facts)):
        return False
    # Exact steps keep what fix_shapes found. Dynamic quantization takes its scales from the padding as well, but a
    # batch is filled with copies of a row, and those leave every minimum and maximum as it was.
    if recorded and (is_batch or not engine.bundle.lossy):
        return True
    if recorded is None and not is_batch and _may_count_padding(engine.bundle, facts, facts.fixed, axis):
        return False
    return _ignores_padded_values(engine, facts, facts.fixed, axis)


def _ignores_padded_values(engine: Engine, facts: ForwardFacts, fixed: FixedShapes, axis: str) -> bool:
    """A fixed graph cannot run without padding, but it can run with other values in the padding."""
    full, is_batch = fixed.sizes[axis], axis in batch_axes(facts)
    for size in _smaller_sizes(facts, axis, full):
        progress.report(f"trying the padding of the {axis}")
        for arrays in _dummy_inputs(engine.bundle, facts, axis, full if is_batch else size):
            real = {name: _take(facts, name, array, axis, np.arange(size)) for name, array in arrays.items()}
            # Repeating the real tokens brings in no new end token, by which a model may choose where to pool.
            other = padded(facts, real) | {
                name: _take(facts, name, array, axis, np.arange(full))
                for name, array in arrays.items()
                if is_batch or facts.inputs[name].kind != "mask"
            }
            usual = run_chain(engine, facts, real)
            varied = cropped(facts, run_chain(engine, facts, other), sizes_of(facts, real))
            if not _agree(varied, {name: array for name, array in usual.items() if name in fixed.outputs}):
                return False
    return True


def _may_count_padding(bundle: Bundle, facts: ForwardFacts, fixed: FixedShapes, axis: str) -> bool:
    """Whether a signal, or anything in custom code, is pooled. Zeros in a mean show only beside an unpadded run."""
    config = json.loads(bundle.assets.get("config.json", b"{}"))
    is_custom = bundle.origin.family == "general" and (not config or "auto_map" in config)
    is_signal = any(each.kind == "values" and axis in each.shape for each in facts.inputs.values())
    return (is_signal or is_custom) and any(axis not in str(fixed.outputs.get(name, axis)) for name in facts.outputs)


def _take(facts: ForwardFacts, name: str, array: np.ndarray, axis: str, indices: np.ndarray) -> np.ndarray:
    for index, dim in enumerate(facts.inputs[name].shape):
        array = array.take(indices, index, mode="wrap") if dim == axis else array
    return array


def _smaller_sizes(facts: ForwardFacts, axis: str, full: int) -> list[int]:
    """Mostly padding, which shows the most; and hardly any, where a stride may take in one position too many."""
    least = facts.axes[axis].least
    return sorted({size for size in (max(least, full // 4), full // 2 + 1, full - 1) if least <= size < full})


def _dummy_inputs(bundle: Bundle, facts: ForwardFacts, axis: str, size: int) -> Iterator[Arrays]:
    """One set for all graphs, or one for each where they are alternatives that give the same output."""
    made = [name_of(value) for model in bundle.values() for value in model.graph.outputs]
    groups = [{name_of(value) for value in required_inputs(model.graph)} for model in bundle.values()]
    sizes = {name: each.typical for name, each in facts.axes.items()} | (facts.fixed.sizes if facts.fixed else {})
    for group in groups if len(set(made)) < len(made) else [set().union(*groups)]:
        inputs = {name: each for name, each in facts.inputs.items() if name in group and name not in made}
        if any(axis in each.shape for each in inputs.values()):
            yield drawn(inputs, facts.axes, sizes | {axis: size}, False)


def _agree(actual: Arrays, expected: Mapping[str, np.ndarray]) -> bool:
    return all(_largest_error(actual[name], array) <= allowed_error(array) for name, array in expected.items())


def _largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    return float(np.where((actual != actual) & (expected != expected), 0, errors(actual, expected)).max(initial=0))


def _is_rounding(engine: Engine, facts: ForwardFacts, arrays: Arrays, actual: Arrays, expected: Arrays) -> bool:
    """Whether a difference beyond the usual tolerance is still this graph's own rounding."""
    nudged = {
        name: np.nextafter(array, array + 1)
        if facts.inputs[name].kind == "values" and array.dtype.kind == "f"
        else array
        for name, array in arrays.items()
    }
    noisy = run_chain(engine, facts, nudged)
    for name, array in expected.items():
        error = _largest_error(actual[name], array)
        if error <= max(allowed_error(array), _NOISE_FACTOR * _largest_error(noisy[name], array)):
            continue
        if not engine.bundle.lossy or error == np.inf:
            return False
        if np.linalg.norm(errors(actual[name], array)) > _LOSSY_TOLERANCE * np.linalg.norm(array.astype(np.float64)):
            return False
    return True
