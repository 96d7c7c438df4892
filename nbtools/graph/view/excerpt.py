"""A scene as a small ONNX file for Netron. It is for drawing only: it has no weights, metadata or doc strings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import onnx
import onnx_ir as ir
from onnx import helper

from nbtools.graph.view.index import Place
from nbtools.graph.view.scene import Box, Scene, Wire

MAX_ELEMENTS = 8  # enough for a scalar, a shape or a permutation
MAX_TEXT = 200
FOLD_DOMAIN = "nbtools.fold"

_Type = ir.AttributeType


def excerpt(scene: Scene, address: Callable[[Place], str]) -> bytes:
    """A door becomes an empty subgraph with its `address` as doc string. A port's doc string is its label."""
    attached = [wire for box in scene.boxes for wire in (*box.inputs, *box.outputs) if wire]
    wires = dict.fromkeys([*attached, *scene.outputs])
    names = _wire_names(list(wires))
    graph = helper.make_graph(
        [_node(box, names, address) for box in scene.boxes],
        "excerpt",
        [_value(wire, names[wire]) for wire in scene.inputs],
        [_value(wire, names[wire]) for wire in scene.outputs],
        [_tensor(wire.tensor, names[wire]) for wire in wires if wire.tensor is not None],
        value_info=[_value(wire, names[wire]) for box in scene.boxes for wire in box.outputs],
    )
    opsets = [helper.make_opsetid(*opset) for opset in scene.atlas.model.opset_imports.items()]
    # Netron recognises a file at once by a plain producer name and an IR version up to 10.
    return helper.make_model(graph, opset_imports=opsets, producer_name="nbtools", ir_version=10).SerializeToString()


def _wire_names(wires: list[Wire]) -> dict[Wire, str]:
    names: dict[Wire, str] = {}
    taken = {""}
    for index, wire in enumerate(wires):
        name = wire.label
        while name in taken:
            name += f" #{index}"
        taken.add(name)
        names[wire] = name
    return names


def _node(box: Box, names: dict[Wire, str], address: Callable[[Place], str]) -> onnx.NodeProto:
    inputs = [names[wire] if wire else "" for wire in box.inputs]
    node = helper.make_node(box.title, inputs, [names[wire] for wire in box.outputs], box.name, domain=FOLD_DOMAIN)
    if isinstance(box.content, ir.Node):
        node.domain = box.content.domain
        if box.title != "Constant":  # Netron gives a constant no box while it has its value.
            small = filter(is_small, box.content.attributes.values())
            node.attribute.extend(_attribute(attribute) for attribute in small)
    for door in box.doors:
        button = helper.make_graph([], door.text, [], [], doc_string=address(door.place))
        node.attribute.append(helper.make_attribute(door.label, button))
    return node


def is_small(attribute: ir.Attr) -> bool:
    """Whether `attribute` is a setting. Tensors and long lists, such as a tree ensemble's, are weights."""
    if attribute.is_ref():
        return False
    if attribute.type in (_Type.INTS, _Type.FLOATS, _Type.STRINGS):
        return len(attribute.value) <= MAX_ELEMENTS
    if attribute.type == _Type.STRING:
        return len(attribute.value) <= MAX_TEXT
    return attribute.type in (_Type.INT, _Type.FLOAT)


def _attribute(attribute: ir.Attr) -> onnx.AttributeProto:
    proto = ir.serde.serialize_attribute(attribute)
    proto.ClearField("doc_string")
    return proto


def _value(wire: Wire, name: str) -> onnx.ValueInfoProto:
    proto = ir.serde.serialize_value(wire.value)
    proto.name, proto.doc_string = name, wire.label or name
    proto.ClearField("metadata_props")
    return proto


def _tensor(tensor: ir.TensorProtocol, name: str) -> onnx.TensorProto:
    proto = onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
    proto.data_location = onnx.TensorProto.EXTERNAL
    if tensor.size <= MAX_ELEMENTS and tensor.dtype != ir.DataType.STRING:
        # A graph whose data file has gone is still worth drawing. A click on the node says what is missing.
        with contextlib.suppress(OSError, ValueError):
            proto.raw_data = tensor.tobytes()
            proto.data_location = onnx.TensorProto.DEFAULT
    return proto
