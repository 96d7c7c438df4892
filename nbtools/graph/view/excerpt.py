"""Serialize a scene as a small ONNX file for Netron. It is only for drawing: it has no weights or metadata."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import onnx
import onnx_ir as ir
from onnx import helper

from nbtools.graph.view.index import GraphRegion
from nbtools.graph.view.scene import Box, Edge, Scene

MAX_ELEMENTS = 8  # enough for a scalar, a shape or a permutation
MAX_TEXT = 200
FOLD_DOMAIN = "nbtools.fold"

_Type = ir.AttributeType


def excerpt(scene: Scene, address: Callable[[GraphRegion], str]) -> bytes:
    """Serialize `scene` for Netron.

    A button becomes an empty subgraph whose doc string is the `address` of the region that it opens. The doc string of
    an input or output is its label.
    """
    names = scene.edge_names
    graph = helper.make_graph(
        [_serialize_box(box, names, address) for box in scene.boxes],
        "excerpt",
        [_serialize_edge(edge, names[edge]) for edge in scene.inputs],
        [_serialize_edge(edge, names[edge]) for edge in scene.outputs],
        [_serialize_tensor(edge.tensor, names[edge]) for edge in names if edge.tensor is not None],
        value_info=[_serialize_edge(edge, names[edge]) for box in scene.boxes for edge in box.outputs],
    )
    opsets = [helper.make_opsetid(*opset) for opset in scene.index.model.opset_imports.items()]
    # Netron recognises a file at once by a plain producer name and an IR version up to 10.
    return helper.make_model(graph, opset_imports=opsets, producer_name="nbtools", ir_version=10).SerializeToString()


def _serialize_box(box: Box, names: dict[Edge, str], address: Callable[[GraphRegion], str]) -> onnx.NodeProto:
    inputs = [names[edge] if edge else "" for edge in box.inputs]
    node = helper.make_node(box.title, inputs, [names[edge] for edge in box.outputs], box.name, domain=FOLD_DOMAIN)
    if isinstance(box.content, ir.Node):
        node.domain = box.content.domain
        if box.title != "Constant":  # Netron gives a constant no box while it has its value.
            small = filter(is_small_attribute, box.content.attributes.values())
            node.attribute.extend(_serialize_attribute(attribute) for attribute in small)
    for button in box.buttons:
        empty = helper.make_graph([], button.text, [], [], doc_string=address(button.region))
        node.attribute.append(helper.make_attribute(button.label, empty))
    return node


def is_small_attribute(attribute: ir.Attr) -> bool:
    """Tell whether `attribute` is small enough to draw. Tensors and long lists, such as a tree ensemble's, are not."""
    if attribute.is_ref():
        return False
    if attribute.type in (_Type.INTS, _Type.FLOATS, _Type.STRINGS):
        return len(attribute.value) <= MAX_ELEMENTS
    if attribute.type == _Type.STRING:
        return len(attribute.value) <= MAX_TEXT
    return attribute.type in (_Type.INT, _Type.FLOAT)


def _serialize_attribute(attribute: ir.Attr) -> onnx.AttributeProto:
    proto = ir.serde.serialize_attribute(attribute)
    proto.ClearField("doc_string")
    return proto


def _serialize_edge(edge: Edge, name: str) -> onnx.ValueInfoProto:
    proto = ir.serde.serialize_value(edge.value)
    proto.name, proto.doc_string = name, edge.label or name
    proto.ClearField("metadata_props")
    return proto


def _serialize_tensor(tensor: ir.TensorProtocol, name: str) -> onnx.TensorProto:
    proto = onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
    proto.data_location = onnx.TensorProto.EXTERNAL
    if tensor.size <= MAX_ELEMENTS and tensor.dtype != ir.DataType.STRING:
        # A graph whose data file has gone is still worth drawing. A click on the node says what is missing.
        with contextlib.suppress(OSError, ValueError):
            proto.raw_data = tensor.tobytes()
            proto.data_location = onnx.TensorProto.DEFAULT
    return proto
