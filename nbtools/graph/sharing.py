"""One array for equal weights in several graphs."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import onnx_ir as ir

from nbtools.graph.contents import Contents
from nbtools.graph.values import large_weights


def share_storage(models: Iterable[ir.Model]) -> list[ir.Value]:
    """Point each weight at the array of the first one that equals it. Returns those that had an array of their own."""
    contents, firsts, changed = Contents(), dict[int, ir.TensorProtocol](), []
    for graph in (graph for model in models for graph in model.graphs()):
        for value, tensor in large_weights(graph):
            first = firsts.setdefault(contents.number(tensor), tensor)
            if first.raw is not tensor.raw:
                _point(value, first)
                changed.append(value)
    return changed


def reuse_storage(model: ir.Model, earlier: Iterable[ir.Model]) -> None:
    """Point each array of `model` that is new at an equal one of `earlier`, which stay as they are."""
    known = [tensor for other in earlier for graph in other.graphs() for _, tensor in large_weights(graph)]
    stored = {id(tensor.raw) for tensor in known}
    weights = [pair for graph in model.graphs() for pair in large_weights(graph) if id(pair[1].raw) not in stored]
    contents, shapes = Contents(), {tensor.shape.numpy() for _, tensor in weights}
    firsts = {contents.number(tensor): tensor for tensor in known if tensor.shape.numpy() in shapes}
    for value, tensor in weights:
        if firsts and (first := firsts.get(contents.number(tensor))) is not None:
            _point(value, first)


def _point(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value = copy.copy(tensor)
    value.const_value.name = value.name
