"""Read and write a bundle's assets: its configs and the processor's files."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from nbtools.base.errors import Error
from nbtools.bundle.documents import parse_json
from nbtools.bundle.storage.manifest import COPY_AGAIN
from nbtools.graph.io.external import refuse_lfs_pointer

CUSTOM_PROCESSOR = "custom_processor.json"
"""The file that marks a processor whose class transformers does not have."""

# A file with none of these keys is some other file under that name.
_REQUIRED_KEYS = {
    "config.json": {"model_type"},
    "tokenizer.json": {"model"},
    "tokenizer_config.json": {"tokenizer_class", "model_max_length"},
}
_ORIGINS = ("_name_or_path", "name_or_path")
_PATH_KEY = re.compile(r"(.*_)?(file|path|dir|directory|folder)")
_ABSOLUTE = re.compile(r"[/~]|[A-Za-z]:[\\/]|\\\\")


def without_local_paths(name: str, content: bytes) -> bytes:
    """Remove local paths from a config. transformers records where each part of a model was loaded from."""
    if not name.endswith("config.json"):
        return content
    kept = json.loads(content, object_hook=lambda fields: dict(filter(_is_portable, fields.items())))
    return content if kept == json.loads(content) else (json.dumps(kept, indent=2) + "\n").encode()


def _is_portable(field: tuple[str, Any]) -> bool:
    key, value = field
    if not (isinstance(value, str) and value):
        return True
    return key not in _ORIGINS and not (_PATH_KEY.fullmatch(key) and _ABSOLUTE.match(value))


def read_asset(file: Path) -> bytes:
    """Read one file, and refuse a JSON file that is not what its name says."""
    refuse_lfs_pointer(file)
    content = file.read_bytes()
    if file.suffix == ".json":
        fields, keys = parse_json(content, file), _REQUIRED_KEYS.get(file.name)
        if keys and not (isinstance(fields, dict) and keys & fields.keys()):
            raise Error(f"{file} has no {max(keys)!r}, so it is not what its name says. {COPY_AGAIN}")
    return content
