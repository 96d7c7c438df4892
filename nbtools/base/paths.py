"""Validate the paths that users give, and hash and atomically write files."""

from __future__ import annotations

import hashlib
import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nbtools.base.errors import Error, explain_errors

# The hub's rule: an optional owner and a name, which start and end with a letter or digit, and hold no "--" or "..".
_HUB_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\b[\w.-]+\b/)?\b[\w.-]{1,96}\b", re.ASCII)
_MODEL_FILE_SUFFIXES = (".onnx", ".ort", ".safetensors")


class OverwriteError(Error):
    """A write would have destroyed existing files. The command line and the workbench each word their own remedy."""

    def __init__(self, loss: str, place: str) -> None:
        super().__init__(loss, place)
        self.loss, self.place = loss, place

    def __str__(self) -> str:
        return self.advise("pass overwrite=True")

    def advise(self, how_to_overwrite: str) -> str:
        """Build the message, with the caller's own instruction for overwriting."""
        return f"{self.loss} Nothing was changed. Choose another {self.place}, or {how_to_overwrite}."


def validate_overwrite(overwrite: object) -> bool:
    """Check that `overwrite` is a bool, since a string such as "no" would count as true."""
    if not isinstance(overwrite, bool):
        raise Error(f"overwrite must be True or False, not {reprlib.repr(overwrite)}.")
    return overwrite


def hash_file(file: Path | bytes) -> str:
    """Return the SHA-256 of a file, or of the bytes that it will hold."""
    if isinstance(file, bytes):
        return hashlib.sha256(file).hexdigest()
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def as_path(given: object, what: str) -> Path:
    """Convert what a user gave to a `Path`, or raise an error that calls it the path of a `what`."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        # Other objects are shown by their type, because the `repr` of a model prints all its weights.
        shown = reprlib.repr(text) if isinstance(text, str | int | None) else type(given).__name__
        raise Error(f"Expected the path of a {what}, but got {shown}. Pass a str or a Path.")
    with explain_errors(
        f"{text!r:.200} cannot be used as a path", "Check its spelling, its length and its permissions."
    ):
        path = Path(text).expanduser()
        # This raises for a name that the system refuses, so that the error comes here and is explained.
        path.exists()
    return path


def is_hub_id(name: object) -> bool:
    """Check whether `name` is a text that the hub would take as the name of a model."""
    return isinstance(name, str) and _HUB_ID.fullmatch(name) is not None


def may_be_on_hub(name: object) -> bool:
    """Check whether a name that does not exist here is worth asking the hub for, or can only be a mistyped path."""
    return is_hub_id(name) and not str(name).lower().endswith(_MODEL_FILE_SUFFIXES)


@contextmanager
def write_atomically(file: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `file` when the block ends. After an error, `file` is unchanged."""
    if file.exists() and not file.is_file():
        raise OSError("it is a folder, a device or a pipe")
    file.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".nbtools-", dir=file.parent) as folder:
        yield (temporary := Path(folder, "draft"))
        temporary.replace(file)
