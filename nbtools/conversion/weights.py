"""The weights' way into a graph: hidden from the optimiser, then copied from the model, each once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.conversion.plan import PartPlan
from nbtools.graph.values import name_of


class WeightStore:
    """Read-only copies of a model's tensors. Parts that use the same tensor get the same array."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[int, bool], np.ndarray] = {}

    def array(self, tensor: Any, transposed: bool) -> np.ndarray:
        key = id(tensor), transposed
        if key not in self._arrays:
            source = tensor.detach().T if transposed else tensor.detach()
            self._arrays[key] = source.new_empty(source.shape).copy_(source).numpy()
            self._arrays[key].flags.writeable = False
        return self._arrays[key]


def withhold_weights(graph: ir.Graph, weights: Mapping[str, Any]) -> None:
    """Make the model's weights inputs of the graph.

    Otherwise the optimiser would act on their values: merge two that happen to be equal, or drop a bias of zeros.
    That is wrong for the copies of a block, and it loses the weights' names.
    """
    for name, value in list(graph.initializers.items()):
        if name in weights:
            del graph.initializers[name]
            value.const_value = None
            graph.inputs.append(value)
        elif value.const_value is not None:
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), value.const_value.dtype, name=name)


def bind_weights(graph: ir.Graph, part: PartPlan, weights: Mapping[str, Any], store: WeightStore) -> None:
    """Turn the withheld weights into initializers, under the first name that the model has for each."""
    inputs = {name_of(value): value for value in graph.inputs}
    graph.inputs.clear()
    graph.inputs.extend(inputs.pop(each.name) for each in part.inputs)
    first_names = {id(tensor): name for name, tensor in reversed(list(weights.items()))}
    bound: dict[str, ir.Value] = {}
    for name, value in inputs.items():
        first = bound.setdefault(first_names[id(weights[name])], value)
        if first is not value:
            ir.convenience.replace_all_uses_with(value, first)
    for name, value in bound.items():
        if value.uses():
            progress.report(f"copying {name}")
            array = store.array(weights[name], transposed=_fold_transposes(value))
            value.name, value.shape, value.const_value = name, ir.Shape(array.shape), ir.Tensor(array, name=name)
            graph.register_initializer(value)


def _fold_transposes(weight: ir.Value) -> bool:
    """Bypass the weight's `Transpose` nodes if it has no other use. A tied embedding has, and is stored once."""
    users = weight.consumers()
    if not all(node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [])) == [1, 0] for node in users):
        return False
    for node in users:
        ir.convenience.replace_all_uses_with(node.outputs[0], weight)
    return True
