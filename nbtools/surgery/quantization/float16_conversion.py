"""Convert the chosen nodes of a graph to float16, with a `Cast` only where the two precisions meet.

The rounding and the list of unsuitable operators are ONNX Runtime's. Its converter is not used, because it casts down
and up again between two nodes that both stay in float32, which overflows the very values that they were kept for.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.mapped_arrays import map_array
from nbtools.compat.onnxruntime_tools import import_ort_tool
from nbtools.graph.analysis.dtypes import get_formal_parameter, get_schema
from nbtools.graph.values import constant_of, name_of
from nbtools.graph.weights import bodies_of, chunks, literal_of
from nbtools.surgery.builder import FLOAT
from nbtools.surgery.draft import Draft

if TYPE_CHECKING:
    from onnx.defs import OpSchema

Uses = Sequence[tuple[ir.Node, int]]

FLOAT16 = ir.DataType.FLOAT16
FLOAT16_MAX = float(np.finfo(np.float16).max)
MASK_THRESHOLD = -1e8
"""Anything lower stands for minus infinity in an attention mask, and its magnitude does not matter."""

# High enough that two masks can be added, or a mask and a score, without reaching minus infinity and then NaN.
_FLOAT16_MASK_VALUE = -30_000.0
_TYPE_ATTRIBUTES = ("to", "dtype")
_RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli")


def is_float(value: ir.Value | None) -> bool:
    """Test whether `value` is a float32 tensor that is not left out."""
    return value is not None and value.name != "" and value.type == ir.TensorType(FLOAT)


def supports_float16(node: ir.Node, model: ir.Model) -> bool:
    """Test whether the operator accepts float16 for each input and output that is float32."""
    schema = get_schema(node, model)
    if schema is None or bodies_of(node):
        return False
    if node.op_type in (*import_ort_tool("transformers.float16").DEFAULT_OP_BLOCK_LIST, *_RANDOM):
        return False
    allowed_types = list(_list_allowed_types(node, schema))
    is_known = all(isinstance(value.type, ir.TensorType) for value, _ in allowed_types)
    return is_known and all("tensor(float16)" in types for value, types in allowed_types if is_float(value))


def _list_allowed_types(node: ir.Node, schema: OpSchema) -> Iterator[tuple[ir.Value, Collection[str]]]:
    """Yield each input and output of `node` with the types that its schema allows there."""
    for values, parameters in ((node.inputs, list(schema.inputs)), (node.outputs, list(schema.outputs))):
        yield from (
            (value, get_formal_parameter(parameters, at).types)
            for at, value in enumerate(values)
            if value and value.name
        )


def convert_to_float16(
    draft: Draft, nodes: Collection[ir.Node], interface: Collection[str], masks: Collection[str]
) -> None:
    """Make `nodes` compute in float16.

    `interface` names the graph inputs and outputs that become float16 too, and `masks` the values that hold a mask.
    """
    for graph in list(draft.model.graphs()):
        computed = [value for node in graph for value in node.outputs]
        for value in filter(is_float, dict.fromkeys((*graph.inputs, *graph.initializers.values(), *computed))):
            float16_readers = [use for use in value.uses() if use.node in nodes]
            float32_readers = [use for use in value.uses() if use.node not in nodes]
            is_interface = graph is draft.graph and value.name in interface
            tensor = constant_of(value)
            if tensor is not None and float16_readers and not float32_readers and not value.is_graph_output():
                _convert_constant(value, tensor)
            elif value.producer() in nodes or (is_interface and value.is_graph_input()):
                is_float32_output = value.is_graph_output() and not is_interface
                _convert_value(draft, graph, value, float32_readers, is_float32_output)
            else:
                is_float16_output = value.is_graph_output() and is_interface
                _cast_for_readers(draft, graph, value, float16_readers, value.name in masks, is_float16_output)


def _round_to_float16(tensor: ir.TensorProtocol) -> ir.Tensor:
    convert = import_ort_tool("transformers.float16").convert_np_to_float16
    array = tensor.numpy()
    mask_value = np.float32(_FLOAT16_MASK_VALUE)
    pieces = [convert(np.where(piece <= MASK_THRESHOLD, mask_value, piece)) for piece in chunks(array)]
    rounded = np.concatenate([np.empty(0, np.float16), *pieces]).reshape(array.shape)
    return ir.Tensor(map_array(rounded), name=tensor.name)


def _convert_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    progress.report(f"rounding {value.name}")
    value.type, value.const_value = ir.TensorType(FLOAT16), _round_to_float16(tensor)
    if (node := value.producer()) and literal_of(node) is not None:
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", value.const_value)


def _convert_value(draft: Draft, graph: ir.Graph, value: ir.Value, float32_readers: Uses, is_output: bool) -> None:
    """Make `value` float16, and cast it back for the readers and the graph output that need float32."""
    value.type = ir.TensorType(FLOAT16)
    if node := value.producer():
        for name in (name for name in _TYPE_ATTRIBUTES if name in node.attributes):
            node.attributes[name] = ir.AttrInt64(name, FLOAT16)
        if node.op_type == "ConstantOfShape":
            filling = node.attributes.get_tensor("value") or ir.tensor([0.0], FLOAT)
            node.attributes["value"] = ir.AttrTensor("value", _round_to_float16(filling))
    if float32_readers or is_output:
        _redirect_uses(graph, value, _cast(draft, graph, value, value, FLOAT), float32_readers, is_output)


def _cast_for_readers(
    draft: Draft, graph: ir.Graph, value: ir.Value, float16_readers: Uses, is_mask: bool, is_output: bool
) -> None:
    """Leave `value` in float32, and cast it for the readers and the graph output that need float16."""
    if not float16_readers and not is_output:
        return
    source = value
    if is_mask:
        floor = draft.constant("masked", np.float32(_FLOAT16_MASK_VALUE))
        source = _add_at_definition(draft, graph, value, "Max", [value, floor])
        source.type = ir.TensorType(FLOAT)
    _redirect_uses(graph, value, _cast(draft, graph, value, source, FLOAT16), float16_readers, is_output)


def _redirect_uses(graph: ir.Graph, old: ir.Value, new: ir.Value, uses: Uses, is_output: bool) -> None:
    for reader, index in uses:
        reader.replace_input_with(index, new)
    if is_output:
        old.name, new.name = name_of(new), name_of(old)
        graph.outputs[:] = [new if each is old else each for each in graph.outputs]


def _cast(draft: Draft, graph: ir.Graph, original: ir.Value, source: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = _add_at_definition(draft, graph, original, "Cast", [source], to=dtype)
    result.type, result.shape = ir.TensorType(dtype), original.shape
    return result


def _add_at_definition(
    draft: Draft, graph: ir.Graph, original: ir.Value, op_type: str, inputs: list[ir.Value], **attributes: Any
) -> ir.Value:
    """Add a node to the graph that defines `original`, which may enclose the subgraph of its readers."""
    beside = original.producer() or next(iter(original.consumers()), graph[0])
    node = draft.add(op_type, inputs, beside=beside, **attributes)
    if (home := node.graph) is not None and home is not graph:
        home.remove(node)
        graph.append(node)
    return node.outputs[0]
