"""A node's attributes in a form that compares by meaning, and in words."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from nbtools.graph.weights import Contents, dtype_name, type_of

_Type = ir.AttributeType
_NAMES_A_DTYPE = {"to", "dtype", "output_dtype"}


def canonical_attributes(node: ir.Node, opsets: Mapping[str, int], contents: Contents) -> dict[str, Hashable]:
    """Without those that repeat the operator's default, since some tools write every default out."""
    if not node.attributes:
        return {}
    defaults = _defaults(node.domain, node.op_type, opsets.get(node.domain))
    found = canonical(node.attributes.values(), contents)
    return {name: value for name, value in found.items() if name not in defaults or defaults[name] != value}


def canonical(attributes: Iterable[ir.Attr], contents: Contents) -> dict[str, Hashable]:
    return {attribute.name: (attribute.type, _value(attribute, contents)) for attribute in attributes}


def _value(attribute: ir.Attr, contents: Contents) -> Hashable:
    value = attribute.value
    if attribute.is_ref() or value is None:
        return "from the caller", attribute.ref_attr_name
    match attribute.type:
        case _Type.INT:
            return int(value)
        case _Type.INTS:
            return tuple(map(int, value))
        case _Type.FLOAT | _Type.FLOATS:
            # A file holds 32 bits of what is a double in memory; and by its bits, NaN equals itself.
            with np.errstate(over="ignore"):
                return np.asarray(value, np.float32).tobytes()
        case _Type.STRING | _Type.STRINGS:
            texts = [value] if attribute.type == _Type.STRING else value
            return tuple(text.encode() if isinstance(text, str) else text for text in texts)
        case _Type.TENSOR:
            return contents.number(value)
        case _Type.TENSORS:
            return tuple(map(contents.number, value))
        case _Type.GRAPH | _Type.GRAPHS:
            # What is inside has vertices of its own.
            return len(subgraphs_of(attribute))
    return repr(value)


@cache
def _default_attributes(domain: str, op_type: str, opset: int | None) -> dict[str, ir.Attr]:
    if opset is None or not onnx.defs.has(op_type, opset, domain):
        return {}
    declared = onnx.defs.get_schema(op_type, opset, domain).attributes
    return {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in declared.items()
        if attribute.default_value.type not in (_Type.UNDEFINED, _Type.TENSOR)
    }


@cache
def _defaults(domain: str, op_type: str, opset: int | None) -> dict[str, Hashable]:
    return canonical(_default_attributes(domain, op_type, opset).values(), Contents())


def subgraphs_of(attribute: ir.Attr) -> dict[str, ir.Graph]:
    if attribute.type not in (_Type.GRAPH, _Type.GRAPHS) or attribute.is_ref():
        return {}
    if attribute.type == _Type.GRAPH:
        return {attribute.name: attribute.value}
    return {f"{attribute.name}[{index}]": graph for index, graph in enumerate(attribute.value)}


def spell_attribute(attribute: ir.Attr | None) -> str:
    if attribute is None:
        return "default"
    if attribute.is_ref():
        return f"@{attribute.ref_attr_name}"
    if attribute.type == _Type.INT and attribute.name in _NAMES_A_DTYPE and attribute.value in set(ir.DataType):
        return dtype_name(ir.DataType(attribute.value))
    if attribute.type == _Type.TENSOR:
        return spell_tensor(attribute.value)
    if attribute.type in (_Type.FLOAT, _Type.FLOATS):
        return _spell_array(np.asarray(attribute.value, np.float32))
    if subgraphs_of(attribute):
        return "a subgraph"
    return _shortened(repr(list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value))


def spell_tensor(tensor: ir.TensorProtocol) -> str:
    """Its values if they are few, and else its type."""
    return _spell_array(tensor.numpy()) if 0 < tensor.size <= 8 else type_of(tensor)


def _spell_array(array: np.ndarray) -> str:
    # `str` of a NumPy scalar has just the digits that tell it from its neighbours.
    values = ", ".join(map(str, array.flat))
    return _shortened("[" * array.ndim + values + "]" * array.ndim)


def _shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."
