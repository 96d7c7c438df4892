"""A file as a `ModelProto`, or a plain word on what it is instead."""

from __future__ import annotations

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from nbtools.base.errors import Error, explained
from nbtools.graph.external import check_is_no_pointer
from nbtools.graph.limits import too_deep

EXPORT_AGAIN = "Download or export the model again."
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


def parse(file: Path) -> onnx.ModelProto:
    with explained(f"{file} cannot be read", "Check the path and its permissions."):
        _check_is_file(file)
        check_is_no_pointer(file)
        if file.stat().st_size > LARGEST_PROTOBUF:
            raise _unreadable(file)
        try:
            proto = onnx.ModelProto.FromString(file.read_bytes())
        except DecodeError as error:
            raise (too_deep(str(file)) if "depth" in str(error).lower() else _unreadable(file)) from error
        # The opsets follow the graph, so a file that was cut between two fields parses but lacks them.
        if not proto.HasField("graph") or not (proto.opset_import or 0 < proto.ir_version < 3):
            raise _unreadable(file)
    return proto


def _check_is_file(file: Path) -> None:
    if file.is_dir():
        inside = sorted(str(found.relative_to(file)) for glob in ("*.onnx", "*/*.onnx") for found in file.glob(glob))
        advice = f"Name one of its files: {', '.join(inside[:10])}." if inside else "It holds no .onnx file."
        raise Error(f"{file} is a folder, not an ONNX file. {advice}")
    if not file.exists():
        is_hub_id = len(file.parts) <= 2 and not file.is_absolute() and file.suffix != ".onnx"
        other = " A model from the hub goes to nb.export." if is_hub_id else ""
        raise Error(f"{file} does not exist. Check the path; the current folder is {Path.cwd()}.{other}")
    if not file.is_file():
        raise Error(f"{file} is a device or a pipe. Give an .onnx file.")


def _unreadable(file: Path) -> Error:
    with file.open("rb") as stream:
        start, size = stream.read(16), file.stat().st_size
    if not start:
        return Error(f"{file} is empty. {EXPORT_AGAIN}")
    if not starts_like_onnx(start):
        kind = next((kind for offset, magic, kind in _OTHER_FORMATS if start.startswith(magic, offset)), None)
        return Error(f"{file} is not an ONNX model{f': it looks like {kind}' if kind else ''}. Give an .onnx file.")
    if size > LARGEST_PROTOBUF:
        return Error(f"{file} is larger than the 2 GiB that a protobuf can be. Export it again, with external data.")
    return Error(
        f"{file} is truncated or damaged: it starts as ONNX, but its {size:,} bytes do not hold a whole model. "
        f"{EXPORT_AGAIN}"
    )


def starts_like_onnx(start: bytes) -> bool:
    """Whether it opens with a plausible `ir_version`, and then the tag of one of `ModelProto`'s next fields."""
    version, next_tag = start[1:2], start[2:3]
    return start[0] == 0x08 and version < b"\x40" and next_tag in b"\x12\x1a\x22\x28\x32\x3a\x42"
