"""The sizes of a step, as values of the graph, each of shape (1,)."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.bundle.roles import Role
from nbtools.graph.values import dims_of
from nbtools.surgery.attention.nodes import Nodes
from nbtools.surgery.draft import Draft

LENGTH_AXIS = 2


class Lengths(Nodes):
    """`Nodes` that also know how many rows and tokens the graph is given."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._tokens = draft.port(Role.TOKENS)
        self._past: ir.Value | None = None

    def learn(self, tokens: ir.Value, past: ir.Value) -> None:
        """Take the sizes from the first attention with a cache. `tokens` is anything that starts (batch, sequence)."""
        self._tokens, self._past = self._tokens or tokens, self._past or past

    @property
    def rows(self) -> ir.Value:
        return self.op("Shape", self._tokens, start=0, end=1)

    @property
    def new(self) -> ir.Value:
        return self.op("Shape", self._tokens, start=1, end=2)

    @property
    def past(self) -> ir.Value:
        if given := self.draft.port(Role.PAST_LENGTH):
            return self.op("Cast", given, to=ir.DataType.INT64)
        return self.op("Shape", self._past, start=LENGTH_AXIS, end=LENGTH_AXIS + 1)

    @property
    def total(self) -> ir.Value:
        return self.op("Add", self.past, self.new)

    def stop_measuring(self, entry: ir.Value, length: ir.Value) -> None:
        """Let whatever reads the shape of a cache `entry` see `length`, and not the entry."""
        _, heads, _, head_size = dims_of(entry) or []
        for node in [node for node in entry.consumers() if node.op_type == "Shape"]:
            sizes = [self.rows, self.constant([heads]), length, self.constant([head_size])][_axes_read(node)]
            shape = sizes[0] if len(sizes) == 1 else self.op("Concat", *sizes, axis=0)
            node.outputs[0].replace_all_uses_with(shape)


def measured_by(node: ir.Node) -> list[int | str | None]:
    """The sizes that a `Shape` node gives. Any other node gives none that are known."""
    dims = dims_of(node.inputs[0]) if node.op_type == "Shape" and node.inputs[0] else None
    return [None] if dims is None else dims[_axes_read(node)]


def _axes_read(shape: ir.Node) -> slice:
    return slice(shape.attributes.get_int("start", 0), shape.attributes.get_int("end"))
