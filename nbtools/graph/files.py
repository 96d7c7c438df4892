"""Any producer's ONNX model as one of our own: within the limits, sorted, and with its weights in memory."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir

from nbtools.base.errors import Error, explained
from nbtools.base.paths import as_path
from nbtools.graph import limits
from nbtools.graph.contents import graphs_of, stored_tensors
from nbtools.graph.external import DataFiles
from nbtools.graph.parsing import EXPORT_AGAIN, parse
from nbtools.graph.snapshot import snapshot
from nbtools.graph.soundness import check_nodes

_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data", "string_data")


def read_model(path: str | Path, data_dir: Path | None = None, data: DataFiles | None = None) -> ir.Model:
    """The model in `path` with all its weights in memory, so that its files may change or vanish afterwards.

    External data is looked up in `data_dir`, by default beside `path`. Models that get one `data` share their arrays.
    """
    file = as_path(path, "model")
    reader, model = data or DataFiles(), deserialize(parse(file), str(file))
    _own_tensors(model, str(file), lambda tensor: reader.read(tensor, data_dir or file.parent, file))
    return model


def as_model(source: onnx.ModelProto | ir.Model) -> ir.Model:
    """A copy: editing it never changes the caller's object."""
    model = deserialize(source, "The ModelProto") if isinstance(source, onnx.ModelProto) else _copy(source)
    # `ir.load` tells the folder to the tensors of the main graph, but not to those of functions.
    folders = (tensor.base_dir for _, tensor in stored_tensors(model) if isinstance(tensor, ir.ExternalTensor))
    known, reader = next(filter(None, folders), ""), DataFiles()

    def read(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        if not (folder := tensor.base_dir or known):
            raise Error(
                f"The weight {tensor.name!r} is in the data file {str(tensor.location)!r}, and the model does not "
                "say in which folder. Pass the path of the .onnx file instead."
            )
        return reader.read(tensor, Path(folder))

    _own_tensors(model, "The model", read)
    return model


def deserialize(proto: onnx.ModelProto, origin: str) -> ir.Model:
    if not proto.HasField("graph"):
        raise Error(f"{origin} holds no graph. {EXPORT_AGAIN}")
    _check_proto(proto, origin)
    with explained(f"{origin} is not a valid ONNX model", EXPORT_AGAIN):
        model = ir.serde.deserialize_model(proto)
        _check(model, origin)
        # Some converters leave their nodes unsorted, and such a graph cannot be copied.
        for graph in _roots(model):
            if not _is_sorted(graph):
                graph.sort()
    return model


def _check_proto(proto: onnx.ModelProto, origin: str) -> None:
    """A level at a time, before any node becomes a Python object."""
    level, count = [proto.graph, *proto.functions], 0
    for _ in range(limits.MOST_NESTING + 1):
        if (count := count + sum(len(graph.node) for graph in level)) > limits.MOST_NODES:
            raise limits.too_many_nodes(origin)
        if any(getattr(graph, "sparse_initializer", None) for graph in level):
            # onnx_ir would drop them without a word.
            raise Error(f"{origin} has sparse initializers, which are not supported. Export it with dense weights.")
        attributes = (attribute for graph in level for node in graph.node for attribute in node.attribute)
        level = [body for each in attributes for body in ([each.g] if each.HasField("g") else each.graphs)]
    if level:
        raise limits.too_deep(origin)


def _check(model: ir.Model, origin: str) -> None:
    limits.check_size(model, origin)
    limits.check_axes(model, origin)
    check_nodes(model)


def _is_sorted(graph: ir.Graph) -> bool:
    position = {node: index for index, node in enumerate(graph.all_nodes())}
    return all(position.get(source, -1) < index for node, index in position.items() for source in node.predecessors())


def _copy(model: ir.Model) -> ir.Model:
    with explained("The model is not valid ONNX", "Run onnx.checker on it for the details."):
        _check(model, "The model")
        if all(map(_is_sorted, _roots(model))):
            return snapshot(model)
        # An unsorted graph cannot be cloned, and sorting it in place would change the caller's object.
        return deserialize(ir.serde.serialize_model(model), "The model")


def _roots(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def _own_tensors(model: ir.Model, origin: str, read: Callable[[ir.ExternalTensor], ir.TensorProtocol]) -> None:
    """Replace the tensors that live in a file or a proto. Renaming one of the latter would write into the proto."""

    def owned(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        with explained(f"{origin} has a damaged weight, {tensor.name!r}", EXPORT_AGAIN):
            if any(size < 0 for size in tensor.shape.numpy()):
                raise ValueError("one of its sizes is negative")
            if isinstance(tensor, ir.ExternalTensor):
                return read(tensor)
            if isinstance(tensor, ir.StringTensor):
                # It keeps its texts as a list, which has yet to be held against its shape.
                tensor.numpy()
            return _in_memory(tensor) if isinstance(tensor, ir.serde.TensorProtoTensor) else tensor

    for graph in graphs_of(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = owned(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, owned(attribute.value))
                elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensors(name, [owned(tensor) for tensor in attribute.value])


def _in_memory(tensor: ir.serde.TensorProtoTensor) -> ir.TensorProtocol:
    proto = tensor.raw
    if tensor.size and not proto.HasField("raw_data") and not any(getattr(proto, field) for field in _DATA_FIELDS):
        # onnx_ir would make up zeros, of any size.
        raise ValueError("it has a shape, but no values")
    return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
