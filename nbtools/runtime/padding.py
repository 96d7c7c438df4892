"""Smaller inputs on their way through a graph of fixed shapes, and its outputs cut back to size."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.forward import ForwardFacts
from nbtools.runtime.feeding import Arrays, sizes_of


def masked_axes(facts: ForwardFacts) -> set[str]:
    """The lengths along which a mask tells the model what is padding."""
    masks = [each.shape for each in facts.inputs.values() if each.kind == "mask"]
    return {axis for shape in masks for axis in shape[1:] if isinstance(axis, str)}


def batch_axes(facts: ForwardFacts) -> set[str]:
    return {each.shape[0] for each in facts.inputs.values() if each.shape and isinstance(each.shape[0], str)}


def padded(facts: ForwardFacts, arrays: Arrays) -> Arrays:
    """A batch is filled up with its last row, and a length with zeros, which a mask reads as padding."""
    if facts.fixed is None:
        return dict(arrays)
    fixed, batches = facts.fixed.sizes, batch_axes(facts)
    check_fixed_sizes(facts, sizes_of(facts, arrays))

    def filled(name: str, array: np.ndarray) -> np.ndarray:
        for index, axis in enumerate(facts.inputs[name].shape):
            if axis in fixed and array.shape[index]:
                widths = [(0, (fixed[str(axis)] - size) * (at == index)) for at, size in enumerate(array.shape)]
                array = np.pad(array, widths, "edge") if axis in batches else np.pad(array, widths)
        return array

    return {name: filled(name, array) for name, array in arrays.items()}


def cropped(facts: ForwardFacts, outputs: Arrays, sizes: Mapping[str, int]) -> Arrays:
    """`outputs` in the shapes that they would have for inputs of `sizes`."""
    shapes = facts.fixed.outputs if facts.fixed else {}
    # Two towers may give an output of one name, whose shape is then recorded with the batch axis of only one of them.
    if len(rows := {sizes[axis] for axis in batch_axes(facts) & sizes.keys()}) == 1:
        sizes = {**dict.fromkeys(batch_axes(facts), rows.pop()), **sizes}

    def kept(dim: int | str | None) -> slice:
        size = ir.SymbolicDim(dim).evaluate(sizes) if isinstance(dim, str) else None
        return slice(size if isinstance(size, int) else None)

    return {
        name: array[tuple(map(kept, shapes[name]))] if shapes.get(name) else array for name, array in outputs.items()
    }


def check_fixed_sizes(facts: ForwardFacts, sizes: Mapping[str, int]) -> None:
    """Refuse sizes that no padding can bring to the fixed ones."""
    for axis, size in sizes.items():
        fixed = facts.fixed.sizes.get(axis, size) if facts.fixed else size
        if size > fixed:
            raise Error(
                f"The input's {axis} is {size}, and fix_shapes has fixed it at {fixed}. "
                "Split the input up, or undo that step and choose a larger size."
            )
        if size < fixed and axis not in batch_axes(facts) | masked_axes(facts):
            raise Error(f"The input's {axis} is {size}. fix_shapes has fixed it at {fixed}, with no mask to pad by.")
