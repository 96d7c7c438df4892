"""An index of one model's graphs, modules and nodes, and the places in it that a pane can show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from nbtools.base.wording import format_count
from nbtools.graph.provenance import common_module, is_inside, module_of
from nbtools.graph.weights import bodies_of

REACH = 2  # edges between a node and the rim of its neighbourhood
MAX_NEIGHBOURS = 40
HUB = 6  # A value with more readers than this, such as the mask, is cut from them.


@dataclass(frozen=True)
class Place:
    """Some nodes of one graph: all of them, one module's, or those around a few."""

    part: str
    graph: ir.Graph
    module: str = ""
    around: tuple[ir.Node, ...] = ()
    span: range | None = None  # a stretch of those nodes, where they are too many to draw


class GraphIndex:
    """Finds places in a model, which it only reads."""

    def __init__(self, part: str, model: ir.Model) -> None:
        self.part = part
        self.model = model
        self.home = Place(part, model.graph)
        self.entrances: dict[ir.Graph, tuple[ir.Node, str]] = {}
        self.graph_of: dict[ir.Node, ir.Graph] = {}
        self._index([model.graph])
        self._index([function.graph for function in model.functions.values() if function.graph not in self.entrances])
        self.names = _unique_names(self.graph_of)
        self.modules = {node: module_of(node) for node in self.graph_of}

    def _index(self, graphs: list[ir.Graph]) -> None:
        for graph in graphs:  # grows as inner graphs are found
            for node in graph:
                self.graph_of[node] = graph
                for label, inner in self.inner_graphs(node):
                    if inner not in self.entrances:
                        self.entrances[inner] = (node, label)
                        graphs.append(inner)

    def inner_graphs(self, node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
        """The branches or the body of `node`, or the function that it calls."""
        for attribute in node.attributes.values():
            if attribute.is_ref():
                continue
            if attribute.type == ir.AttributeType.GRAPH:
                yield attribute.name, attribute.value
            elif attribute.type == ir.AttributeType.GRAPHS:
                yield from ((f"{attribute.name}[{index}]", graph) for index, graph in enumerate(attribute.value))
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            yield "function", function.graph

    @cached_property
    def module_paths(self) -> set[str]:
        return {path for module in set(self.modules.values()) for path in lineage(module)}

    @cached_property
    def nodes_by_name(self) -> dict[str, ir.Node]:
        """Nodes by their own names and by the names of their outputs."""
        by_output = {value.name: node for node in self.graph_of for value in node.outputs if value.name}
        return by_output | {name: node for node, name in self.names.items()}

    def module_place(self, module: str) -> Place:
        """`module`, in the graph that holds most of it."""
        graphs = Counter(self.graph_of[node] for node, path in self.modules.items() if is_inside(path, module))
        return Place(self.part, graphs.most_common(1)[0][0], module)

    def neighbourhood(self, nodes: Iterable[ir.Node]) -> Place:
        """The place around `nodes`. Where they lie in several graphs, it is in the one that holds most."""
        nodes = tuple(nodes)
        graph = Counter(self.graph_of[node] for node in nodes).most_common(1)[0][0]
        return Place(self.part, graph, around=tuple(node for node in nodes if self.graph_of[node] is graph))

    def nodes_at(self, place: Place) -> list[ir.Node]:
        if place.around:
            near = self._near(place)
            nodes = [node for node in place.graph if node in near]
        else:
            nodes = [node for node in place.graph if is_inside(self.modules[node], place.module)]
        return nodes if place.span is None else nodes[place.span.start : place.span.stop]

    def _near(self, place: Place) -> set[ir.Node]:
        near = set(place.around)
        for step in (_feeders, _readers):
            rim = list(place.around)
            for _ in range(REACH):
                reached = dict.fromkeys(other for node in rim for other in step(node))
                rim = [node for node in reached if node not in near and self.graph_of.get(node) is place.graph]
                rim = rim[: MAX_NEIGHBOURS // (2 * REACH)]
                near.update(rim)
        return near

    def trail(self, place: Place) -> list[tuple[str, Place]]:
        """The labelled places that lead from the whole graph down to `place`."""
        if place.span is not None:
            return [*self.trail(replace(place, span=None)), (span_label(place.span), place)]
        if place.around:
            module = Place(self.part, place.graph, common_module(self.modules[node] for node in place.around))
            middle = format_count(len(place.around), "node") if place.around[1:] else place.around[0].op_type
            return [*self.trail(module), (f"around {middle}", place)]
        modules = [(path.rpartition(".")[2], replace(place, module=path)) for path in lineage(place.module)]
        return [*self._graph_trail(place.graph), *modules]

    def _graph_trail(self, graph: ir.Graph) -> list[tuple[str, Place]]:
        if graph is self.model.graph:
            return [(self.part, self.home)]
        if graph not in self.entrances:
            return [(self.part, self.home), ("unused function", Place(self.part, graph))]
        owner, label = self.entrances[graph]
        return [*self._graph_trail(self.graph_of[owner]), (f"{owner.op_type} {label}", Place(self.part, graph))]


def lineage(module: str) -> list[str]:
    """`a.b.c` as `a`, `a.b` and `a.b.c`."""
    steps = module.split(".") if module else []
    return [".".join(steps[: depth + 1]) for depth in range(len(steps))]


def span_label(span: range) -> str:
    return f"nodes {span.start + 1:,} to {span.stop:,}"


def values_read(node: ir.Node) -> list[ir.Value | None]:
    """The inputs of `node`, and then the outer values that its branches or its body read."""
    inner = [step for body in bodies_of(node) for step in body.all_nodes()]
    captured = dict.fromkeys(
        value
        for step in inner
        for value in step.inputs
        if value is not None and value.graph is node.graph and not value.is_initializer()
    )
    return [*node.inputs, *(value for value in captured if value not in node.inputs)]


def _feeders(node: ir.Node) -> list[ir.Node]:
    producers = (value.producer() for value in values_read(node) if value is not None)
    return [producer for producer in producers if producer is not None and producer.op_type != "Constant"]


def _readers(node: ir.Node) -> list[ir.Node]:
    return [reader for value in node.outputs for reader in value.consumers()[:HUB]]


def _unique_names(nodes: Iterable[ir.Node]) -> dict[ir.Node, str]:
    """ONNX allows empty and repeated node names, but a click has to name one node."""
    names: dict[ir.Node, str] = {}
    taken: set[str] = set()
    for index, node in enumerate(nodes):
        name = node.name or f"{node.op_type} #{index}"
        while name in taken:
            name += f" #{index}"
        taken.add(name)
        names[node] = name
    return names
