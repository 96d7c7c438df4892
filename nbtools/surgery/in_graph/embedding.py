"""Copy the parts of a bundle into the graph that is being built, with each weight once in its main graph."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port
from nbtools.graph import provenance
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import is_large, name_of, required_inputs
from nbtools.graph.weights import Contents
from nbtools.surgery.builder import Symbol, site


class Embedder:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._contents = Contents()
        self._weights: dict[int, ir.Value] = {}

    def inputs(self, part: str) -> dict[Port, ir.Value]:
        """The inputs of `part` that have a role, to be read only."""
        ports = self.bundle.ports[part]
        return {ports[name_of(value)]: value for value in self.bundle[part].graph.inputs if value.name in ports}

    def call(self, part: str, feed: Callable[[Port], Symbol]) -> dict[Port, Symbol]:
        """Add the nodes of `part`, reading what `feed` gives for each port. Returns the outputs that have a role.

        An optional input keeps its default, unless it has a role.
        """
        graph, ports = snapshot(self.bundle[part]).graph, self.bundle.ports[part]
        fed = self._fed(graph, part)
        moved = {value: feed(ports[name_of(value)]).to(_dtype(value)).value for value in fed}
        results = {ports[name_of(value)]: value for value in graph.outputs if value.name in ports}
        nodes, weights = list(graph), [value for value in graph.initializers.values() if value not in fed]
        for each in graph.all_nodes():
            each.metadata_props.setdefault(provenance.MODULE, provenance.module_of(each))
            each.name = site().fresh(each.name or each.op_type)
            for value in each.outputs:
                _make_own(value, part)
        graph.inputs.clear()
        graph.outputs.clear()
        graph.initializers.clear()
        graph.remove(nodes)
        moved.update({value: self._placed(value) for value in weights})
        for old, new in moved.items():
            if new is not old:
                old.replace_all_uses_with(new)
        site().graph.extend(nodes)
        return {port: Symbol(moved.get(value, value)) for port, value in results.items()}

    def model(self, graph: ir.Graph) -> ir.Model:
        """`graph` with the opsets and functions that the parts need."""
        parts = [snapshot(model) if model.functions else model for model in self.bundle.values()]
        for domain, version in (pair for model in parts for pair in model.opset_imports.items()):
            graph.opset_imports[domain] = max(version, graph.opset_imports.get(domain, 0))
        functions = {name: function for model in parts for name, function in model.functions.items()}
        newest = max(model.ir_version for model in parts)
        return ir.Model(graph, ir_version=newest, producer_name=parts[0].producer_name, functions=[*functions.values()])

    def _fed(self, graph: ir.Graph, part: str) -> list[ir.Value]:
        ports = self.bundle.ports[part]
        if stray := [value.name for value in required_inputs(graph) if value.name not in ports]:
            raise Error(
                f"The {part} has the input {stray[0]!r}, which no search can fill. Undo the step that added it."
            )
        return [value for value in graph.inputs if value.name in ports]

    def _placed(self, value: ir.Value) -> ir.Value:
        """Shapes, axes and scalars stay beside their nodes, where shape inference can read them."""
        tensor = value.const_value
        assert tensor is not None
        if not is_large(tensor) and (tensor.size <= 1 or not tensor.dtype.is_floating_point()):
            return _registered(value, site().graph)
        number = self._contents.number(tensor)
        if number not in self._weights:
            self._weights[number] = _registered(value, site().main)
        return self._weights[number]


def _dtype(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


def _registered(value: ir.Value, graph: ir.Graph) -> ir.Value:
    value.name = site().fresh(name_of(value))
    graph.register_initializer(value)
    return value


def _make_own(value: ir.Value, part: str) -> None:
    """ONNX Runtime reuses a buffer where two shapes read the same, and two parts may mean different sizes by a name."""
    if value.name:
        value.name = site().fresh(value.name)
    if value.shape is not None:
        dims = [dim if isinstance(dim, int) else dim.value and f"{part}.{dim.value}" for dim in value.shape]
        value.shape = ir.Shape(dims)
