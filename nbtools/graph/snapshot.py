"""Copies of a graph that can be edited freely and still share its weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.graph.weights import graphs_of


def values_of(model: ir.Model) -> Iterator[ir.Value]:
    """Yield every value that the model defines, in subgraphs and functions too."""
    for graph in graphs_of(model):
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def snapshot(model: ir.Model) -> ir.Model:
    """Copy `model`, so that edits to the copy never reach it. The weights' arrays are shared, and take no memory."""
    try:
        clone = model.clone()
    except RuntimeError as error:
        raise _explain_invalid_graph(model) from error
    for value in values_of(clone):
        # `clone` shares both objects, so a new dtype or name would otherwise show in the original.
        value.type = copy.copy(value.type)
        if value.const_value is not None:
            value.const_value = copy.copy(value.const_value)
    return clone


def _explain_invalid_graph(model: ir.Model) -> Error:
    defined, graphs = set(values_of(model)), graphs_of(model)
    read = (value for graph in graphs for reads in (*(node.inputs for node in graph), graph.outputs) for value in reads)
    undefined = next((value for value in read if value is not None and value not in defined), None)
    fault = (
        "its nodes are out of order"
        if undefined is None
        else f"it reads {undefined.name!r}, which nothing in it computes"
    )
    return Error(f"The graph is not valid ONNX: {fault}. Export it again; onnx.checker has the details.")
