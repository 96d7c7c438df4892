"""Serialize a model with its weights as inputs and with no metadata, so that a graph of any size is quick to check."""

from __future__ import annotations

from collections.abc import Hashable

import onnx
import onnx_ir as ir

from nbtools.graph.io.protos import restore_placeholders
from nbtools.graph.values import can_be_external, dims_of, name_of
from nbtools.graph.weights import literal_of, subgraphs_of


def serialize_without_weights(model: ir.Model) -> bytes:
    """Serialize what decides whether `model` is valid. This copies no weight, and is faster than `to_proto`."""
    proto = onnx.ModelProto(ir_version=model.ir_version)
    proto.opset_import.extend(onnx.helper.make_opsetid(*each) for each in model.opset_imports.items())
    writer = _GraphWriter()
    writer.write(model.graph, proto.graph)
    proto.graph.input.extend(writer.weights)
    for function in model.functions.values():
        ir.serde.serialize_function_into(proto.functions.add(), function, create_value_info=False)
    restore_placeholders(proto, model)
    return proto.SerializeToString()


class _GraphWriter:
    """Writes a graph and its subgraphs, and collects an input of the main graph for each weight that it leaves out."""

    def __init__(self) -> None:
        self.weights: list[onnx.ValueInfoProto] = []
        self._aliases: dict[ir.Value | None, str] = {None: ""}
        self._types: dict[Hashable, onnx.TypeProto] = {}

    def write(self, graph: ir.Graph, proto: onnx.GraphProto) -> None:
        proto.name = graph.name or ""
        for value in graph.inputs:
            proto.input.add(name=value.name, type=self._serialize_type(value))
        for value in graph.initializers.values():
            if (tensor := value.const_value) is None or self._leave_out(value, tensor):
                continue
            ir.serde.serialize_tensor_into(stored := proto.initializer.add(), tensor)
            stored.name = name_of(value)
            self._describe(value, proto)
        for node in graph:
            if (tensor := literal_of(node)) is None or not self._leave_out(node.outputs[0], tensor):
                self._write_node(node, proto)
        for value in graph.outputs:
            proto.output.add(name=value.name, type=self._serialize_type(value))

    def _write_node(self, node: ir.Node, graph: onnx.GraphProto) -> None:
        aliases = self._aliases
        inputs = [aliases[value] if value in aliases else name_of(value) for value in node.inputs]  # type: ignore[arg-type]
        outputs = list(map(name_of, node.outputs))
        while outputs and not outputs[-1]:
            outputs.pop()
        proto = graph.node.add(
            op_type=node.op_type,
            domain=node.domain,
            overload=node.overload,
            name=node.name,
            input=inputs,
            output=outputs,
        )
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH and subgraphs_of(attribute):
                self.write(attribute.value, proto.attribute.add(name=attribute.name, type=onnx.AttributeProto.GRAPH).g)
            else:
                ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
        for value in node.outputs:
            self._describe(value, graph)

    def _leave_out(self, value: ir.Value, tensor: ir.TensorProtocol) -> bool:
        if not can_be_external(value, tensor) or value.is_graph_output():
            return False
        if not value.is_graph_input():
            # Two subgraphs may each have a weight of this name.
            self._aliases[value] = name = f"{value.name} (weight {len(self.weights)})"
            self.weights.append(onnx.ValueInfoProto(name=name, type=self._serialize_tensor_type(tensor)))
        return True

    def _describe(self, value: ir.Value, graph: onnx.GraphProto) -> None:
        if value.type is not None and value.name and not value.is_graph_output() and not value.is_graph_input():
            graph.value_info.add(name=value.name, type=self._serialize_type(value))

    def _serialize_tensor_type(self, tensor: ir.TensorProtocol) -> onnx.TypeProto:
        if (key := (tensor.dtype, tensor.shape.numpy())) not in self._types:
            self._types[key] = onnx.helper.make_tensor_type_proto(tensor.dtype.value, tensor.shape.numpy())
        return self._types[key]

    def _serialize_type(self, value: ir.Value) -> onnx.TypeProto | None:
        """Most values share one of a few types, and serializing a shape is slow."""
        if value.type is None:
            return None
        dims = dims_of(value)
        kind = value.dtype if isinstance(value.type, ir.TensorType) else repr(value.type)
        if (key := (kind, None if dims is None else tuple(dims))) not in self._types:
            self._types[key] = ir.serde.serialize_type(value.type)
            if value.shape is not None:
                ir.serde.serialize_shape_into(self._types[key], value.shape)
        return self._types[key]
