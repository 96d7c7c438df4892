"""Track the inputs and outputs that `cast_ports` gave another type. A graph's metadata keeps that, also when saved."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.graph.renames import original_names
from nbtools.graph.values import name_of

# Followed by the value's original name, which a later rename leaves as it is.
_ORIGINAL_TYPE_OF = "nbtools.original_type."


def record_cast(model: ir.Model, name: str, before: ir.DataType, after: ir.DataType) -> None:
    """Record that the input or output `name` has changed its type. A cast back to the first one clears the record."""
    key = _ORIGINAL_TYPE_OF + original_names(model).get(name, name)
    if model.metadata_props.setdefault(key, before.name) == after.name:
        del model.metadata_props[key]


def find_cast_ports(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Map each input and output that was cast to the type that it had at first."""
    originals, found = original_names(model), {}
    for value in (*model.graph.inputs, *model.graph.outputs):
        recorded = model.metadata_props.get(_ORIGINAL_TYPE_OF + originals.get(name_of(value), name_of(value)))
        if recorded in ir.DataType.__members__ and isinstance(value.type, ir.TensorType):
            found[value] = ir.DataType[str(recorded)]
    return found


def list_float16_casts(model: ir.Model) -> list[ir.Value]:
    """List the inputs and outputs that were cast to float16, and so round what passes through them."""
    return [value for value in find_cast_ports(model) if value.dtype == ir.DataType.FLOAT16]
