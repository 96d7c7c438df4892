"""Paths as users give them."""

from __future__ import annotations

import os
from pathlib import Path

from nbtools.base.errors import Error


def as_path(given: object, what: str) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise Error(f"Expected the path of a {what}, but got {given!r:.80}.")
    return Path(given).expanduser()
