"""Infer dtypes from ONNX Runtime's operator schemas, which also cover the operators that `onnx` does not know."""

from __future__ import annotations

from functools import cache
from typing import Any

import onnx_ir as ir

from nbtools.compat.onnxruntime_schemas import OperatorSchema, list_operator_schemas
from nbtools.graph.weights import bodies_of

_DTYPES_BY_NAME = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


def get_schema(node: ir.Node, model: ir.Model) -> OperatorSchema:
    """Return the node's schema, or `None` if ONNX Runtime has none, as for a call of one of the model's functions."""
    opset = model.opset_imports.get(node.domain, 1)
    return next(
        (each for each in _load_schemas().get((node.domain, node.op_type), ()) if each.since_version <= opset), None
    )


def list_operator_names() -> set[str]:
    """Return the names of all operators that ONNX Runtime knows."""
    return {name for _, name in _load_schemas()}


def get_formal_parameter(parameters: list[Any], index: int) -> Any:
    """Get a schema's formal parameter for input or output `index`. The last one may be variadic."""
    return parameters[min(index, len(parameters) - 1)]


def fill_in_dtypes(model: ir.Model) -> None:
    """Give a type to each value that has none, where its node's schema or attributes tell it."""
    model.graph.sort()
    _fill_in_graph(model.graph, model)


def _fill_in_graph(graph: ir.Graph, model: ir.Model) -> None:
    for value in graph.initializers.values():
        if value.type is None and value.const_value is not None:
            value.type = ir.TensorType(value.const_value.dtype)
    for node in graph:
        for body in (bodies := bodies_of(node)):
            _fill_in_graph(body, model)
        for index, value in enumerate(() if node.op_type == "SequenceMap" else node.outputs):
            if value.type is None and bodies:
                # A loop's body gives its condition first, so the two lists line up from the end.
                value.type = bodies[0].outputs[index - len(node.outputs)].type
            elif value.type is None and (dtype := _infer_dtype(node, index, get_schema(node, model))):
                value.type = ir.TensorType(dtype)


def _infer_dtype(node: ir.Node, index: int, schema: OperatorSchema) -> ir.DataType | None:
    if schema is None:
        return None
    output = get_formal_parameter(schema.outputs, index)
    if len(output.types) == 1:
        return _DTYPES_BY_NAME.get(next(iter(output.types)))
    # Their attributes and inputs give the types of elements and positions. ONNX's own inference knows them.
    if node.op_type.startswith("Sequence"):
        return None
    if stated := node.attributes.get_int("to") or node.attributes.get_int("dtype"):
        return ir.DataType(stated)
    if node.op_type in ("Constant", "ConstantOfShape"):
        tensor = node.attributes.get_tensor("value") or ir.convenience.get_const_tensor(node.outputs[0])
        return ir.DataType.FLOAT if tensor is None else tensor.dtype
    given = [(get_formal_parameter(schema.inputs, at), value) for at, value in enumerate(node.inputs) if value]
    # If the input that decides has no type, another one, such as a shape or indices, must not stand in for it.
    alike = [value for each, value in given if each.typeStr == output.typeStr]
    possible = (value for _, value in given if f"tensor({str(value.dtype).lower()})" in output.types)
    return next((value.dtype for value in alike or possible if isinstance(value.type, ir.TensorType)), None)


@cache
def _load_schemas() -> dict[tuple[str, str], list[OperatorSchema]]:
    """Load the schemas by domain and operator, the newest version first."""
    schemas: dict[tuple[str, str], list[OperatorSchema]] = {}
    for schema in sorted(list_operator_schemas(), key=lambda schema: -schema.since_version):
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas
