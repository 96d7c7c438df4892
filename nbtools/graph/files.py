"""Reading any producer's ONNX file into memory, or saying plainly why it cannot be read."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from nbtools.base.errors import Error, explained
from nbtools.graph.contents import graphs_of, stored_tensors
from nbtools.graph.external import LFS_ADVICE, LFS_POINTER, read_external
from nbtools.graph.snapshot import snapshot

_EXPORT_AGAIN = "Download or export the model again."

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


def read_model(path: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None = None) -> ir.Model:
    """The model in `path` with all its weights in memory, so that its files may change or vanish afterwards.

    External data is looked up in `data_dir`, by default the folder of `path`.
    """
    file = Path(path).expanduser()
    folder = file.parent if data_dir is None else Path(data_dir).expanduser()
    model = _deserialize(_parse(file), str(file))
    _own_tensors(model, str(file), lambda tensor: read_external(tensor, folder, file))
    return model


def as_model(source: str | os.PathLike[str] | onnx.ModelProto | ir.Model) -> ir.Model:
    """`source` as a model of our own: editing the result never changes the caller's object."""
    if isinstance(source, str | os.PathLike):
        return read_model(source)
    if isinstance(source, onnx.ModelProto):
        model = _deserialize(source, "The ModelProto")
    elif isinstance(source, ir.Model):
        model = _copy(source)
    else:
        raise Error(f"Expected a path, an onnx.ModelProto or an onnx_ir.Model, but got {type(source).__name__}.")
    # `ir.load` tells the folder to the tensors of the main graph, but not to those of functions.
    folders = (tensor.base_dir for _, tensor in stored_tensors(model) if isinstance(tensor, ir.ExternalTensor))
    known = next(filter(None, folders), "")
    _own_tensors(model, "The model", lambda tensor: _read_from(tensor.base_dir or known, tensor))
    return model


def _parse(file: Path) -> onnx.ModelProto:
    content = _content(file)
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise _unreadable(file, content) from error
    # The opsets follow the graph, so a file that was cut between two fields parses but lacks them.
    if not proto.HasField("graph") or not (proto.opset_import or 0 < proto.ir_version < 3):
        raise _unreadable(file, content)
    return proto


def _content(file: Path) -> bytes:
    if file.is_dir():
        inside = sorted(str(found.relative_to(file)) for glob in ("*.onnx", "*/*.onnx") for found in file.glob(glob))
        advice = f"Name one of its files: {', '.join(inside[:10])}." if inside else "It holds no .onnx file."
        raise Error(f"{file} is a folder, not an ONNX file. {advice}")
    with explained(f"{file} cannot be read", "Check the path and its permissions."):
        if not file.exists():
            raise Error(f"{file} does not exist. Check the path; the current folder is {Path.cwd()}.")
        return file.read_bytes()


def _unreadable(file: Path, content: bytes) -> Error:
    if not content:
        return Error(f"{file} is empty. {_EXPORT_AGAIN}")
    if content.startswith(LFS_POINTER):
        return Error(f"{file} is a Git LFS pointer, not the model itself. {LFS_ADVICE}")
    if _starts_like_onnx(content):
        return Error(
            f"{file} is truncated or damaged: it starts as ONNX, but its {len(content):,} bytes "
            f"do not hold a whole model. {_EXPORT_AGAIN}"
        )
    kind = next((kind for offset, magic, kind in _OTHER_FORMATS if content.startswith(magic, offset)), None)
    return Error(f"{file} is not an ONNX model{f': it looks like {kind}' if kind else ''}. Give an .onnx file.")


def _starts_like_onnx(content: bytes) -> bool:
    """Whether it opens with a plausible `ir_version`, and then the tag of one of `ModelProto`'s next fields."""
    version, next_tag = content[1:2], content[2:3]
    return content[0] == 0x08 and version < b"\x40" and next_tag in b"\x12\x1a\x22\x28\x32\x3a\x42"


def _deserialize(proto: onnx.ModelProto, origin: str) -> ir.Model:
    if not proto.HasField("graph"):
        raise Error(f"{origin} holds no graph. {_EXPORT_AGAIN}")
    if _has_sparse_weights(proto.graph):
        # onnx_ir would drop them without a word.
        raise Error(f"{origin} has sparse initializers, which are not supported. Export it with dense weights.")
    with explained(f"{origin} is not a valid ONNX model", _EXPORT_AGAIN):
        model = ir.serde.deserialize_model(proto)
        # Some converters leave their nodes unsorted, and such a graph cannot be copied.
        for graph in _roots(model):
            if not _is_sorted(graph):
                graph.sort()
    return model


def _has_sparse_weights(graph: onnx.GraphProto) -> bool:
    bodies = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return bool(graph.sparse_initializer) or any(map(_has_sparse_weights, bodies))


def _is_sorted(graph: ir.Graph) -> bool:
    position = {node: index for index, node in enumerate(graph.all_nodes())}
    return all(position.get(source, -1) < index for node, index in position.items() for source in node.predecessors())


def _copy(model: ir.Model) -> ir.Model:
    if all(map(_is_sorted, _roots(model))):
        with explained("The model is not valid ONNX", "Run onnx.checker on it for the details."):
            return snapshot(model)
    # An unsorted graph cannot be cloned, and sorting it in place would change the caller's object.
    return _deserialize(ir.serde.serialize_model(model), "The model")


def _roots(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def _read_from(folder: str | os.PathLike[str], tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    if not folder:
        raise Error(
            f"The weight {tensor.name!r} is in the data file {os.fspath(tensor.location)!r}, and the model does not "
            "say in which folder. Pass the path of the .onnx file instead."
        )
    return read_external(tensor, Path(folder))


def _own_tensors(model: ir.Model, origin: str, read: Callable[[ir.ExternalTensor], ir.TensorProtocol]) -> None:
    """Replace the tensors that live in a file or a proto. Renaming one of the latter would write into the proto."""

    def owned(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        with explained(f"{origin} has a damaged weight, {tensor.name!r}", _EXPORT_AGAIN):
            if isinstance(tensor, ir.ExternalTensor):
                return read(tensor)
            if isinstance(tensor, ir.serde.TensorProtoTensor):
                return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
        return tensor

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
