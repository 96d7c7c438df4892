"""Turn the chosen nodes of a graph to float16, with a `Cast` only where the two precisions meet.

The rounding and the list of unsuitable operators are ONNX Runtime's. Its own walk is not used, because it casts down
and up again between two nodes that both stay in float32, which overflows the very values that they were kept for.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.compat.onnxruntime_tools import tool
from nbtools.graph.analysis.dtypes import formal, schema_of
from nbtools.graph.values import constant_of, name_of
from nbtools.graph.weights import bodies_of, chunks, literal_of
from nbtools.surgery.draft import Draft

Uses = Sequence[tuple[ir.Node, int]]

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
LARGEST = float(np.finfo(np.float16).max)
MASKED = -1e8
"""Anything lower stands for minus infinity in an attention mask, and its size does not matter."""

# Two masks can be added, or a mask and a score, without reaching minus infinity and then NaN.
_MASKED_IN_HALF = -30_000.0
_TYPE_ATTRIBUTES = ("to", "dtype")
_RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli")


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.name != "" and value.type == ir.TensorType(FLOAT)


def can_halve(node: ir.Node, model: ir.Model) -> bool:
    """Whether the operator takes float16 wherever it now has float32."""
    schema = schema_of(node, model)
    if (
        schema is None
        or bodies_of(node)
        or node.op_type in (*tool("transformers.float16").DEFAULT_OP_BLOCK_LIST, *_RANDOM)
    ):
        return False
    slots = list(_slots(node, schema))
    is_known = all(isinstance(value.type, ir.TensorType) for value, _ in slots)
    return is_known and all("tensor(float16)" in types for value, types in slots if is_float(value))


def _slots(node: ir.Node, schema: Any) -> Iterator[tuple[ir.Value, Collection[str]]]:
    for values, parameters in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        yield from ((value, formal(parameters, at).types) for at, value in enumerate(values) if value and value.name)


def halve(draft: Draft, nodes: Collection[ir.Node], ports: Collection[str], masks: Collection[str]) -> None:
    """`ports` names the inputs and outputs that become float16 too, and `masks` the values that hold a mask."""
    for graph in list(draft.model.graphs()):
        made = [value for node in graph for value in node.outputs]
        for value in filter(is_float, dict.fromkeys((*graph.inputs, *graph.initializers.values(), *made))):
            readers = [use for use in value.uses() if use.node in nodes]
            others = [use for use in value.uses() if use.node not in nodes]
            is_port = graph is draft.graph and value.name in ports
            tensor = constant_of(value)
            if tensor is not None and readers and not others and not value.is_graph_output():
                _halve_constant(value, tensor)
            elif value.producer() in nodes or (is_port and value.is_graph_input()):
                _make_half(draft, graph, value, others, is_output=value.is_graph_output() and not is_port)
            else:
                _offer_half(draft, graph, value, readers, value.name in masks, is_port and value.is_graph_output())


def _rounded(tensor: ir.TensorProtocol) -> ir.Tensor:
    convert, array = tool("transformers.float16").convert_np_to_float16, tensor.numpy()
    pieces = [convert(np.where(piece <= MASKED, np.float32(_MASKED_IN_HALF), piece)) for piece in chunks(array)]
    return ir.Tensor(np.concatenate([np.empty(0, np.float16), *pieces]).reshape(array.shape), name=tensor.name)


def _halve_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    progress.report(f"rounding {value.name}")
    value.type, value.const_value = ir.TensorType(HALF), _rounded(tensor)
    if (node := value.producer()) and literal_of(node) is not None:
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", value.const_value)


def _make_half(draft: Draft, graph: ir.Graph, value: ir.Value, others: Uses, is_output: bool) -> None:
    """`value` becomes float16, and those who still need float32 get it through a cast."""
    value.type = ir.TensorType(HALF)
    if node := value.producer():
        for name in (name for name in _TYPE_ATTRIBUTES if name in node.attributes):
            node.attributes[name] = ir.AttrInt64(name, HALF)
        if node.op_type == "ConstantOfShape":
            filling = node.attributes.get_tensor("value") or ir.tensor([0.0], FLOAT)
            node.attributes["value"] = ir.AttrTensor("value", _rounded(filling))
    if others or is_output:
        _hand_over(graph, value, _cast(draft, graph, value, value, FLOAT), others, is_output)


def _offer_half(draft: Draft, graph: ir.Graph, value: ir.Value, readers: Uses, is_mask: bool, is_output: bool) -> None:
    """`value` stays float32, and those who need float16 get it through a cast."""
    if not readers and not is_output:
        return
    source = value
    if is_mask:
        floor = draft.constant("masked", np.float32(_MASKED_IN_HALF))
        source = _added(draft, graph, value, "Max", [value, floor])
        source.type = ir.TensorType(FLOAT)
    _hand_over(graph, value, _cast(draft, graph, value, source, HALF), readers, is_output)


def _hand_over(graph: ir.Graph, old: ir.Value, new: ir.Value, uses: Uses, is_output: bool) -> None:
    for reader, index in uses:
        reader.replace_input_with(index, new)
    if is_output:
        old.name, new.name = name_of(new), name_of(old)
        graph.outputs[:] = [new if each is old else each for each in graph.outputs]


def _cast(draft: Draft, graph: ir.Graph, of: ir.Value, source: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = _added(draft, graph, of, "Cast", [source], to=dtype)
    result.type, result.shape = ir.TensorType(dtype), of.shape
    return result


def _added(draft: Draft, graph: ir.Graph, of: ir.Value, op_type: str, inputs: list[ir.Value], **more: Any) -> ir.Value:
    """A node in the graph that defines `of`, which may lie around that of its readers."""
    beside = of.producer() or next(iter(of.consumers()), graph[0])
    node = draft.add(op_type, inputs, beside=beside, **more)
    if (home := node.graph) is not None and home is not graph:
        home.remove(node)
        graph.append(node)
    return node.outputs[0]
