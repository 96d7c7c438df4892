"""From a raw graph to the finished one: simplified, at full depth, with weights of its own and readable names."""

from __future__ import annotations

from collections import Counter
from importlib.metadata import version

import onnx_ir as ir
from onnxscript import optimizer
from onnxscript.rewriter import onnx_fusions

from nbtools.base import progress
from nbtools.conversion.capture import Captured
from nbtools.conversion.copying import copy_blocks
from nbtools.conversion.weights import WeightStore, bind_weights, withhold_weights
from nbtools.graph.provenance import MODULE, MODULE_CLASS, SOURCE, module_of
from nbtools.graph.snapshot import snapshot, values_of
from nbtools.graph.tidy import inherit, tidy, tracking_new_nodes


def clean_up(raw: ir.Model, captured: Captured, store: WeightStore) -> ir.Model:
    progress.report(f"simplifying the {captured.part.name}")
    model = snapshot(raw)
    withhold_weights(model.graph, captured.weights)
    with tracking_new_nodes(model):
        optimizer.optimize_ir(model)
        if any(onnx_fusions.fuse(model).values()):
            optimizer.optimize_ir(model)
    _widen_rotary_tables(model.graph)
    for stack in captured.stacks:
        copy_blocks(model.graph, captured.part, stack)
    bind_weights(model.graph, captured.part, captured.weights, store)
    tidy(model)
    _label(model, captured)
    return model


def _widen_rotary_tables(graph: ir.Graph) -> None:
    """A model that counts its own positions has one row of angles for the batch. The fused node does not broadcast."""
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


def _label(model: ir.Model, captured: Captured) -> None:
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
        for key in node.metadata_props.keys() - {MODULE, MODULE_CLASS, SOURCE}:
            del node.metadata_props[key]
    for value in values_of(model):
        value.metadata_props.clear()
    for value, each in zip(model.graph.outputs, captured.part.outputs, strict=True):
        value.shape = value.shape if each.shape is None else ir.Shape(each.shape)
