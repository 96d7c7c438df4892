"""Copies of the guided notebooks. One is replaced only while it is, byte for byte, what was put there."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from nbtools.base.errors import Error, explain_errors

FIRST = "00_start_here.ipynb"

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a clone beside it.
_PLACES = (_PACKAGE / "notebooks", _PACKAGE.parent / "notebooks")
# Holds the digest of each notebook as it was copied.
_LEDGER = ".nbtools-notebooks.json"


def copy_notebooks(folder: Path) -> tuple[list[str], list[str]]:
    """The names that were written, and those where a file of the user's stands in the way of a version new to it."""
    copied, behind = [], []
    with explain_errors(f"Cannot copy the notebooks to {folder}", "Name another folder: nbtools lab DIR"):
        folder.mkdir(parents=True, exist_ok=True)
        ledger = _read_ledger(folder)
        for source in _shipped():
            copy, new = folder / source.name, _digest(source)
            found, given = _digest(copy), ledger.get(source.name)
            if found != new and (not os.path.lexists(copy) or (found and found == given and not copy.is_symlink())):
                _write(copy, source.read_bytes())
                copied.append(source.name)
                ledger[source.name] = new
            elif new not in (found, given):
                behind.append(source.name)
        if copied:
            _write(folder / _LEDGER, json.dumps(ledger, indent=1).encode())
    return copied, behind


def _shipped() -> list[Path]:
    for place in _PLACES:
        if (place / FIRST).is_file():
            return sorted(place.glob("*.ipynb"))
    raise Error(f"The notebooks are missing from {_PLACES[0]}. Install nbtools again.")


def _read_ledger(folder: Path) -> dict[str, str | None]:
    """Without one, every file counts as the user's."""
    try:
        return dict(json.loads((folder / _LEDGER).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def _digest(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else None


def _write(file: Path, content: bytes) -> None:
    """Half a notebook would pass for an edit, and stay for good."""
    draft = file.with_name(f".{file.name}.part")
    try:
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
