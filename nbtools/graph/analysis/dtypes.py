"""Element types by ONNX Runtime's own schemas, which also cover the operators that `onnx` does not know."""

from __future__ import annotations

from functools import cache
from typing import Any

import onnx_ir as ir
from onnxruntime.capi import _pybind_state

from nbtools.graph.weights import bodies_of

_BY_NAME = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


def schema_of(node: ir.Node, model: ir.Model) -> Any:
    """`None` for an operator that ONNX Runtime does not know, such as a call of one of the model's functions."""
    opset = model.opset_imports.get(node.domain, 1)
    return next((each for each in _schemas().get((node.domain, node.op_type), ()) if each.since_version <= opset), None)


def operator_names() -> set[str]:
    return {name for _, name in _schemas()}


def formal(parameters: list[Any], index: int) -> Any:
    """A schema's description of input or output `index`. The last one may stand for any number."""
    return parameters[min(index, len(parameters) - 1)]


def fill_in_dtypes(model: ir.Model) -> None:
    """Give a type to each value that has none, where its node's schema or attributes tell it."""
    model.graph.sort()
    _fill_in(model.graph, model)


def _fill_in(graph: ir.Graph, model: ir.Model) -> None:
    for value in graph.initializers.values():
        if value.type is None and value.const_value is not None:
            value.type = ir.TensorType(value.const_value.dtype)
    for node in graph:
        for body in (bodies := bodies_of(node)):
            _fill_in(body, model)
        for index, value in enumerate(node.outputs):
            if value.type is None and bodies:
                # A loop's body gives its condition first, so the two lists line up from the end.
                value.type = bodies[0].outputs[index - len(node.outputs)].type
            elif value.type is None and (dtype := _dtype(node, index, schema_of(node, model))):
                value.type = ir.TensorType(dtype)


def _dtype(node: ir.Node, index: int, schema: Any) -> ir.DataType | None:
    if schema is None:
        return None
    output = formal(schema.outputs, index)
    if len(output.types) == 1:
        return _BY_NAME.get(next(iter(output.types)))
    if stated := node.attributes.get_int("to") or node.attributes.get_int("dtype"):
        return ir.DataType(stated)
    if node.op_type in ("Constant", "ConstantOfShape"):
        tensor = node.attributes.get_tensor("value") or ir.convenience.get_const_tensor(node.outputs[0])
        return ir.DataType.FLOAT if tensor is None else tensor.dtype
    typed = [(formal(schema.inputs, at), value) for at, value in enumerate(node.inputs) if value and value.type]
    alike = [value for each, value in typed if each.typeStr == output.typeStr]
    possible = [value for _, value in typed if f"tensor({str(value.dtype).lower()})" in output.types]
    return next((value.dtype for value in alike + possible if isinstance(value.type, ir.TensorType)), None)


@cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    """Newest first."""
    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in sorted(_pybind_state.get_all_operator_schema(), key=lambda schema: -schema.since_version):
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas
