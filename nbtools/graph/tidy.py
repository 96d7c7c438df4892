"""What any edited graph needs afterwards: no dead nodes, a valid order, a module for each node and unique names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.passes import common

from nbtools.graph.provenance import MODULE, MODULE_CLASS, SOURCE, STEP, module_of, source_of
from nbtools.graph.weights import bodies_of


def tidy(model: ir.Model) -> None:
    model.graph.sort()
    # An empty name marks an optional output that is not wanted, and naming it would have it computed.
    omitted = [value for node in model.graph.all_nodes() for value in node.outputs if _is_omitted(value)]
    fixed = {value: value.name for value in _ports_read_by_name(model)}
    for clean in (common.RemoveUnusedNodesPass(), common.RemoveUnusedOpsetsPass(), common.NameFixPass()):
        clean(model)
    for value in omitted:
        value.name = ""
    for value, name in fixed.items():
        value.name = name


def _ports_read_by_name(model: ir.Model) -> Iterator[ir.Value]:
    """ONNX Runtime's search operators want a subgraph's `input_ids` so named, though the main graph has one too."""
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
    """Mark the nodes made inside the block with `step`, and place those that name no module."""
    known = set(model.graph.all_nodes())
    makers = {value.name: node for node in known for value in node.outputs if value.name}
    yield
    model.graph.sort()
    new = [node for node in model.graph.all_nodes() if node not in known]
    # Last first, so that a chain of new nodes takes its place from the one that stands in for an old node.
    for node in reversed(new):
        if MODULE not in node.metadata_props and (relative := _relative(node, makers, known)):
            inherit(node, relative)
        if step:
            node.metadata_props[STEP] = step


def _relative(node: ir.Node, makers: dict[str, ir.Node], known: set[ir.Node]) -> ir.Node | None:
    """The node whose output this one took over, or else its nearest neighbour."""
    replaced = [makers[value.name] for value in node.outputs if value.name in makers]
    neighbours = [other for other in (*node.successors(), *node.predecessors()) if other in known or module_of(other)]
    return next(iter(replaced + neighbours), None)
