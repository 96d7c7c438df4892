"""Copies the guided notebooks into a user's folder. An earlier copy is replaced only if it has not been edited."""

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
    """Copy the notebooks that are missing from `folder`, and update the unedited ones.

    Returns:
        The names that were written, and those that were kept because of edits although there is a newer version.
    """
    copied, outdated = [], []
    with explain_errors(f"Cannot copy the notebooks to {folder}", "Name another folder: nbtools lab DIR"):
        folder.mkdir(parents=True, exist_ok=True)
        ledger = _read_ledger(folder)
        for source in _list_shipped_notebooks():
            copy = folder / source.name
            latest, current = _hash_file(source), _hash_file(copy)
            recorded = ledger.get(source.name)
            is_unedited = current and current == recorded and not copy.is_symlink()
            if current != latest and (is_unedited or not os.path.lexists(copy)):
                _write_atomically(copy, source.read_bytes())
                copied.append(source.name)
                ledger[source.name] = latest
            elif latest not in (current, recorded):
                outdated.append(source.name)
        if copied:
            _write_atomically(folder / _LEDGER, json.dumps(ledger, indent=1).encode())
    return copied, outdated


def _list_shipped_notebooks() -> list[Path]:
    for place in _PLACES:
        if (place / FIRST).is_file():
            return sorted(place.glob("*.ipynb"))
    raise Error(f"The notebooks are missing from {_PLACES[0]}. Install nbtools again.")


def _read_ledger(folder: Path) -> dict[str, str | None]:
    """Read the digests of the notebooks as they were copied. Without that record, every file counts as edited."""
    try:
        return dict(json.loads((folder / _LEDGER).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def _hash_file(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else None


def _write_atomically(file: Path, content: bytes) -> None:
    """Write through a temporary file, since half a notebook would count as edited and never be replaced."""
    temporary = file.with_name(f".{file.name}.part")
    try:
        temporary.write_bytes(content)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
