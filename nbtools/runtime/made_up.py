"""Inputs for a graph of which nothing is known but its ports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.graph.values import dims_of, name_of, required_inputs

_LENGTH = 8
_IDS = 50


def made_up(graph: ir.Graph, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    sizes = {
        dim: size
        for value in graph.inputs
        for dim, size in zip(dims_of(value) or [], np.shape(given.get(name_of(value), 0)), strict=False)
        if isinstance(dim, str)
    }
    random, arrays = np.random.default_rng(0), {}
    for value in required_inputs(graph):
        dims, name = dims_of(value), name_of(value)
        if name in given:
            continue
        if dims is None or value.dtype in (None, ir.DataType.STRING) or not isinstance(value.type, ir.TensorType):
            raise Error(f"No sample can be made up for the input {name}. Pass it to parity() by keyword.")
        shape = [
            dim if isinstance(dim, int) and dim >= 0 else sizes.setdefault(str(dim or axis), _size(name, axis))
            for axis, dim in enumerate(dims)
        ]
        arrays[name] = _values(name, value.type.dtype, shape, random).astype(value.type.dtype.numpy())
    return arrays


def _size(name: str, axis: int) -> int:
    """One row. A cache is empty, since only then does a mask as long as the tokens fit it."""
    return 1 if axis == 0 else 0 if name.startswith("past") else _LENGTH


def _values(name: str, dtype: ir.DataType, shape: list[int], random: np.random.Generator) -> np.ndarray:
    """A foreign file has no roles, so its names are all there is to go by."""
    if "mask" in name or dtype == ir.DataType.BOOL:
        return np.ones(shape)
    if dtype.is_floating_point():
        return random.uniform(0.1, 1, shape)
    if "length" in name:
        return np.full(shape, _LENGTH)
    return random.integers(0, _IDS if name in ("input", "input_ids") else 2, shape)
