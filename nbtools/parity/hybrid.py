"""One graph that holds several forms of a model, with a switch for each module. It is loaded once for all mixtures.

The forms meet at the values that they all have under one name. Wherever they compute such a value differently, an
`If` picks one way. That asks nothing of a surgery but that it leaves some names alone.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.bundle.bundle import Bundle
from nbtools.graph.contents import Contents, bodies_of
from nbtools.graph.dtypes import fill_in_dtypes
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import name_of
from nbtools.parity.switches import SWITCHES, Builder, stored_in
from nbtools.runtime.probe import Switchboard
from nbtools.runtime.runner import Placement
from nbtools.surgery.lossy.selection import label_of

Weights = dict[int, int]
"""The bytes of each tensor, by the number of its contents."""


@dataclass(frozen=True)
class _Cone:
    """How one form computes a shared value from the shared values before it."""

    nodes: list[ir.Node]
    signature: Hashable
    weights: Weights


class Hybrid:
    """`forms[0]` is the model before the step. A choice maps each module to the index of its form, by default 0."""

    def __init__(self, forms: Sequence[Bundle], placement: Placement) -> None:
        self._contents = Contents()
        self.weights: dict[str, list[Weights]] = {}
        """For each module that differs, what each form of it stores."""
        self._fixed: Weights = {}
        parts = {part: self._joined([form[part] for form in forms]) for part in forms[0]}
        self._switches = np.zeros(len(self.weights), np.int64)
        self._engine = Switchboard(forms[0], placement, parts, {SWITCHES: self._switches})

    def engine(self, choice: Mapping[str, int]) -> Switchboard:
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
