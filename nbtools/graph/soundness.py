"""The little that every reader here takes for granted. `onnx.checker` asks for more than real files give."""

from __future__ import annotations

from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from nbtools.graph.contents import graphs_of


def check_nodes(model: ir.Model) -> None:
    for node in (node for graph in graphs_of(model) for node in graph):
        if fault := _fault(node):
            raise ValueError(f"the {node.op_type} node {node.name or ''!r} {fault}")


def _fault(node: ir.Node) -> str | None:
    if node.op_type == "Constant" and len(node.outputs) != 1:
        return "must have one output"
    for name, attribute in node.attributes.items():
        wanted = _attribute_types(node.domain, node.op_type).get(name, attribute.type)
        if not attribute.is_ref() and (attribute.type != wanted or wanted == ir.AttributeType.UNDEFINED):
            return f"has an attribute {name!r} of the wrong type"
    return None


@cache
def _attribute_types(domain: str, op_type: str) -> dict[str, int]:
    """Only of the operators whose attributes are read even to count, compare or draw a graph."""
    if domain or op_type not in ("Constant", "ConstantOfShape"):
        return {}
    declared: Any = onnx.defs.get_schema(op_type).attributes.items()
    return {name: int(each.type) for name, each in declared}
