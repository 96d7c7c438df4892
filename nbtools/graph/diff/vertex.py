"""The form in which graphs are compared: vertices that read each other, and constants, through named slots."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx_ir as ir

Kind = Literal["node", "input", "output", "subgraph input", "function", "undefined value"]

# A node's input by position; or an end of one of its subgraphs, such as "body output 0".
Slot = int | str


class Constant(NamedTuple):
    """An initializer or the output of a `Constant` node. Equal `content` means equal data."""

    content: int
    value: ir.Value
    tensor: ir.TensorProtocol
    # The graph input through which a caller may override it.
    port: Vertex | None = None

    @property
    def is_weight(self) -> bool:
        """As opposed to a scalar, or a list of axes or sizes."""
        size = self.tensor.size
        return size > 16 or (size > 1 and self.tensor.dtype.is_floating_point())


class Source(NamedTuple):
    vertex: Vertex
    output: int


class Use(NamedTuple):
    output: int
    vertex: Vertex
    slot: Slot


@dataclass(eq=False, slots=True, repr=False)
class Vertex:
    """A node, an end of a graph, or a function's definition."""

    kind: Kind
    op: str
    # The subgraph attributes that lead here, and the vertex that holds the innermost of them.
    scope: tuple[str, ...] = ()
    owner: Vertex | None = None
    node: ir.Node | None = None
    value: ir.Value | None = None
    module: str = ""
    attributes: dict[str, Hashable] = field(default_factory=dict)
    sources: dict[Slot, Source] = field(default_factory=dict)
    constants: dict[Slot, Constant] = field(default_factory=dict)
    uses: list[Use] = field(default_factory=list)

    # Numbers that both sides share, equal when these are: the operator and scope; those with the attributes and
    # constants; all the operators above; all the labels above.
    role: int = 0
    label: int = 0
    skeleton: int = 0
    meaning: int = 0

    depth: int = 0
    is_plumbing: bool = False
    partner: Vertex | None = None

    @property
    def is_port(self) -> bool:
        return self.kind in ("input", "output")

    @property
    def is_loose(self) -> bool:
        """Whether it was removed or added as part of the computation, rather than of the interface."""
        return self.partner is None and not self.is_port

    @property
    def has_weights(self) -> bool:
        return any(constant.is_weight for constant in self.constants.values())

    @property
    def title(self) -> str:
        if self.node is not None:
            return self.node.op_type
        if self.value is not None and self.kind != "subgraph input":
            return f"{self.kind} {self.value.name}"
        return self.op

    def operand(self, slot: Slot) -> Source | Constant | None:
        return self.sources.get(slot) or self.constants.get(slot)

    def slots(self) -> list[Slot]:
        return [*self.sources, *self.constants]
