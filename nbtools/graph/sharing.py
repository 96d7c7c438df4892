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
                value.const_value = copy.copy(first)
                value.const_value.name = value.name
                changed.append(value)
    return changed
