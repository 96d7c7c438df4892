"""The batch size and the sequence lengths of a decode step are available as graph values, each of shape (1,)."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Role
from nbtools.graph.values import dims_of
from nbtools.surgery.attention.nodes import AttentionBuilder
from nbtools.surgery.draft import Draft

LENGTH_AXIS = 2


class Lengths(AttentionBuilder):
    """An `AttentionBuilder` that can also compute the batch size and the past, new and total sequence lengths."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._tokens = draft.port(Role.TOKENS)
        self._past: ir.Value | None = None

    def set_size_sources(self, tokens: ir.Value, past: ir.Value) -> None:
        """Read the sizes from these values, unless others are set. `tokens` has the leading axes (batch, sequence)."""
        self._tokens, self._past = self._tokens or tokens, self._past or past

    @property
    def rows(self) -> ir.Value:
        """The batch size."""
        return self.op("Shape", self._tokens, start=0, end=1)

    @property
    def new(self) -> ir.Value:
        """The number of new tokens."""
        return self.op("Shape", self._tokens, start=1, end=2)

    @property
    def past(self) -> ir.Value:
        """The number of tokens in the KV cache."""
        if past_length := self.draft.port(Role.PAST_LENGTH):
            return self.op("Cast", past_length, to=ir.DataType.INT64)
        return self.op("Shape", self._past, start=LENGTH_AXIS, end=LENGTH_AXIS + 1)

    @property
    def total(self) -> ir.Value:
        """The number of cached and new tokens."""
        return self.op("Add", self.past, self.new)

    def stop_measuring(self, entry: ir.Value, length: ir.Value) -> None:
        """Replace each `Shape` of the KV cache tensor `entry` with sizes in which `length` is the sequence length."""
        _, heads, _, head_size = (np.array([size]) for size in dims_of(entry) or [])
        for node in [node for node in entry.consumers() if node.op_type == "Shape"]:
            sizes = [self.rows, self.constant(heads), length, self.constant(head_size)][_get_axis_range(node)]
            shape = sizes[0] if len(sizes) == 1 else self.op("Concat", *sizes, axis=0)
            node.outputs[0].replace_all_uses_with(shape)


def list_measured_dims(node: ir.Node) -> list[int | str | None]:
    """Return the dimensions that a `Shape` node outputs, or `[None]` for any other node or an unknown shape."""
    dims = dims_of(node.inputs[0]) if node.op_type == "Shape" and node.inputs[0] else None
    return [None] if dims is None else dims[_get_axis_range(node)]


def _get_axis_range(shape: ir.Node) -> slice:
    return slice(shape.attributes.get_int("start", 0), shape.attributes.get_int("end"))
