"""Checks that an output path can be written, before a command starts its slow work."""

from __future__ import annotations

import os
from pathlib import Path

from nbtools.base.errors import Error
from nbtools.base.paths import as_path


def validate_output_folder(given: str) -> Path:
    """Return `given` as the path of a folder to write to. It does not have to exist."""
    folder = as_path(given, "folder")
    _check_writable(folder, folder)
    return folder


def validate_output(given: str) -> Path:
    """Return `given` as a path for `Session.save`: a folder, or one `.onnx` file."""
    is_file = given.endswith(".onnx") and not Path(given).is_dir()
    return validate_output_file(given, "model.onnx") if is_file else validate_output_folder(given)


def validate_output_file(given: str, example: str) -> Path:
    """Return `given` as the path of a file to write. `example` is the file name to suggest if it is a folder."""
    file = as_path(given, "file")
    if os.path.isdir(file) or given.endswith(("/", os.sep)):  # noqa: PTH112 - Path's own raises without permission
        raise Error(f"Cannot write {file}: it is a folder. Name a file, such as {file / example}.")
    _check_writable(file.parent, file)
    return file


def _check_writable(folder: Path, wanted: Path) -> None:
    """Check that the nearest existing ancestor of `folder` is a writable folder. The error names `wanted`."""
    nearest = next(filter(os.path.lexists, [folder, *folder.parents]))
    if not nearest.is_dir():
        raise Error(f"Cannot write to {wanted}, since {nearest} is not a folder. Choose another path.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise Error(f"Cannot write to {wanted}, since {nearest} is read-only for you. Choose another path.")
