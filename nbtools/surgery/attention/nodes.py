"""New nodes, written as formulas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Port
from nbtools.graph.provenance import MODULE
from nbtools.graph.values import name_of
from nbtools.surgery.draft import Draft

Dims = Sequence[int | str | None]


class Nodes:
    """Adds nodes to a draft. What all layers need alike, such as a mask, is computed once."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self._made: dict[tuple[Any, ...], ir.Value] = {}

    def op(self, op_type: str, *inputs: Any, at: ir.Node | None = None, **attributes: Any) -> ir.Value:
        """The result of a standard operator, in the module of `at` or else at the top. Numbers become constants."""
        beside = at or self.draft.graph[0]
        values = [each if each is None or isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        key = (beside.graph, op_type, *values, repr(attributes))
        if key not in self._made:
            node = self.draft.add(op_type, values, beside=beside, **attributes)
            if at is None:
                node.metadata_props.clear()
                node.metadata_props[MODULE] = ""
            self._made[key] = node.outputs[0]
        return self._made[key]

    def constant(self, numbers: Any) -> ir.Value:
        array = np.asarray(numbers)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.draft.constant(f"attention_{array.dtype}", array)
        return self._made[key]

    def int32(self, value: ir.Value) -> ir.Value:
        return self.op("Cast", value, to=ir.DataType.INT32)

    def count(self, size: ir.Value) -> ir.Value:
        """0, 1, 2 and so on, up to a size of shape (1,)."""
        return self.op("Range", 0, self.op("Squeeze", size), 1)

    def input(self, name: str, port: Port, dtype: ir.DataType, dims: Dims) -> ir.Value:
        value = ir.val(name, dtype, ir.Shape(dims))
        self.draft.graph.inputs.append(value)
        self.draft.ports[name_of(value)] = port
        return value


def shaped(value: ir.Value, like: ir.Value, dims: Dims) -> ir.Value:
    """`value` with the type of `like` and these axes, so that a later surgery can read it."""
    value.type, value.shape = ir.TensorType(like.dtype) if like.dtype else None, ir.Shape(dims)
    return value


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The standard node that computes `value`, if it is of one of these types."""
    node = value.producer() if value else None
    return node if node and node.op_type in op_types and not node.domain else None
