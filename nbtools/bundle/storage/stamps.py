"""Stamps: a trailer on a standalone file with its model's fingerprint and a digest that shows later edits."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx

from nbtools.base.paths import OverwriteError

STAMP_KEY = "nbtools.stamp"
DATA_KEY = "nbtools.data"

_DIGITS = 32
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Stamp:
    """The stamp of one file format."""

    encode: Callable[[str], bytes]
    """Wraps a text in bytes that readers of the format accept at the end of a file."""

    def append(self, file: Path, fingerprint: str) -> None:
        """Stamp the end of `file`."""
        mark = self._mark(fingerprint, _hash_start(file, file.stat().st_size))
        with file.open("ab") as stream:
            stream.write(mark)

    def check(self, file: Path, fingerprint: str, place: str = "file") -> None:
        """Raise unless `file` does not exist, or was stamped with `fingerprint` and is unedited since."""
        if os.path.lexists(file) and (loss := self._find_loss(file, fingerprint)):
            raise OverwriteError(f"This would overwrite {file}, which {loss}.", place)

    def _find_loss(self, file: Path, fingerprint: str) -> str | None:
        if not file.is_file():
            return "is no plain file"
        size = max(0, file.stat().st_size - len(self._mark(fingerprint, fingerprint)))
        with file.open("rb") as stream:
            stream.seek(size)
            found = stream.read()
        digest = _hash_start(file, size)
        if found == self._mark(fingerprint, digest):
            return None
        if digest[:_DIGITS].encode() in found:
            return "was written for another model"
        return "has been edited, or does not come from this version of nbtools"

    def _mark(self, fingerprint: str, digest: str) -> bytes:
        return self.encode(f"{fingerprint[:_DIGITS]} {digest[:_DIGITS]}")


def _hash_start(file: Path, size: int) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        for start in range(0, size, _BLOCK):
            digest.update(stream.read(min(_BLOCK, size - start)))
    return digest.hexdigest()


def encode_metadata(key: str, text: str) -> bytes:
    """Encode a metadata entry to append to a model. Two concatenated protobuf messages parse as one."""
    entry = onnx.StringStringEntryProto(key=key, value=text)
    return onnx.ModelProto(metadata_props=[entry]).SerializeToString()


HTML_STAMP = Stamp(lambda text: f"<!-- {STAMP_KEY} {text} -->\n".encode())
MODEL_STAMP = Stamp(lambda text: encode_metadata(STAMP_KEY, text))
TENSOR_STAMP = Stamp(lambda text: onnx.TensorProto(doc_string=f"{STAMP_KEY} {text}").SerializeToString())
