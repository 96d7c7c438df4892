"""Read an ONNX model from any producer: check it against the limits, sort it, and copy its weights.

A file that is not a whole ONNX model gets an error that says what it is instead.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from nbtools.base.errors import Error, describe_missing_path, explain_errors
from nbtools.base.paths import as_path
from nbtools.graph.io import limits
from nbtools.graph.io.external import DataFiles, refuse_lfs_pointer
from nbtools.graph.io.limits import build_nesting_error
from nbtools.graph.io.protos import from_proto, normalize, to_proto
from nbtools.graph.snapshot import snapshot
from nbtools.graph.tidy import is_sorted, sort_nodes
from nbtools.graph.weights import copy_annotations, graphs_of, stored_tensors


def _check_nodes(model: ir.Model) -> None:
    """Check the little that nbtools assumes of every node. `onnx.checker` is stricter than real files are."""
    for node in (node for graph in graphs_of(model) for node in graph):
        if fault := _find_fault(node):
            raise ValueError(f"the {node.op_type} node {node.name or ''!r} {fault}")


def _find_fault(node: ir.Node) -> str | None:
    if node.op_type == "Constant" and len(node.outputs) != 1:
        return "must have one output"
    for name, attribute in node.attributes.items():
        wanted = _get_attribute_types(node.domain, node.op_type).get(name, attribute.type)
        if not attribute.is_ref() and (attribute.type != wanted or wanted == ir.AttributeType.UNDEFINED):
            return f"has an attribute {name!r} of the wrong type"
    return None


@cache
def _get_attribute_types(domain: str, op_type: str) -> dict[str, int]:
    """Get the declared attribute types of the operators whose attributes even a diff or a view reads."""
    if domain or op_type not in ("Constant", "ConstantOfShape"):
        return {}
    declared: Any = onnx.defs.get_schema(op_type).attributes.items()
    return {name: int(each.type) for name, each in declared}


_EXPORT_AGAIN = "Download or export the model again."
LARGEST_PROTOBUF = 2**31 - 1

# What a file is, by an offset and the bytes found there.
_OTHER_FORMATS = (
    (0, b"PK\x03\x04", "a zip archive or a PyTorch checkpoint"),
    (0, b"\x1f\x8b", "a gzip archive"),
    (0, b"GGUF", "a GGUF model"),
    (0, b"<", "a web page or other markup"),
    (4, b"ORTM", "a model in ONNX Runtime's own .ort format"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (0, b"{", "JSON text"),
    (8, b'{"', "a safetensors checkpoint"),
)


def _parse_file(file: Path) -> onnx.ModelProto:
    with explain_errors(f"{file} cannot be read", "Check the path and its permissions."):
        _check_is_file(file)
        refuse_lfs_pointer(file)
        if file.stat().st_size > LARGEST_PROTOBUF:
            raise _explain_unreadable(file)
        try:
            proto = onnx.ModelProto.FromString(file.read_bytes())
        except DecodeError as error:
            raise (
                build_nesting_error(str(file)) if "depth" in str(error).lower() else _explain_unreadable(file)
            ) from error
        # The opsets follow the graph, so a file that was cut between two fields parses but lacks them.
        if not proto.HasField("graph") or not (proto.opset_import or 0 < proto.ir_version < 3):
            raise _explain_unreadable(file)
    return proto


def _check_is_file(file: Path) -> None:
    if file.is_dir():
        inside = sorted(str(found.relative_to(file)) for glob in ("*.onnx", "*/*.onnx") for found in file.glob(glob))
        advice = f"Name one of its files: {', '.join(inside[:10])}." if inside else "It holds no .onnx file."
        raise Error(f"{file} is a folder, not an ONNX file. {advice}")
    if not file.exists():
        may_be_hub_id = len(file.parts) <= 2 and not file.is_absolute() and file.suffix != ".onnx"
        other = " For the hub, write hf://owner/name, or pass a PyTorch checkpoint to nb.export." * may_be_hub_id
        raise Error(f"{describe_missing_path(file)}{other}")
    if not file.is_file():
        raise Error(f"{file} is a device or a pipe. Give an .onnx file.")


def _explain_unreadable(file: Path) -> Error:
    with file.open("rb") as stream:
        start, size = stream.read(16), file.stat().st_size
    if not start:
        return Error(f"{file} is empty. {_EXPORT_AGAIN}")
    if not starts_like_onnx(start):
        kind = next((kind for offset, magic, kind in _OTHER_FORMATS if start.startswith(magic, offset)), None)
        return Error(f"{file} is not an ONNX model{f': it looks like {kind}' if kind else ''}. Give an .onnx file.")
    if size > LARGEST_PROTOBUF:
        return Error(f"{file} is larger than the 2 GiB that a protobuf can be. Export it again, with external data.")
    return Error(
        f"{file} is truncated or damaged: it starts as ONNX, but its {size:,} bytes do not hold a whole model. "
        f"{_EXPORT_AGAIN}"
    )


def starts_like_onnx(start: bytes) -> bool:
    """Tell whether `start` is a plausible `ir_version`, followed by the tag of another `ModelProto` field."""
    version, next_tag = start[1:2], start[2:3]
    return start[0] == 0x08 and version < b"\x40" and next_tag in b"\x12\x1a\x22\x28\x32\x3a\x42"


_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data", "string_data")


def read_model(path: str | Path, data_dir: Path | None = None, data: DataFiles | None = None) -> ir.Model:
    """Read the model at `path` with all its weights, so that its files may change or vanish afterwards.

    External data is looked up in `data_dir`, by default beside `path`. Models read with one `data` share their arrays.
    """
    file = as_path(path, "model")
    model = deserialize(_parse_file(file), str(file))
    reader = data or DataFiles()
    _load_tensors(model, str(file), lambda tensor: reader.read(tensor, data_dir or file.parent, file))
    return model


def as_model(source: onnx.ModelProto | ir.Model) -> ir.Model:
    """Copy a proto or an `onnx_ir` model, with its weights. Editing the copy never changes `source`."""
    model = deserialize(source, "The ModelProto") if isinstance(source, onnx.ModelProto) else _copy_model(source)
    # `ir.load` tells the folder to the tensors of the main graph, but not to those of functions.
    folders = (tensor.base_dir for _, tensor in stored_tensors(model) if isinstance(tensor, ir.ExternalTensor))
    known = next(filter(None, folders), "")
    reader = DataFiles()

    def read(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        if not (folder := tensor.base_dir or known):
            raise Error(
                f"The weight {tensor.name!r} is in the data file {str(tensor.location)!r}, and the model does not "
                "say in which folder. Pass the path of the .onnx file instead."
            )
        return reader.read(tensor, Path(folder))

    _load_tensors(model, "The model", read)
    return model


def deserialize(proto: onnx.ModelProto, origin: str) -> ir.Model:
    """Convert `proto` to a validated and sorted model. `origin` is what error messages call it."""
    if not proto.HasField("graph"):
        raise Error(f"{origin} holds no graph. {_EXPORT_AGAIN}")
    _check_proto(proto, origin)
    with explain_errors(f"{origin} is not a valid ONNX model", _EXPORT_AGAIN):
        model = from_proto(proto)
        _validate_model(model, origin)
        # Some converters leave their nodes unsorted, and such a graph cannot be copied.
        for graph in _list_root_graphs(model):
            sort_nodes(graph)
    return model


def _check_proto(proto: onnx.ModelProto, origin: str) -> None:
    """Check the limits one level of nesting at a time, before any node becomes a Python object."""
    level, count = [proto.graph, *proto.functions], 0
    for _ in range(limits.MAX_NESTING + 1):
        if (count := count + sum(len(graph.node) for graph in level)) > limits.MAX_NODES:
            raise limits.build_node_limit_error(origin)
        attributes = (attribute for graph in level for node in graph.node for attribute in node.attribute)
        level = [body for each in attributes for body in ([each.g] if each.HasField("g") else each.graphs)]
    if level:
        raise limits.build_nesting_error(origin)


def _validate_model(model: ir.Model, origin: str) -> None:
    limits.check_size(model, origin)
    limits.check_axes(model, origin)
    _check_nodes(model)


def _copy_model(model: ir.Model) -> ir.Model:
    with explain_errors("The model is not valid ONNX", "Run onnx.checker on it for the details."):
        _validate_model(model, "The model")
        if all(map(is_sorted, _list_root_graphs(model))):
            normalize(copy := snapshot(model))
            return copy
        # An unsorted graph cannot be cloned, and sorting it in place would change the caller's object.
        return deserialize(to_proto(model), "The model")


def _list_root_graphs(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def _load_tensors(model: ir.Model, origin: str, read: Callable[[ir.ExternalTensor], ir.TensorProtocol]) -> None:
    """Load the tensors that live in a file or a proto. Renaming one of the latter would write into the proto."""

    def load(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        with explain_errors(f"{origin} has a damaged weight, {tensor.name!r}", _EXPORT_AGAIN):
            if any(size < 0 for size in tensor.shape.numpy()):
                raise ValueError("one of its sizes is negative")
            if isinstance(tensor, ir.ExternalTensor):
                return read(tensor)
            if isinstance(tensor, ir.StringTensor):
                # This raises if the number of strings does not match the shape.
                tensor.numpy()
            return _copy_out_of_proto(tensor) if isinstance(tensor, ir.serde.TensorProtoTensor) else tensor

    for graph in graphs_of(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = load(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, load(attribute.value), attribute.doc_string)
                elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensors(name, list(map(load, attribute.value)), attribute.doc_string)


def _copy_out_of_proto(tensor: ir.serde.TensorProtoTensor) -> ir.TensorProtocol:
    proto = tensor.raw
    if tensor.size and not proto.HasField("raw_data") and not any(getattr(proto, field) for field in _DATA_FIELDS):
        # onnx_ir would fill it with zeros, however large the shape.
        raise ValueError("it has a shape, but no values")
    return copy_annotations(tensor, ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name))
