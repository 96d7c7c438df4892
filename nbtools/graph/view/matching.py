"""Find the same place in another state of a model: on the other side of a comparison, or after an edit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from nbtools.graph.provenance import common_module
from nbtools.graph.view.index import GraphIndex, GraphRegion, list_module_ancestors


def find_matching_region(region: GraphRegion, here: GraphIndex, there: GraphIndex) -> GraphRegion:
    """Find the region on the other side that is most like `region`."""
    if region.around and (anchors := _find_anchors(region.around, here, there)):
        return there.find_neighbourhood(anchors)
    module = common_module(here.modules[node] for node in region.around) if region.around else region.module
    if shared := [path for path in list_module_ancestors(module) if path in there.module_paths]:
        return there.find_module_region(shared[-1])
    match = GraphRegion(there.part, _find_matching_graph(region.graph, here, there))
    if region.span is not None and not region.around and region.span.start < len(match.graph):
        return replace(match, span=region.span)
    return match


def _find_anchors(nodes: Sequence[ir.Node], here: GraphIndex, there: GraphIndex) -> list[ir.Node]:
    """Find the other side's versions of `nodes`, or else of their neighbours."""
    producers = [producer for node in nodes for producer in node.predecessors()]
    readers = [reader for node in nodes for reader in node.successors()]
    for candidates in (nodes, producers + readers):
        matches = (find_matching_node(node, here, there) for node in candidates)
        if found := list(dict.fromkeys(match for match in matches if match is not None)):
            return found
    return []


def find_matching_node(node: ir.Node, here: GraphIndex, there: GraphIndex) -> ir.Node | None:
    """Find the node with the same operator, and the same name or the same name of an output."""
    matches = (there.nodes_by_name.get(name or "") for name in (here.names[node], *(v.name for v in node.outputs)))
    return next((match for match in matches if match is not None and match.op_type == node.op_type), None)


def _find_matching_graph(graph: ir.Graph, here: GraphIndex, there: GraphIndex) -> ir.Graph:
    if graph not in here.owners:
        return there.model.graph
    owner, label = here.owners[graph]
    match = find_matching_node(owner, here, there)
    inner = {} if match is None else dict(there.list_inner_graphs(match))
    return inner.get(label, _find_matching_graph(here.graph_of[owner], here, there))
