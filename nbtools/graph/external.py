"""Weights that an ONNX file keeps in a data file beside it."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from nbtools.base.errors import Error

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LFS_ADVICE = "Run `git lfs pull` in its repository, or download the file itself."


def read_external(tensor: ir.ExternalTensor, folder: Path, model_file: Path | None = None) -> ir.TensorProtocol:
    """`tensor` in memory. onnx_ir would map the file, and a mapped file that is overwritten kills the process."""
    file = _locate(os.fspath(tensor.location), folder, model_file)
    if tensor.length and tensor.length < tensor.nbytes:
        raise Error(
            f"The weight {tensor.name!r} needs {tensor.nbytes:,} bytes, but the model gives it {tensor.length:,} "
            f"in {file}. Export the model again."
        )
    return _decode(_read(file, tensor), tensor)


def _locate(location: str, folder: Path, model_file: Path | None) -> Path:
    file = folder / location
    if not _is_allowed(location, folder, model_file):
        raise Error(
            f"The model keeps weights in {location!r}, which lies outside its folder, {folder}. A model may not "
            "read other files: copy the data into that folder, and save the model with a location inside it."
        )
    if not file.is_file():
        raise Error(f"The model's data file {file} is missing. Copy or download it together with the .onnx file.")
    return file


def _is_allowed(location: str, folder: Path, model_file: Path | None) -> bool:
    """Whether the data lies in `folder`. It may be a link into the store that holds the model's own files."""
    if Path(location).is_absolute() or Path(os.path.normpath(location)).parts[:1] == ("..",):
        return False
    home = folder.resolve()
    # The Hugging Face cache links `snapshots/<revision>/<file>` to `blobs/<hash>`.
    stores = [(parent.parent / "blobs").resolve() for parent in home.parents if parent.name == "snapshots"]
    target = (folder / location).resolve()
    beside_model = model_file is not None and target.parent == model_file.resolve().parent
    return beside_model or any(target.is_relative_to(place) for place in (home, *stores))


def _read(file: Path, tensor: ir.ExternalTensor) -> bytes:
    start, size = tensor.offset or 0, file.stat().st_size
    with file.open("rb") as stream:
        if stream.read(len(LFS_POINTER)) == LFS_POINTER:
            raise Error(f"The model's data file {file} is a Git LFS pointer, not the weights. {LFS_ADVICE}")
        if start + tensor.nbytes > size:
            raise Error(
                f"The model's data file {file} is truncated: it is too short for the weight {tensor.name!r}, which "
                f"ends at byte {start + tensor.nbytes:,} of only {size:,}. Download or export the model again."
            )
        stream.seek(start)
        return stream.read(tensor.nbytes)


def _decode(data: bytes, like: ir.ExternalTensor) -> ir.TensorProtocol:
    shape = like.shape.numpy()
    if like.dtype.bitwidth < 8:
        packed = onnx.TensorProto(data_type=like.dtype.value, dims=shape, raw_data=data)
        array = ir.serde.TensorProtoTensor(packed).numpy()
    else:
        array = np.frombuffer(data, like.dtype.numpy()).reshape(shape)
    return ir.Tensor(array, like.dtype, name=like.name)
