"""What an operator takes, by its schema, and the attributes and constants that are built from a user's plain values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.compat.onnxruntime_schemas import OperatorSchema, list_operator_schemas
from nbtools.data.inputs import as_array, cast_safely
from nbtools.graph.analysis.dtypes import get_formal_parameter, get_schema
from nbtools.surgery.draft import MICROSOFT
from nbtools.surgery.hand_edits.arguments import parse_dtype

_Type = ir.AttributeType
# For each type of attribute: its entries' NumPy type, whether it is a list, and a phrase for it.
_PLAIN_TYPES: dict[ir.AttributeType, tuple[type, bool, str]] = {
    _Type.INT: (np.int64, False, "a whole number"),
    _Type.FLOAT: (np.float32, False, "a number"),
    _Type.STRING: (object, False, "a text"),
    _Type.INTS: (np.int64, True, "a list of whole numbers"),
    _Type.FLOATS: (np.float32, True, "a list of numbers"),
    _Type.STRINGS: (object, True, "a list of texts"),
}
EDITABLE_TYPES = (*_PLAIN_TYPES, _Type.TENSOR)
DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type", "softmax_precision")

_DOMAINS = ("", MICROSOFT, "ai.onnx.ml")


def list_operators(model: ir.Model) -> dict[str, str]:
    """Map each operator that `model` may use at its opsets to its domain. A standard one hides others of its name."""
    first = _find_first_versions()
    return {
        op_type: domain
        for domain in reversed(_DOMAINS)
        for op_type, version in first[domain].items()
        if version <= model.opset_imports.get(domain, 1)
    }


def find_domain(model: ir.Model, op_type: str) -> str:
    """Return the domain of the operator `op_type`, or raise if `model` cannot use it."""
    operators, version = list_operators(model), _find_first_versions()[""].get(op_type, 0)
    if version > (opset := model.opset_imports.get("", 1)):
        raise Error(
            f"{op_type} came with opset {version}, and this graph has opset {opset}. "
            f"Apply S.convert_opset({version}) first."
        )
    if op_type not in operators:
        raise unknown_name_error("operator", op_type, operators)
    return operators[op_type]


@cache
def _find_first_versions() -> dict[str, dict[str, int]]:
    first: dict[str, dict[str, int]] = {domain: {} for domain in _DOMAINS}
    for schema in sorted(list_operator_schemas(), key=lambda schema: -schema.since_version):
        # ONNX Runtime also registers some of its own operators in the standard domain, where onnx.checker rejects them.
        if schema.domain == MICROSOFT or (schema.domain in first and onnx.defs.has(schema.name, schema.domain)):
            first[schema.domain][schema.name] = schema.since_version
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == "" and schema.name in first[""]:
            first[""][schema.name] = _find_first_standard_version(schema.name)
    return first


@cache
def _find_first_standard_version(op_type: str) -> int:
    return next(opset for opset in range(1, onnx.defs.onnx_opset_version() + 1) if onnx.defs.has(op_type, opset, ""))


def list_attribute_types(node: ir.Node, model: ir.Model) -> dict[str, ir.AttributeType]:
    """Map the attributes that `node` has or may have to their types. With no schema, only the first are known."""
    schema = get_schema(node, model)
    declared = {} if schema is None else {name: _Type(int(each.type)) for name, each in schema.attributes.items()}
    return {name: each.type for name, each in node.attributes.items()} | declared


def find_attribute_type(node: ir.Node, model: ir.Model, name: str) -> ir.AttributeType:
    """Return the type of the node's attribute `name`, or raise if it can have none of that name."""
    if name in (types := list_attribute_types(node, model)):
        return types[name]
    schema = get_schema(node, model)
    # Newer opsets turned many attributes into inputs, such as the `min` of Clip and the `axes` of Squeeze.
    if name in (inputs := [] if schema is None else [each.name for each in schema.inputs]):
        raise Error(
            f"In this opset, {name} is input {inputs.index(name)} of {node.op_type}, and no attribute. "
            "Give it in the inputs=[...] of S.insert_node, or change it with S.set_constant or S.rewire."
        )
    raise unknown_name_error(f"{node.op_type} attribute", name, types)


def build_attribute(node: ir.Node, model: ir.Model, name: str, value: Any) -> ir.Attr:
    """Convert `value` to the type of the node's attribute `name`, and refuse if that would change it."""
    kind, label = find_attribute_type(node, model, name), f"The attribute {name} of {node.op_type}"
    if kind not in EDITABLE_TYPES:
        raise Error(f"{label} holds a {kind.name.lower()}, which cannot be set by hand. Use @S.define.")
    if kind == _Type.TENSOR:
        old = node.attributes.get_tensor(name)
        keeps_type = old is not None and not isinstance(value, np.ndarray)
        return ir.AttrTensor(name, build_tensor(label, value, old.dtype if old is not None and keeps_type else None))
    if kind == _Type.INT and name in DTYPE_ATTRIBUTES and isinstance(value, str):
        value = int(parse_dtype(value))
    dtype, is_list, phrase = _PLAIN_TYPES[kind]
    if as_array(label, value).ndim != is_list:
        raise Error(f"{label} is {phrase}, not {value!r:.60}. Pass that.")
    return ir.Attr(name, kind, cast_safely(label, value, dtype).tolist())


def build_tensor(label: str, value: Any, dtype: ir.DataType | None) -> ir.TensorProtocol:
    """Convert `value` to a tensor of `dtype`, and refuse if it does not fit. By default, floats become float32."""
    if dtype is None:
        array = as_array(label, value)
        is_python_float = array.dtype.kind == "f" and not isinstance(value, np.ndarray)
        dtype = parse_dtype("string" if array.dtype.kind in "OSU" else "float32" if is_python_float else array.dtype)
    array = np.array(cast_safely(label, value, dtype.numpy()))
    if dtype != ir.DataType.STRING:
        return ir.Tensor(array, dtype)
    encoded = np.array([each.encode() for each in array.flat], object).reshape(array.shape)
    return ir.StringTensor(encoded, shape=ir.Shape(array.shape))


def choose_operand_dtype(
    schema: OperatorSchema, index: int, operands: Sequence[ir.Value | None], value: Any
) -> ir.DataType | None:
    """Choose the type of the constant `value` at input `index`: that of an input which has to agree with it, if any."""
    formal = get_formal_parameter(schema.inputs, index)
    for other, operand in enumerate(operands):
        if (
            operand is not None
            and operand.dtype
            and get_formal_parameter(schema.inputs, other).typeStr == formal.typeStr
        ):
            return operand.dtype
    if len(formal.types) == 1 and (only := next(iter(formal.types))).startswith("tensor("):
        return parse_dtype(only.removeprefix("tensor(").removesuffix(")"))
    return None


def check_required_attributes(node: ir.Node, model: ir.Model) -> None:
    declared: Mapping[str, Any] = {} if (schema := get_schema(node, model)) is None else schema.attributes
    if missing := [name for name, each in declared.items() if each.required and name not in node.attributes]:
        raise Error(f"{node.op_type} needs the attribute {missing[0]}. Give it a value.")
