"""Clean up an edited graph: remove dead nodes, sort it, make names unique, and give each new node a module."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.passes import common

from nbtools.graph.provenance import MODULE, MODULE_CLASS, SOURCE, STEP, module_of, source_of
from nbtools.graph.weights import bodies_of


def tidy(model: ir.Model) -> None:
    """Sort the graph, remove unused nodes and opsets, and make the names unique."""
    sort_nodes(model.graph)
    # An empty name marks an optional output that is not wanted, and naming it would have it computed.
    omitted = [value for node in model.graph.all_nodes() for value in node.outputs if _is_omitted(value)]
    fixed = {value: value.name for value in _find_values_with_fixed_names(model)}
    for clean in (common.RemoveUnusedNodesPass(), common.RemoveUnusedOpsetsPass(), common.NameFixPass()):
        clean(model)
    for value in omitted:
        value.name = ""
    for value, name in fixed.items():
        value.name = name


def sort_nodes(graph: ir.Graph) -> None:
    """Sort the nodes topologically. Most graphs are sorted already, and finding that out is much faster."""
    if not is_sorted(graph):
        graph.sort()


def is_sorted(graph: ir.Graph) -> bool:
    """Tell whether each node, also in a subgraph, comes after the nodes whose outputs it reads."""
    waiting = set(nodes := list(graph.all_nodes()))
    for node in nodes:
        if any(value is not None and value.producer() in waiting for value in node.inputs):
            return False
        waiting.remove(node)
    return True


def _find_values_with_fixed_names(model: ir.Model) -> Iterator[ir.Value]:
    """Yield the inputs and outputs of contrib operators' subgraphs, which ONNX Runtime looks up by name.

    A search operator needs its subgraph's `input_ids` to keep that name, although the main graph has one too.
    """
    for node in model.graph.all_nodes():
        if node.domain == "com.microsoft":
            for graph in bodies_of(node):
                yield from (*graph.inputs, *graph.outputs)


def _is_omitted(value: ir.Value) -> bool:
    return value.name == "" and not value.uses() and not value.is_graph_output()


def inherit(node: ir.Node, source: ir.Node) -> None:
    """Give `node` the module and source line of `source`."""
    node.metadata_props.update({MODULE: module_of(source), SOURCE: source_of(source)})
    if MODULE_CLASS in source.metadata_props:
        node.metadata_props[MODULE_CLASS] = source.metadata_props[MODULE_CLASS]


@contextmanager
def tracking_new_nodes(model: ir.Model, step: str = "") -> Iterator[None]:
    """Mark the nodes made inside the block with `step`, and let those with no module inherit a neighbour's."""
    known = set(model.graph.all_nodes())
    producers = {value.name: node for node in known for value in node.outputs if value.name}
    yield
    sort_nodes(model.graph)
    new = [node for node in model.graph.all_nodes() if node not in known]
    # In reverse, so that a chain of new nodes inherits from its last one, which replaces an old node.
    for node in reversed(new):
        if MODULE not in node.metadata_props and (relative := _find_related_node(node, producers, known)):
            inherit(node, relative)
        if step:
            node.metadata_props[STEP] = step


def _find_related_node(node: ir.Node, producers: dict[str, ir.Node], known: set[ir.Node]) -> ir.Node | None:
    """Find the node whose output this one took over, or else its nearest neighbour."""
    replaced = [producers[value.name] for value in node.outputs if value.name in producers]
    neighbours = [other for other in (*node.successors(), *node.predecessors()) if other in known or module_of(other)]
    return next(iter(replaced + neighbours), None)
