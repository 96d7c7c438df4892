"""Feed a graph by its own input names, with no knowledge of the model behind it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.data import inputs
from nbtools.data.inputs import cast_safely
from nbtools.graph.analysis.generation_nodes import SEARCH_OPERATORS
from nbtools.graph.provenance import EQUAL_AXES
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.runtime.engine import Engine


def run_graph(engine: Engine, given: Mapping[str, Any]) -> dict[str, Any]:
    """Run a bundle of one graph on inputs that are given by name."""
    (part,) = engine.bundle
    feeds = build_feeds(engine.bundle[part].graph, given)
    _check_equal_axes(engine.bundle[part], feeds)
    return engine.runner(part).run(feeds)


def build_feeds(graph: ir.Graph, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Check that `given` has the inputs of `graph`, and convert each to the type that the graph takes."""
    values = {name_of(value): value for value in graph.inputs}
    if unknown := [name for name in given if name not in values]:
        raise unknown_name_error("input", unknown[0], values)
    if missing := [f"{value.name} {dims_of(value)}" for value in required_inputs(graph) if value.name not in given]:
        raise Error(f"The graph also needs {', '.join(missing)}. Pass each by keyword.")
    feeds = {name: _to_input_array(values[name], array) for name, array in given.items()}
    empty = [name for name, array in feeds.items() if not array.size]
    if empty and (search := next((node for node in graph.all_nodes() if node.op_type in SEARCH_OPERATORS), None)):
        raise Error(f"{empty[0]} is empty, which would make {search.op_type} crash. Give it a row with a token.")
    return feeds


def _check_equal_axes(model: ir.Model, feeds: Mapping[str, np.ndarray]) -> None:
    """Refuse inputs whose axes of the same name differ in size, if `simplify` relied on their being equal.

    ONNX Runtime allows that, and the simplified graph would then return wrong results without an error.
    """
    names = model.metadata_props.get(EQUAL_AXES, "").splitlines()
    seen: dict[str, tuple[int, str]] = {}
    for value in (value for value in model.graph.inputs if names and value.name in feeds):
        for axis, size in zip(dims_of(value) or [], feeds[name_of(value)].shape, strict=False):
            earlier, other = seen.setdefault(str(axis), (size, name_of(value)))
            if axis in names and earlier != size:
                raise Error(
                    f"The file calls an axis of {other} and one of {value.name} {axis!r}, and simplify relied on their "
                    f"being equal, but they are {earlier} and {size}. Undo that step, or give each axis its own name."
                )


def _to_input_array(value: ir.Value, given: Any) -> np.ndarray:
    name = name_of(value)
    return inputs.as_array(name, given) if value.dtype is None else cast_safely(name, given, value.dtype.numpy())
