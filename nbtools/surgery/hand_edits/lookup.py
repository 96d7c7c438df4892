"""Find the node, value or constant that a user names, in whichever graph of a bundle holds it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.values import name_of
from nbtools.graph.view.index import GraphIndex

_MAX_LISTED = 6


def map_values(model: ir.Model) -> dict[str, list[ir.Value]]:
    """Map each name to its values. Two branches may each use one name, and the main graph's value hides theirs."""
    found: dict[str, list[ir.Value]] = defaultdict(list)
    for graph in model.graphs():
        outputs = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values(), *outputs)):
            if value.name and not any(other.graph is model.graph for other in found[value.name]):
                found[value.name].append(value)
    return dict(found)


def map_nodes(model: ir.Model) -> dict[str, list[ir.Node]]:
    """Map each name to its nodes. A node goes by its own name, by its label in the view, and by any of its outputs."""
    nodes = list(model.graph.all_nodes())
    labels = GraphIndex("", model).names
    by_name: dict[str, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        for name in {node.name or labels[node], labels[node]}:
            by_name[name].append(node)
    producers = {name: [value.producer() for value in values] for name, values in map_values(model).items()}
    by_output = {name: list(filter(None, found)) for name, found in producers.items() if any(found)}
    return by_output | by_name


def map_constants(model: ir.Model) -> dict[str, list[ir.Value]]:
    """Map the names of the initializers, and of the `Constant` nodes and their outputs, to their values."""
    nodes = (node for node in model.graph.all_nodes() if node.name and is_constant_node(node))
    by_node = {str(node.name): [node.outputs[0]] for node in nodes}
    return by_node | {name: values for name, values in map_values(model).items() if any(map(is_constant, values))}


def map_values_and_nodes(model: ir.Model) -> dict[str, list[ir.Value]]:
    """Map names to values, where a node's name stands for its first output."""
    by_node = {name: [node.outputs[0] for node in nodes if node.outputs] for name, nodes in map_nodes(model).items()}
    return {name: values for name, values in by_node.items() if values} | map_values(model)


def is_constant_node(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "Constant" and not node.domain


def is_constant(value: ir.Value) -> bool:
    return value.is_initializer() or is_constant_node(value.producer())


def find_graphs(
    bundle: Bundle, part: str | None, kind: str, name: str, list_names: Callable[[ir.Model], Collection[str]]
) -> list[str]:
    """List the graphs that have the `kind` of thing called `name`, among all or in `part`. Raise if none has."""
    names = {each: list_names(bundle[each]) for each in (bundle if part is None else [part])}
    if not (found := [each for each in names if name in names[each]]):
        raise unknown_name_error(kind, name, {known for each in names.values() for known in each})
    return found


def find_graph(
    bundle: Bundle, part: str | None, kind: str, name: str, list_names: Callable[[ir.Model], Collection[str]]
) -> str:
    """Return the one graph that has `name`."""
    found = find_graphs(bundle, part, kind, name, list_names)
    if found[1:]:
        raise build_ambiguity_error(kind, name, found)
    return found[0]


def build_ambiguity_error(kind: str, name: str, parts: list[str]) -> Error:
    choices = " or ".join(f"part={part!r}" for part in parts)
    return Error(f"There is a {kind} {name!r} in the {' and in the '.join(parts)}. Choose one with {choices}.")


def find_node(model: ir.Model, name: str) -> ir.Node:
    if (nodes := map_nodes(model).get(name)) is None:
        raise unknown_name_error("node", name, map_nodes(model))
    if nodes[1:]:
        outputs = ", ".join(repr(name_of(node.outputs[0])) for node in nodes[:_MAX_LISTED] if node.outputs)
        raise Error(f"{len(nodes)} nodes are called {name!r}. Name the one that you mean by its output: {outputs}.")
    return nodes[0]


def find_value(known: Mapping[str, list[ir.Value]], name: str, kind: str = "value") -> ir.Value:
    """Look `name` up in one of the maps above."""
    if name not in known:
        raise unknown_name_error(kind, name, known)
    if known[name][1:]:
        raise Error(
            f"{name!r} stands for {len(known[name])} values, since nodes or branches share that name. "
            "Use another of their names, or apply S.infer_shapes() first, which makes all names unique."
        )
    return known[name][0]


def describe_node(node: ir.Node) -> str:
    """Name a node for a message, such as "the Relu 'act'" or "the Relu that computes 'h'"."""
    output = next((value.name for value in node.outputs if value.name), None)
    if node.name or output is None:
        return f"the {node.op_type} {node.name!r}"
    return f"the {node.op_type} that computes {output!r}"
