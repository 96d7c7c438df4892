"""The `If` nodes of a hybrid graph."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.graph.contents import Contents, bodies_of
from nbtools.graph.tidy import tidy
from nbtools.graph.values import large_weights, name_of

SWITCHES = "nbtools_switches"

Scope = Mapping[str, ir.Value]


def stored_in(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer that no caller can override."""
    return value.const_value if value and value.is_initializer() and not value.is_graph_input() else None


class Builder:
    """Edits a copy of the first form."""

    def __init__(self, model: ir.Model, contents: Contents) -> None:
        self._model, self._contents = model, contents
        stored = large_weights(model.graph)
        self._weights = {contents.number(tensor): value for value, tensor in stored if not value.is_graph_input()}
        self._chosen: dict[ir.Value, ir.Value] = {}
        self._switches = ir.val(SWITCHES, ir.DataType.INT64, ["modules"])
        # A name inside a branch must not shadow one around it.
        self._names = (f"{SWITCHES}/value_{number}" for number in itertools.count())
        model.graph.inputs.insert(0, self._switches)

    def switch(
        self, graph: ir.Graph, scope: Scope, ends: Sequence[ir.Value], ways: Sequence[list[ir.Node]], index: int
    ) -> None:
        """Let entry `index` of the switches pick among `ways` to compute the value that each form has in `ends`."""
        old = scope[name_of(ends[0])]
        setting = ir.node("Gather", [self._switches, self._number(index)])
        graph.append(setting)
        nodes, *others = (self._copied(way, end, scope) for way, end in zip(ways, ends, strict=True))
        for form, other in enumerate(others, 1):
            is_chosen = ir.node("Equal", [setting.outputs[0], self._number(form)])
            graph.append(is_chosen)
            nodes = [ir.node("If", is_chosen.outputs, {"then_branch": _branch(other), "else_branch": _branch(nodes)})]
            nodes[0].outputs[0].name, nodes[0].outputs[0].type = next(self._names), old.type
        graph.extend(nodes)
        self._chosen[old] = nodes[0].outputs[0]

    def finish(self) -> None:
        for old, new in self._chosen.items():
            new.name, new.shape, old.name = old.name, old.shape, f"{old.name}_unswitched"
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        tidy(self._model)

    def _copied(self, way: list[ir.Node], end: ir.Value, scope: Scope) -> list[ir.Node]:
        """The nodes of one form, reading from `scope`. The last one gives the result in the first form's type."""
        nodes, copies = list[ir.Node](), dict[ir.Value, ir.Value]()

        def converted(value: ir.Value, has: ir.DataType | None, wanted: ir.DataType | None) -> ir.Value:
            is_same = has == wanted or None in (has, wanted)
            op_type, attributes = ("Identity", {}) if is_same else ("Cast", {"to": wanted})
            nodes.append(ir.node(op_type, [value], attributes, outputs=[ir.Value(name=next(self._names))]))
            return nodes[-1].outputs[0]

        def local(value: ir.Value) -> ir.Value:
            if (tensor := stored_in(value)) is not None:
                return self._weight(tensor)
            if value not in copies:
                outer = scope[name_of(value)]
                copies[value] = outer if outer.dtype == value.dtype else converted(outer, outer.dtype, value.dtype)
            return copies[value]

        for node in way:
            if bodies_of(node):
                raise Error(f"blame() cannot take this step apart, since it replaced an {node.op_type} as a whole.")
            inputs = [value and local(value) for value in node.inputs]
            outputs = [ir.Value(name=next(self._names) if value.name else "") for value in node.outputs]
            nodes.append(ir.Node(node.domain, node.op_type, inputs, list(node.attributes.values()), outputs=outputs))
            copies.update(zip(node.outputs, outputs, strict=True))
        result = scope[name_of(end)]
        converted(copies[end], end.dtype, result.dtype).type = result.type
        return nodes

    def _number(self, number: int) -> ir.Value:
        return self._weight(ir.Tensor(np.array(number, np.int64)))

    def _weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        if (number := self._contents.number(tensor)) not in self._weights:
            own = copy.copy(tensor)
            own.name = f"{SWITCHES}/{number}"
            self._weights[number] = ir.val(own.name, const_value=own)
            self._model.graph.register_initializer(self._weights[number])
        return self._weights[number]


def _branch(nodes: list[ir.Node]) -> ir.Graph:
    return ir.Graph([], nodes[-1].outputs, nodes=nodes, name="form")
