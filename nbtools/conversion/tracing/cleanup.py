"""Turn a raw graph into the finished one: simplified, at full depth, with its own weights and readable names.

The weights are hidden from the optimizer, and then copied from the model, each only once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import optimizer
from onnxscript.rewriter import onnx_fusions
from onnxscript.rewriter.rules.common import slice_split_rule

from nbtools.base import progress
from nbtools.compat.onnxscript_rewriter import match_by_operator_first, match_zero_exactly
from nbtools.conversion.mapped_weights import map_tensor
from nbtools.conversion.plan import PartPlan
from nbtools.conversion.tracing.capture import Captured
from nbtools.conversion.tracing.copying import copy_blocks
from nbtools.conversion.tracing.experts import expand_grouped_products
from nbtools.conversion.tracing.recurrence import expand_recurrences
from nbtools.graph.provenance import MODULE, MODULE_CLASS, RECURRENCE, SOURCE, module_of
from nbtools.graph.snapshot import snapshot, values_of
from nbtools.graph.tidy import inherit, tidy, tracking_new_nodes
from nbtools.graph.values import name_of
from nbtools.patching import Patch, apply_patches


class WeightStore:
    """Read-only copies of a model's tensors, the large ones in temporary files. Each is made once for all graphs."""

    def __init__(self, shared: Collection[tuple[int, bool]] = ()) -> None:
        """`shared` is `LoadedModel.shared_weights`. Those tensors give up their own file, and map the copy's."""
        self._shared = shared
        self._arrays: dict[tuple[int, bool], np.ndarray] = {}

    def get_array(self, tensor: torch.Tensor, transposed: bool) -> np.ndarray:
        """Return a contiguous copy of `tensor` or of its transpose, which is made on the first call."""
        key = id(tensor), transposed
        if key not in self._arrays:
            source = tensor.detach().T if transposed else tensor.detach()
            with torch.inference_mode(tensor.is_inference()):
                copies = map_tensor(source, source.dtype, 1 + (key in self._shared))
                own, *others = copies or [source.new_empty(source.shape).copy_(source)]
                if others:
                    tensor.data = others[0].T if transposed else others[0]
            self._arrays[key] = own.numpy()
            self._arrays[key].flags.writeable = False
        return self._arrays[key]


def withhold_weights(graph: ir.Graph, weights: Mapping[str, torch.Tensor]) -> None:
    """Make the model's weights inputs of the graph.

    Otherwise the optimizer would act on their values: merge two that happen to be equal, or drop a bias of zeros.
    That is wrong for the copies of a block, and it loses the weights' names.
    """
    for name, value in list(graph.initializers.items()):
        if name in weights:
            del graph.initializers[name]
            value.const_value = None
            graph.inputs.append(value)
        elif value.const_value is not None:
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), value.const_value.dtype, name=name)


def bind_weights(graph: ir.Graph, part: PartPlan, weights: Mapping[str, torch.Tensor], store: WeightStore) -> None:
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
            array = store.get_array(weights[name], transposed=_fold_transposes(value))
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


def clean_up(raw: ir.Model, captured: Captured, store: WeightStore) -> ir.Model:
    """Optimize a copy of `raw`, copy its repeated blocks, and give it its weights and names."""
    progress.report(f"simplifying the {captured.part.name}")
    model = snapshot(raw)
    withhold_weights(model.graph, captured.weights)
    with (
        tracking_new_nodes(model),
        apply_patches([_limit_slice_search()]),
        match_zero_exactly(),
        match_by_operator_first(),
    ):
        optimizer.optimize_ir(model)
        if any(onnx_fusions.fuse(model).values()):
            optimizer.optimize_ir(model)
    _expand_rotary_tables(model.graph)
    for stack in captured.stacks:
        copy_blocks(model.graph, captured.part, stack)
    bind_weights(model.graph, captured.part, captured.weights, store)
    _make_masks_additive(model.graph)
    _expand_masks_over_queries(model.graph)
    expand_recurrences(model.graph)
    expand_grouped_products(model.graph)
    tidy(model)
    _assign_names(model, captured)
    return model


def _limit_slice_search() -> Patch:
    """Try the optimizer's rule that joins two `Slice`s into a `Split` only where one value has two."""
    try_rewrite = slice_split_rule.try_rewrite

    def try_on_slices(_rule: Any, model: ir.Model, graph: ir.Graph, node: ir.Node, **options: Any) -> Any:
        source = node.inputs[0] if node.op_type == "Slice" else None
        has_two = source is not None and sum(each.op_type == "Slice" for each in source.consumers()) > 1
        return try_rewrite(model, graph, node, **options) if has_two else None

    reason = "At every node it searches the whole graph, which takes time that grows with the square of its size."
    return Patch((slice_split_rule, "try_rewrite"), try_on_slices, reason)


