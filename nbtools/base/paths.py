"""Paths as users give them, and files that are written whole."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nbtools.base.errors import Error, explained


def as_path(given: object, what: str) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        # Not `repr` of anything: that of a model prints all its weights.
        shown = reprlib.repr(text) if isinstance(text, str | int | None) else type(given).__name__
        raise Error(f"Expected the path of a {what}, but got {shown}. Pass a str or a Path.")
    with explained(f"{text!r:.200} cannot be used as a path", "Check its spelling, its length and its permissions."):
        path = Path(text).expanduser()
        # This raises for a name that the system refuses, as any later question about it would.
        path.exists()
    return path


@contextmanager
def written_whole(file: Path) -> Iterator[Path]:
    """A path to write to, which then takes the place of `file`. After an error, `file` is as it was."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".nbtools-", dir=file.parent) as folder:
        yield (draft := Path(folder, "draft"))
        draft.replace(file)
