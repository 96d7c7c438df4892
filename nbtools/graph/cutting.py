"""Reduce a graph to what lies between some of its values."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx_ir as ir

from nbtools.graph.tidy import tidy
from nbtools.graph.values import name_of
from nbtools.graph.weights import bodies_of, list_reads

_CUTS = "nbtools.cuts"


def count_cuts(model: ir.Model) -> int:
    """Read how often `cut` has reduced the model. Its metadata keeps that, so that parity follows after a save too."""
    recorded = model.metadata_props.get(_CUTS, "")
    return int(recorded) if recorded.isdecimal() else 0


def record_cut(model: ir.Model) -> None:
    model.metadata_props[_CUTS] = str(count_cuts(model) + 1)


def find_sources(outputs: Iterable[ir.Value], boundary: Collection[ir.Value] = ()) -> set[ir.Value]:
    """Find all values that `outputs` are computed from, themselves included. The search stops at `boundary`."""
    found, waiting, stops = set(), list(outputs), set(boundary)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            if value not in stops and (producer := value.producer()) is not None:
                waiting += list_reads(producer)
    return found


def find_dependents(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """Find all values that are computed from `values`, themselves included, also through the subgraphs of `graph`."""
    owners = {value: node for node in graph.all_nodes() for body in bodies_of(node) for value in body.outputs}
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            readers = [*value.consumers(), *([owners[value]] if value in owners else [])]
            waiting += (output for reader in readers for output in reader.outputs)
    return found


def cut_graph(model: ir.Model, inputs: Iterable[ir.Value], outputs: Iterable[ir.Value]) -> None:
    """Give the main graph these inputs and outputs, and after them any other of its inputs that it still needs."""
    graph, inputs, outputs = model.graph, list(inputs), list(outputs)
    needed = find_sources(outputs, inputs)
    kept = [value for value in graph.inputs if value in needed and value not in inputs]
    graph.inputs.clear()
    graph.outputs.clear()
    replaced = {value: _detach(value) for value in inputs}
    graph.inputs.extend([*replaced.values(), *kept])
    graph.outputs.extend(replaced.get(value, value) for value in outputs)
    computed = needed.difference(inputs)
    for node in (node for node in graph if computed.isdisjoint(node.outputs)):
        release_outer_values(node)
    tidy(model)


def release_outer_values(node: ir.Node) -> None:
    """Disconnect the subgraphs of a node that is to be removed, or all that they read would still count as used."""
    for inner in [inner for body in bodies_of(node) for inner in body.all_nodes()]:
        inner.resize_inputs(0)


def _detach(value: ir.Value) -> ir.Value:
    """Return a value of the same name that nothing computes or stores, and that all readers of `value` now read."""
    if value.producer() is None and not value.is_initializer():
        return value
    name = name_of(value)
    detached = ir.Value(name=name, type=value.type, shape=value.shape)
    ir.convenience.replace_all_uses_with(value, detached)
    # Its node stays if another of its outputs is needed.
    value.name = f"{name} (cut off)"
    return detached
