"""Feed a graph by its own input names, with no knowledge of the model behind it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.base.errors import Error, unknown_name_error
from nbtools.data import inputs
from nbtools.data.inputs import cast_safely
from nbtools.graph.analysis.generation_nodes import SEARCH_OPERATORS
from nbtools.graph.io.protos import get_map_dtypes
from nbtools.graph.provenance import EQUAL_AXES
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.runtime.engine import Engine


def run_graph(engine: Engine, given: Mapping[str, Any]) -> dict[str, Any]:
    """Run a bundle of one graph on inputs that are given by name."""
    (part,) = engine.bundle
    feeds = build_feeds(engine.bundle[part].graph, given)
    _check_equal_axes(engine.bundle[part], feeds)
    return engine.runner(part).run(feeds)


def build_feeds(graph: ir.Graph, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check that `given` has the inputs of `graph`, and convert each to the type that the graph takes.

    A sequence is a list and a map is a dict. An input of optional type may be left out, or be `None`.
    """
    values = {name_of(value): value for value in graph.inputs}
    if unknown := [name for name in given if name not in values]:
        raise unknown_name_error("input", unknown[0], values)
    needed = (value for value in required_inputs(graph) if not isinstance(value.type, ir.OptionalType))
    if missing := [_describe_input(value) for value in needed if value.name not in given]:
        raise Error(f"The graph also needs {', '.join(missing)}. Pass each by keyword.")
    converted = {name: _convert(name, values[name].type, each) for name, each in given.items()}
    feeds = {name: each for name, each in converted.items() if each is not None}
    empty = [name for name, each in feeds.items() if isinstance(each, np.ndarray) and not each.size]
    if empty and (search := next((node for node in graph.all_nodes() if node.op_type in SEARCH_OPERATORS), None)):
        raise Error(f"{empty[0]} is empty, which would make {search.op_type} crash. Give it a row with a token.")
    return feeds


def _check_equal_axes(model: ir.Model, feeds: Mapping[str, Any]) -> None:
    """Refuse inputs whose axes of the same name differ in size, if `simplify` relied on their being equal.

    ONNX Runtime allows that, and the simplified graph would then return wrong results without an error.
    """
    names = model.metadata_props.get(EQUAL_AXES, "").splitlines()
    seen: dict[str, tuple[int, str]] = {}
    for value in (value for value in model.graph.inputs if names and isinstance(feeds.get(name_of(value)), np.ndarray)):
        for axis, size in zip(dims_of(value) or [], feeds[name_of(value)].shape, strict=False):
            earlier, other = seen.setdefault(str(axis), (size, name_of(value)))
            if axis in names and earlier != size:
                raise Error(
                    f"The file calls an axis of {other} and one of {value.name} {axis!r}, and simplify relied on their "
                    f"being equal, but they are {earlier} and {size}. Undo that step, or give each axis its own name."
                )


def _describe_input(value: ir.Value) -> str:
    return f"{value.name} {dims_of(value)}" if isinstance(value.type, ir.TensorType) else name_of(value)


def _convert(name: str, value_type: ir.TypeProtocol | None, given: Any) -> Any:
    """Convert what was given for one input to the form in which ONNX Runtime takes its type."""
    if isinstance(value_type, ir.OptionalType):
        return None if given is None else _convert(name, value_type.elem_type, given)
    if isinstance(value_type, ir.SequenceType):
        if not isinstance(given, list | tuple) and not inputs.shape_of(given):
            raise Error(f"{name} is a sequence, and got {type(given).__name__}. Pass a list.")
        return [_convert(f"{name}[{index}]", value_type.elem_type, each) for index, each in enumerate(given)]
    if dtypes := get_map_dtypes(value_type):
        if not isinstance(given, Mapping):
            raise Error(f"{name} is a map, and got {type(given).__name__}. Pass a dict.")
        keys = cast_safely(f"A key of {name}", list(given), dtypes[0].numpy())
        values = cast_safely(f"A value of {name}", list(given.values()), dtypes[1].numpy())
        return dict(zip(keys.tolist(), values.tolist(), strict=True))
    if isinstance(given, ort.OrtValue) and not isinstance(value_type, ir.TensorType):
        return given
    if value_type is None or not value_type.dtype:
        return inputs.as_array(name, given)
    return cast_safely(name, given, value_type.dtype.numpy())
