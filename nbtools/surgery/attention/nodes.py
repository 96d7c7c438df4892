"""The node builder of the attention surgeries, which computes once what all layers need alike, such as a mask."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from nbtools.bundle.roles import Port
from nbtools.graph.values import name_of
from nbtools.surgery.builder import Dims, NodeBuilder, annotate_value
from nbtools.surgery.draft import Draft


class AttentionBuilder(NodeBuilder):
    """A `NodeBuilder` for a draft that reuses its earlier node when it is asked for an equal one."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft.graph, parent=draft.builder)
        self.draft = draft
        self._results: dict[Hashable, ir.Value] = {}

    def op(
        self, op_type: str, *operands: ir.Value | ArrayLike | None, at: ir.Node | None = None, **attributes: Any
    ) -> ir.Value:
        inputs = self._to_values(operands)
        key = (at.graph if at else self.graph, op_type, *inputs, repr(attributes))
        if key not in self._results:
            self._results[key] = super().op(op_type, *inputs, at=at, **attributes)
        return self._results[key]

    def constant(self, numbers: ArrayLike, name: str = "") -> ir.Value:
        return super().constant(numbers, name or f"attention_{np.asarray(numbers).dtype}")

    def int32(self, value: ir.Value) -> ir.Value:
        """Cast `value` to int32."""
        return self.op("Cast", value, to=ir.DataType.INT32)

    def count(self, size: ir.Value) -> ir.Value:
        """Compute `arange(size)` for a size of shape (1,)."""
        return self.op("Range", 0, self.op("Squeeze", size), 1)

    def input(self, name: str, port: Port, dtype: ir.DataType, dims: Dims) -> ir.Value:
        """Add an input to the graph, and record its role."""
        value = ir.val(name, dtype, ir.Shape(dims))
        self.graph.inputs.append(value)
        self.draft.ports[name_of(value)] = port
        return value


def shaped(value: ir.Value, like: ir.Value, dims: Dims) -> ir.Value:
    """Give `value` the element type of `like` and the shape `dims`, and return it."""
    return annotate_value(value, like.dtype or None, dims)


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    """Return an optional input, or `None` if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def get_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the producer of `value`, if it is a standard operator of one of these types."""
    node = value.producer() if value else None
    return node if node and node.op_type in op_types and not node.domain else None
