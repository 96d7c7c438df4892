"""Places to write to, checked before the long work that fills them."""

from __future__ import annotations

import os
from pathlib import Path

from nbtools.base.errors import Error
from nbtools.base.paths import as_path


def output_folder(given: str) -> Path:
    folder = as_path(given, "folder")
    _check_folder(folder, folder)
    return folder


def output_file(given: str, example: str) -> Path:
    file = as_path(given, "file")
    if os.path.isdir(file) or given.endswith(("/", os.sep)):  # noqa: PTH112 - Path's own raises without permission
        raise Error(f"Cannot write {file}: it is a folder. Name a file, such as {file / example}.")
    _check_folder(file.parent, file)
    return file


def _check_folder(folder: Path, wanted: Path) -> None:
    nearest = next(filter(os.path.lexists, [folder, *folder.parents]))
    if not nearest.is_dir():
        raise Error(f"Cannot write to {wanted}, since {nearest} is not a folder. Choose another path.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise Error(f"Cannot write to {wanted}, since {nearest} is read-only for you. Choose another path.")
