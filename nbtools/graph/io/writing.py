"""Write graphs of any size, without local paths. A protobuf holds 2 GiB, so weights go into a data file beside it."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from nbtools.base import progress
from nbtools.base.errors import explain_errors
from nbtools.base.mapped_arrays import find_temporary_folder
from nbtools.base.memory import check_memory
from nbtools.graph.io.protos import to_proto
from nbtools.graph.values import external_weights, name_of
from nbtools.graph.weights import chunks, copy_annotations, stored_tensors

# This leaves 147 MB for the graph itself.
MOST_EMBEDDED_BYTES = 2_000_000_000
# ONNX Runtime memory-maps a data file and computes on it in place, so each weight has to be aligned.
_ALIGNMENT = 64
_MIN_LIFTED_ELEMENTS = 1025
# The message, protobuf's encoding of it, and the bytes that it returns.
_COPIES_IN_SERIALIZING = 3


def fits_a_protobuf(model: ir.Model) -> bool:
    """Tell whether the weights that the model embeds fit in one protobuf."""
    return _count_embedded_bytes(model) < MOST_EMBEDDED_BYTES


def _count_embedded_bytes(model: ir.Model) -> int:
    embedded = (tensor for _, tensor in stored_tensors(model) if not isinstance(tensor, ir.ExternalTensor))
    return sum(tensor.nbytes for tensor in embedded if tensor.dtype != ir.DataType.STRING)


def serialize_model(model: ir.Model) -> bytes:
    """Serialize the model as an ONNX protobuf."""
    needed = _COPIES_IN_SERIALIZING * _count_embedded_bytes(model)
    check_memory(needed, "Writing a graph with its weights inside it", "Free some, or quantize the model first.")
    with explain_errors(
        "The graph cannot be written as ONNX", "If a surgery made it, undo that; else export it again."
    ):
        return to_proto(model).SerializeToString()


def move_weights(models: Collection[ir.Model], file: Path) -> int | None:
    """Write the large weights to `file`, each array once, and point `models` at it. Pass snapshots.

    Returns the CRC-32 of the file, or `None` if there was nothing to write.
    """
    if not (groups := _group_by_array(models)):
        return None
    checksum = 0
    # Written here and not by onnx_ir, whose `ndarray.tofile` does not always report a full disk.
    with file.open("wb") as stream:
        for tensor, values in groups:
            progress.report(name_of(values[0]))
            offset = stream.tell() + -stream.tell() % _ALIGNMENT
            for piece in _iterate_bytes(bytes(offset - stream.tell()), tensor):
                stream.write(piece)
                checksum = zlib.crc32(piece, checksum)
            for value in values:
                shape = ir.Shape(tensor.shape.numpy())
                external = ir.ExternalTensor(
                    file.name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name_of(value)
                )
                value.const_value = copy_annotations(value.const_value or tensor, external)
    return checksum


@contextmanager
def prepare_for_loading(model: ir.Model) -> Iterator[bytes | Path]:
    """Yield a snapshot in a form that ONNX Runtime opens: its protobuf if that fits, and else a temporary file."""
    if fits_a_protobuf(model):
        yield serialize_model(model)
        return
    with TemporaryDirectory(prefix="nbtools-", dir=find_temporary_folder(), ignore_cleanup_errors=True) as folder:
        file = Path(folder, "model.onnx")
        with explain_errors(
            f"Weights past 2 GB cannot be written to {folder}", "Set TMPDIR to a folder with more free space."
        ):
            move_weights([model], file.with_suffix(".data"))
            file.write_bytes(serialize_model(model))
        yield file


def _group_by_array(models: Collection[ir.Model]) -> list[tuple[ir.TensorProtocol, list[ir.Value]]]:
    groups: dict[tuple[int, ir.DataType], tuple[ir.TensorProtocol, list[ir.Value]]] = {}
    for model in models:
        if not fits_a_protobuf(model):
            # Some converters keep the weights in `Constant` nodes.
            LiftConstantsToInitializersPass(size_limit=_MIN_LIFTED_ELEMENTS)(model)
        for value, tensor in (pair for graph in model.graphs() for pair in external_weights(graph)):
            if not isinstance(tensor, ir.ExternalTensor):
                groups.setdefault((id(tensor.raw), tensor.dtype), (tensor, []))[1].append(value)
    return list(groups.values())


def _iterate_bytes(padding: bytes, tensor: ir.TensorProtocol) -> Iterator[bytes]:
    yield padding
    if tensor.dtype.bitwidth < 8:
        yield tensor.tobytes()
    else:
        yield from (piece.tobytes() for piece in chunks(tensor.numpy()))