def _expand_rotary_tables(graph: ir.Graph) -> None:
    """Expand the cos and sin inputs of each `RotaryEmbedding` to the batch, since that operator does not broadcast.

    A model that computes its own positions has only one row of them for the whole batch.
    """
    for node in [node for node in graph if node.op_type == "RotaryEmbedding" and not any(node.inputs[3:])]:
        states, *tables = (value for value in node.inputs if value)
        if all(value.shape is not None and value.shape[0] != 1 for value in tables):
            continue
        tape = ir.tape.Tape()
        ones = tape.op("Constant", [], {"value_ints": [1, 1]})
        shape = tape.op("Concat", [tape.op("Shape", [states], {"end": 1}), ones], {"axis": 0})
        ones.type = shape.type = ir.TensorType(ir.DataType.INT64)
        for index, table in enumerate(tables, 1):
            wide = tape.op("Expand", [table, shape])
            wide.type = table.type
            if states.shape is not None and table.shape is not None:
                wide.shape = ir.Shape([states.shape[0], *table.shape[1:]])
            node.replace_input_with(index, wide)
        for added in tape.nodes:
            inherit(added, node)
        graph.insert_before(node, tape.nodes)


def _make_masks_additive(graph: ir.Graph) -> None:
    """Give each `Attention` a finite bias in place of a boolean mask.

    A padding token on the left may see no key at all. Older ONNX Runtimes then return NaN under a boolean mask, which
    reaches the real tokens through the next layer's values.
    """
    biases: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    for node in [node for node in graph if node.op_type == "Attention" and not node.domain and len(node.inputs) > 3]:
        query, mask = node.inputs[0], node.inputs[3]
        if query is None or mask is None or mask.dtype != ir.DataType.BOOL:
            continue
        dtype = query.dtype or ir.DataType.FLOAT
        if (mask, dtype) not in biases:
            tape = ir.tape.Tape(graph)
            fills = [
                tape.initializer(ir.tensor(np.array(fill, dtype.numpy()), name=f"mask_fill_{len(biases)}_{index}"))
                for index, fill in enumerate((0, dtype.min))
            ]
            bias = biases[mask, dtype] = tape.op("Where", [mask, *fills])
            bias.type, bias.shape = ir.TensorType(dtype), mask.shape
            inherit(tape.nodes[0], mask.producer() or node)
        node.replace_input_with(3, biases[mask, dtype])


def _expand_masks_over_queries(graph: ir.Graph) -> None:
    """Repeat a mask of one row for every query of its `Attention`, since ONNX Runtime does not broadcast that axis."""
    for node in [node for node in graph if node.op_type == "Attention" and not node.domain and len(node.inputs) > 3]:
        query, mask = node.inputs[0], node.inputs[3]
        if not (query and mask and query.shape and mask.shape) or mask.shape[-2] != 1 or query.shape[-2] == 1:
            continue
        tape = ir.tape.Tape()
        one, rows = tape.op("Constant", [], {"value_ints": [1]}), tape.op("Shape", [query], {"start": -2, "end": -1})
        shape = tape.op("Concat", [rows, one], {"axis": 0})
        wide = tape.op("Expand", [mask, shape])
        one.type = rows.type = shape.type = ir.TensorType(ir.DataType.INT64)
        wide.type, wide.shape = mask.type, ir.Shape([*mask.shape[:-2], query.shape[-2], mask.shape[-1]])
        node.replace_input_with(3, wide)
        for added in tape.nodes:
            inherit(added, node)
        graph.insert_before(node, tape.nodes)


def _assign_names(model: ir.Model, captured: Captured) -> None:
    """Name each node and value after its module, declare the planned output shapes, and drop other metadata."""
    model.producer_name, model.producer_version = "nbtools", version("onnx-nbtools")
    model.graph.name = captured.part.name
    seen: Counter[str] = Counter()
    for node in model.graph.all_nodes():
        name = f"{module_of(node)}/{node.op_type}"
        node.name = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1
        for index, value in enumerate(node.outputs):
            if value.name and not value.is_graph_output():
                value.name = f"{node.name}_output_{index}"
        for key in node.metadata_props.keys() - {MODULE, MODULE_CLASS, SOURCE, RECURRENCE}:
            del node.metadata_props[key]
    for value in values_of(model):
        value.metadata_props.clear()
    for value, each in zip(model.graph.outputs, captured.part.outputs, strict=True):
        value.shape = value.shape if each.shape is None else ir.Shape(each.shape)
