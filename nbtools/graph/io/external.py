"""Read the weights that an ONNX file keeps in an external data file."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.mapped_arrays import map_chunks, should_map
from nbtools.graph.weights import copy_annotations, type_of

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_CHUNK_BYTES = 2**20


class DataFiles:
    """Copies external weights, each once: the large ones to temporary files, and the rest into memory.

    onnx_ir would memory-map the data file itself, and the process crashes if a mapped file changes.
    """

    def __init__(self) -> None:
        self._bytes: dict[tuple[Path, int, int], bytes | np.ndarray] = {}
        self._arrays: dict[tuple[int, str], np.ndarray] = {}
        self.bytes_read: dict[Path, int] = {}

    def read(self, tensor: ir.ExternalTensor, folder: Path, model_file: Path | None = None) -> ir.TensorProtocol:
        """Read one weight from its data file in `folder`. Weights at the same place in a file share an array."""
        file = _locate_data_file(os.fspath(tensor.location), folder, model_file)
        if tensor.length and tensor.length < tensor.nbytes:
            raise Error(
                f"The weight {tensor.name!r} needs {tensor.nbytes:,} bytes, but the model gives it {tensor.length:,} "
                f"in {file}. Export the model again."
            )
        if (byte_range := (file, tensor.offset or 0, tensor.nbytes)) not in self._bytes:
            self._bytes[byte_range] = self._read(file, tensor)
        if (array_key := (id(self._bytes[byte_range]), type_of(tensor))) not in self._arrays:
            self._arrays[array_key] = _decode(self._bytes[byte_range], tensor)
        return copy_annotations(tensor, ir.Tensor(self._arrays[array_key], tensor.dtype, name=tensor.name))

    def _read(self, file: Path, tensor: ir.ExternalTensor) -> bytes | np.ndarray:
        progress.report(tensor.name or "")
        start, size = tensor.offset or 0, file.stat().st_size
        refuse_lfs_pointer(file)
        self.bytes_read[file] = self.bytes_read.get(file, 0) + tensor.nbytes
        if start + tensor.nbytes > size:
            raise Error(
                f"The model's data file {file} is truncated: it is too short for the weight {tensor.name!r}, which "
                f"ends at byte {start + tensor.nbytes:,} of only {size:,}. Download or export the model again."
            )
        if self.bytes_read[file] > size:
            raise Error(f"The weights in {file} overlap, and add up to more than it holds. Export the model again.")
        with file.open("rb") as stream:
            stream.seek(start)
            if tensor.dtype.bitwidth < 8 or not should_map(tensor.nbytes):
                return stream.read(tensor.nbytes)
            sizes = (min(left, _CHUNK_BYTES) for left in range(tensor.nbytes, 0, -_CHUNK_BYTES))
            return map_chunks((np.frombuffer(stream.read(size), np.uint8) for size in sizes), tensor.nbytes)[0]


def refuse_lfs_pointer(file: Path) -> None:
    """Raise if `file` is a Git LFS pointer."""
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            advice = "Run `git lfs pull` in its repository, or download the file itself."
            raise Error(f"{file} is a Git LFS pointer, not the file that it stands for. {advice}")


def lies_within(name: str, folder: Path, anchor: Path | None) -> bool:
    """Tell whether the file `name` belongs to `folder`, after following links.

    A link may also lead into the Hugging Face cache's blobs, or beside the real location of `anchor`, the file that
    refers to `name`.
    """
    if Path(name).is_absolute() or Path(os.path.normpath(name)).parts[:1] == ("..",):
        return False
    root, target = folder.resolve(), (folder / name).resolve()
    # The Hugging Face cache links `<repo>/snapshots/<revision>/<file>` to `<repo>/blobs`, and from there to `blobs`.
    repositories = [parent.parent for parent in root.parents if parent.name == "snapshots"]
    stores = [store / "blobs" for repository in repositories for store in (repository, repository.parent)]
    is_beside = anchor is not None and target.parent == anchor.resolve().parent
    return is_beside or any(target.is_relative_to(place) for place in (root, *stores))


def _locate_data_file(location: str, folder: Path, model_file: Path | None) -> Path:
    file = folder / location
    if not lies_within(location, folder, model_file):
        raise Error(
            f"The model keeps weights in {location!r}, which lies outside its folder, {folder}. A model may not "
            "read other files: copy the data into that folder, and save the model with a location inside it."
        )
    if not file.is_file():
        raise Error(f"The model's data file {file} is missing. Copy or download it together with the .onnx file.")
    return file


def _decode(data: bytes | np.ndarray, like: ir.ExternalTensor) -> np.ndarray:
    shape = like.shape.numpy()
    if like.dtype.bitwidth < 8:
        packed = onnx.TensorProto(data_type=like.dtype.value, dims=shape, raw_data=bytes(data))
        return ir.serde.TensorProtoTensor(packed).numpy()
    array = np.frombuffer(data, like.dtype.numpy()).reshape(shape)
    array.flags.writeable = False
    return array
