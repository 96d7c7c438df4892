"""Copies of a graph that can be edited freely and still share its weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import onnx_ir as ir

from nbtools.graph.contents import graphs_of


def values_of(model: ir.Model) -> Iterator[ir.Value]:
    """Every value that the model defines, in subgraphs and functions too."""
    for graph in graphs_of(model):
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def snapshot(model: ir.Model) -> ir.Model:
    """A copy whose edits never reach `model`. It takes no memory for weights, which stay shared."""
    clone = model.clone()
    for value in values_of(clone):
        # `clone` shares both objects, so a new dtype or name would otherwise show in the original.
        value.type = copy.copy(value.type)
        if value.const_value is not None:
            value.const_value = copy.copy(value.const_value)
    return clone
