"""Index a model's graphs, modules and nodes, and find the regions of it that a pane can show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from nbtools.base.wording import format_count
from nbtools.graph.provenance import common_module, is_inside, module_of
from nbtools.graph.weights import bodies_of, subgraphs_of

MAX_HOPS = 2  # The radius of a node's neighbourhood, in edges.
MAX_NEIGHBOURS = 40
MAX_FANOUT = 6  # A value with more readers than this, such as the mask, is drawn again beside each reader.


@dataclass(frozen=True)
class GraphRegion:
    """The nodes of one graph that a pane shows: all of them, one module's, or the neighbourhood of a few.

    Attributes:
        part: The name of the model that holds the graph.
        graph: That model's main graph, or a subgraph or a function's body in it.
        module: If set, only this module's nodes.
        around: If set, only these nodes and their neighbours.
        span: If set, only this slice of those nodes, because they are too many to draw.
    """

    part: str
    graph: ir.Graph
    module: str = ""
    around: tuple[ir.Node, ...] = ()
    span: range | None = None


class GraphIndex:
    """Looks up the modules, nodes and subgraphs of one model, which it never changes.

    Attributes:
        root: The region that is the whole main graph.
        owners: For each subgraph or function body, the node that holds or calls it, and the label that it has there.
        graph_of: The graph that each node is in.
        names: A unique name for each node.
        modules: The module path of each node.
    """

    def __init__(self, part: str, model: ir.Model) -> None:
        self.part = part
        self.model = model
        self.root = GraphRegion(part, model.graph)
        self.owners: dict[ir.Graph, tuple[ir.Node, str]] = {}
        self.graph_of: dict[ir.Node, ir.Graph] = {}
        self._add_graphs([model.graph])
        self._add_graphs([function.graph for function in model.functions.values() if function.graph not in self.owners])
        self.names = _assign_unique_names(self.graph_of)
        self.modules = {node: module_of(node) for node in self.graph_of}

    def _add_graphs(self, graphs: list[ir.Graph]) -> None:
        for graph in graphs:  # grows as inner graphs are found
            for node in graph:
                self.graph_of[node] = graph
                for label, inner in self.list_inner_graphs(node):
                    if inner not in self.owners:
                        self.owners[inner] = (node, label)
                        graphs.append(inner)

    def list_inner_graphs(self, node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
        """Yield the branches or the body of `node`, or the function that it calls, each with a label."""
        for attribute in node.attributes.values():
            yield from subgraphs_of(attribute).items()
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            yield "function", function.graph

    @cached_property
    def module_paths(self) -> set[str]:
        return {path for module in set(self.modules.values()) for path in list_module_ancestors(module)}

    @cached_property
    def nodes_by_name(self) -> dict[str, ir.Node]:
        """Nodes by their own names and by the names of their outputs."""
        by_output = {value.name: node for node in self.graph_of for value in node.outputs if value.name}
        return by_output | {name: node for node, name in self.names.items()}

    def find_module_region(self, module: str) -> GraphRegion:
        """Find the region of `module`, in the graph that holds most of its nodes."""
        graphs = Counter(self.graph_of[node] for node, path in self.modules.items() if is_inside(path, module))
        return GraphRegion(self.part, graphs.most_common(1)[0][0], module)

    def find_neighbourhood(self, nodes: Iterable[ir.Node]) -> GraphRegion:
        """Find the region around `nodes`. If they lie in several graphs, use the one that holds most."""
        nodes = tuple(nodes)
        graph = Counter(self.graph_of[node] for node in nodes).most_common(1)[0][0]
        return GraphRegion(self.part, graph, around=tuple(node for node in nodes if self.graph_of[node] is graph))

    def list_nodes(self, region: GraphRegion) -> list[ir.Node]:
        if region.around:
            near = self._find_nearby_nodes(region)
            nodes = [node for node in region.graph if node in near]
        else:
            nodes = [node for node in region.graph if is_inside(self.modules[node], region.module)]
        return nodes if region.span is None else nodes[region.span.start : region.span.stop]

    def _find_nearby_nodes(self, region: GraphRegion) -> set[ir.Node]:
        near = set(region.around)
        for step in (_list_producers, _list_consumers):
            frontier = list(region.around)
            for _ in range(MAX_HOPS):
                reached = dict.fromkeys(other for node in frontier for other in step(node))
                frontier = [node for node in reached if node not in near and self.graph_of.get(node) is region.graph]
                frontier = frontier[: MAX_NEIGHBOURS // (2 * MAX_HOPS)]
                near.update(frontier)
        return near

    def trail(self, region: GraphRegion) -> list[tuple[str, GraphRegion]]:
        """Build the breadcrumbs: the labelled regions that lead from the whole graph down to `region`."""
        if region.span is not None:
            return [*self.trail(replace(region, span=None)), (format_span(region.span), region)]
        if region.around:
            module = GraphRegion(self.part, region.graph, common_module(self.modules[node] for node in region.around))
            middle = format_count(len(region.around), "node") if region.around[1:] else region.around[0].op_type
            return [*self.trail(module), (f"around {middle}", region)]
        modules = [
            (path.rpartition(".")[2], replace(region, module=path)) for path in list_module_ancestors(region.module)
        ]
        return [*self._build_graph_trail(region.graph), *modules]

    def _build_graph_trail(self, graph: ir.Graph) -> list[tuple[str, GraphRegion]]:
        if graph is self.model.graph:
            return [(self.part, self.root)]
        if graph not in self.owners:
            return [(self.part, self.root), ("unused function", GraphRegion(self.part, graph))]
        owner, label = self.owners[graph]
        return [
            *self._build_graph_trail(self.graph_of[owner]),
            (f"{owner.op_type} {label}", GraphRegion(self.part, graph)),
        ]


def list_module_ancestors(module: str) -> list[str]:
    """List a module's path and its ancestors', outermost first: `a`, `a.b` and `a.b.c`."""
    steps = module.split(".") if module else []
    return [".".join(steps[: depth + 1]) for depth in range(len(steps))]


def format_span(span: range) -> str:
    return f"nodes {span.start + 1:,} to {span.stop:,}"


def list_values_read(node: ir.Node) -> list[ir.Value | None]:
    """List the inputs of `node`, and then the outer values that its branches or its body read."""
    inner = [step for body in bodies_of(node) for step in body.all_nodes()]
    captured = dict.fromkeys(
        value
        for step in inner
        for value in step.inputs
        if value is not None and value.graph is node.graph and not value.is_initializer()
    )
    return [*node.inputs, *(value for value in captured if value not in node.inputs)]


def _list_producers(node: ir.Node) -> list[ir.Node]:
    producers = (value.producer() for value in list_values_read(node) if value is not None)
    return [producer for producer in producers if producer is not None and producer.op_type != "Constant"]


def _list_consumers(node: ir.Node) -> list[ir.Node]:
    return [reader for value in node.outputs for reader in value.consumers()[:MAX_FANOUT]]


def _assign_unique_names(nodes: Iterable[ir.Node]) -> dict[ir.Node, str]:
    """Give each node a unique name. ONNX allows empty and repeated ones, but a click has to name one node."""
    names: dict[ir.Node, str] = {}
    taken: set[str] = set()
    for index, node in enumerate(nodes):
        name = node.name or f"{node.op_type} #{index}"
        while name in taken:
            name += f" #{index}"
        taken.add(name)
        names[node] = name
    return names
