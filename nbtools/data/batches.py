"""Dicts of arrays as users hold them: a whole data set in one batch, or a row without its batch axis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.data.inputs import as_array
from nbtools.graph.values import dims_of, name_of

Shapes = Mapping[str, Sequence[int | str | None]]
"""The axes that the model declares for each input."""


def list_input_shapes(models: Iterable[ir.Model]) -> Shapes:
    """Collect the declared axes of each input that is a tensor of known rank."""
    inputs = (value for model in models for value in model.graph.inputs if isinstance(value.type, ir.TensorType))
    return {name_of(value): dims for value in inputs if (dims := dims_of(value)) is not None}


def split_batch(batch: Mapping[str, Any], shapes: Shapes, max_parts: int | None = None) -> list[Mapping[str, Any]]:
    """Split a batch into single rows, or into at most `max_parts` batches. A fixed batch size goes before both.

    Scalar inputs go into every part. A dict whose entries share no first axis stays whole.
    """
    entries = {name: each for name, each in batch.items() if each is not None and shapes.get(name) != []}
    ranks = {name: _find_rank(each) for name, each in entries.items()}
    if max(ranks.values(), default=0) < 2 or not all(ranks.values()) or _lacks_batch_axis(ranks, shapes):
        return [batch]
    rows, *others = set(map(len, entries.values()))
    fixed = {size for name in entries for size in shapes.get(name, ())[:1] if isinstance(size, int) and size > 0}
    if others or not rows or len(fixed) > 1:
        return [batch]
    size = fixed.pop() if fixed else -(-rows // (max_parts or rows))
    return [
        {**batch, **{name: each[start : start + size] for name, each in entries.items()}}
        for start in range(0, rows, size)
    ]


def add_batch_axis(example: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    """Complete a row of a preprocessed data set, whose arrays all lack their first axis."""
    ranks = {name: _find_rank(each) for name, each in example.items() if each is not None and shapes.get(name)}
    names = ranks if _lacks_batch_axis(ranks, shapes) else ()
    return {**example, **{name: as_array(name, example[name])[None] for name in names}}


def validate_shapes(arrays: Mapping[str, Any], shapes: Shapes) -> None:
    """Refuse an array whose rank or fixed sizes differ from those that the graph declares."""
    for name, array in arrays.items():
        if name in shapes and isinstance(array, np.ndarray):
            dims, shape = list(shapes[name]), list(array.shape)
            sizes = zip(dims, shape, strict=False)
            if len(dims) != len(shape) or any(isinstance(dim, int) and 0 <= dim != size for dim, size in sizes):
                raise Error(f"{name} has the shape {shape}, and the graph takes {dims}. Reshape it.")


def _lacks_batch_axis(ranks: Mapping[str, int], shapes: Shapes) -> bool:
    known = [name for name in ranks if name in shapes]
    return bool(known) and all(ranks[name] == len(shapes[name]) - 1 for name in known)


def _find_rank(value: Any) -> int:
    """Rows of token ids may differ in length, so only the first is looked at."""
    if isinstance(value, list | tuple):
        return 1 + (_find_rank(value[0]) if value else 0)
    return int(getattr(value, "ndim", 0))
