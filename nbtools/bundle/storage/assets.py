"""The configs and the processor's files, on their way into a folder and out of it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from nbtools.base.errors import Error
from nbtools.bundle.documents import parse_json
from nbtools.bundle.storage.manifest import COPY_AGAIN
from nbtools.graph.io.external import check_is_no_pointer

# Keys without which the file is something else.
_TELLING_KEYS = {
    "config.json": {"model_type"},
    "tokenizer.json": {"model"},
    "tokenizer_config.json": {"tokenizer_class", "model_max_length"},
}
_ORIGINS = ("_name_or_path", "name_or_path")
_NAMES_A_PLACE = re.compile(r"(.*_)?(file|path|dir|directory|folder)")
_ABSOLUTE = re.compile(r"[/~]|[A-Za-z]:[\\/]|\\\\")


def without_local_paths(name: str, content: bytes) -> bytes:
    """transformers notes where each part of a model was loaded from, and a checkpoint may name its trainer's files."""
    if not name.endswith("config.json"):
        return content
    kept = json.loads(content, object_hook=lambda fields: dict(filter(_is_portable, fields.items())))
    return content if kept == json.loads(content) else (json.dumps(kept, indent=2) + "\n").encode()


def _is_portable(field: tuple[str, Any]) -> bool:
    key, value = field
    if not (isinstance(value, str) and value):
        return True
    return key not in _ORIGINS and not (_NAMES_A_PLACE.fullmatch(key) and _ABSOLUTE.match(value))


def read_asset(file: Path) -> bytes:
    check_is_no_pointer(file)
    content = file.read_bytes()
    if file.suffix == ".json":
        fields, keys = parse_json(content, file), _TELLING_KEYS.get(file.name)
        if keys and not (isinstance(fields, dict) and keys & fields.keys()):
            raise Error(f"{file} has no {max(keys)!r}, so it is not what its name says. {COPY_AGAIN}")
    return content
