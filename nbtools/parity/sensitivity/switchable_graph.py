"""The `If` nodes of a hybrid graph.

One graph that holds several forms of a model, with a switch for each module. It is loaded once for all mixtures.

The forms meet at the values that they all have under one name. Wherever they compute such a value differently, an
`If` picks one way. That asks nothing of a surgery but that it leaves some names alone.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.dtypes import fill_in_dtypes
from nbtools.graph.snapshot import snapshot
from nbtools.graph.tidy import tidy
from nbtools.graph.values import large_weights, name_of
from nbtools.graph.weights import Contents, bodies_of
from nbtools.runtime.probe import SwitchableEngine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.quantization.selection import label_of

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


Weights = dict[int, int]
"""The bytes of each tensor, by the number of its contents."""


@dataclass(frozen=True)
class _Cone:
    """How one form computes a shared value from the shared values before it."""

    nodes: list[ir.Node]
    signature: Hashable
    weights: Weights


class SwitchableGraph:
    """`forms[0]` is the model before the step. A choice maps each module to the index of its form, by default 0."""

    def __init__(self, forms: Sequence[Bundle], runtime_options: RuntimeOptions) -> None:
        self._contents = Contents()
        self.weights: dict[str, list[Weights]] = {}
        """For each module that differs, what each form of it stores."""
        self._fixed: Weights = {}
        parts = {part: self._joined([form[part] for form in forms]) for part in forms[0]}
        self._switches = np.zeros(len(self.weights), np.int64)
        self._engine = SwitchableEngine(forms[0], runtime_options, parts, {SWITCHES: self._switches})

    def engine(self, choice: Mapping[str, int]) -> SwitchableEngine:
        """It runs `choice` until the next call."""
        self._switches[:] = [choice.get(module, 0) for module in self.weights]
        return self._engine

    def nbytes(self, choice: Mapping[str, int]) -> int:
        chosen = [forms[choice.get(module, 0)] for module, forms in self.weights.items()]
        return sum({number: size for each in (self._fixed, *chosen) for number, size in each.items()}.values())

    def _joined(self, models: Sequence[ir.Model]) -> ir.Model:
        forms = list(map(snapshot, models))
        for form in forms:
            fill_in_dtypes(form)
        model = snapshot(forms[0])
        builder = Builder(model, self._contents)
        self._join(builder, model.graph, [form.graph for form in forms], {})
        for form in forms:
            model.opset_imports.update(form.opset_imports)
        builder.finish()
        return model

    def _join(self, builder: Builder, into: ir.Graph, forms: Sequence[ir.Graph], outer: Mapping[str, ir.Value]) -> None:
        own, *made = (_joints(graph) for graph in (into, *forms))
        shared = {name: value for name, value in own.items() if all(name in each for each in made)}
        scope = {**outer, **{name_of(value): value for value in into.inputs}, **shared}
        seen: set[ir.Node] = set()
        for name, value in shared.items():
            progress.report(f"pairing {name}")
            node, ends = value.producer(), [each[name] for each in made]
            if node is not None and bodies_of(node):
                for body, *bodies in zip(*map(bodies_of, (node, *(end.producer() for end in ends))), strict=True):
                    if node not in seen:
                        self._join(builder, body, bodies, scope)
                seen.add(node)
                continue
            cones = [self._cone(end, scope.keys()) for end in ends]
            if (index := self._count(cones)) is not None:
                builder.switch(into, scope, ends, [cone.nodes for cone in cones], index)

    def _count(self, cones: Sequence[_Cone]) -> int | None:
        """Book the weights. Returns the module's place among the switches, if its forms differ."""
        if len({cone.signature for cone in cones}) == 1:
            self._fixed |= cones[0].weights
            return None
        module = label_of(cones[0].nodes[-1])
        for weights, cone in zip(self.weights.setdefault(module, [{} for _ in cones]), cones, strict=True):
            weights |= cone.weights
        return list(self.weights).index(module)

    def _cone(self, end: ir.Value, joints: Set[str]) -> _Cone:
        places: dict[ir.Node, int] = {}
        steps, weights = list[Hashable](), Weights()

        def stored(tensor: ir.TensorProtocol) -> Hashable:
            weights[self._contents.number(tensor)] = tensor.nbytes
            return "tensor", self._contents.number(tensor)

        def attribute(each: ir.Attr) -> Hashable:
            return each.name, stored(each.as_tensor()) if each.type == ir.AttributeType.TENSOR else repr(each.value)

        def visit(value: ir.Value | None) -> Hashable:
            if value is None:
                return None
            if (tensor := stored_in(value)) is not None:
                return stored(tensor)
            if (node := value.producer()) is None or (value is not end and value.name in joints):
                return value.name, value.dtype
            if node not in places:
                sources = tuple(map(visit, node.inputs))
                places[node] = len(steps)
                steps.append((node.domain, node.op_type, sources, tuple(map(attribute, node.attributes.values()))))
            return places[node], value.index()

        last = visit(end)
        return _Cone(list(places), (tuple(steps), last), weights)


def _joints(graph: ir.Graph) -> dict[str, ir.Value]:
    """What is made from weights alone, such as a tied weight's transpose, has to stay where it can be folded."""
    constants: set[ir.Value | None] = {None}
    for node in graph:
        if not bodies_of(node) and all(each in constants or stored_in(each) is not None for each in node.inputs):
            constants.update(value for value in node.outputs if not value.is_graph_output())
    return {name_of(value): value for node in graph for value in node.outputs if value.name and value not in constants}
