"""Read and write versioned JSON files as dataclasses, with clear errors for those that were edited by hand."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from nbtools.base.errors import Error, explain_errors
from nbtools.base.wording import format_bytes
from nbtools.graph.io.external import refuse_lfs_pointer

T = TypeVar("T")

_LARGEST_BYTES = 16_000_000
_REMEDY = "Mend it, or copy it again."
_SYNTAX = "JSON takes straight double quotes, true, false and null, and no comments or trailing commas."

# Building a schema takes longer than all the rest of saving or loading a small model.
_get_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def to_json(document: object, version: int) -> bytes:
    """Serialize a dataclass, with its format version as the first key."""
    fields = _get_adapter(type(document)).dump_python(document, mode="json", by_alias=True)
    return (json.dumps({"format": version, **fields}, indent=2, ensure_ascii=False) + "\n").encode()


def read_document(file: Path, kind: type[T], newest: int) -> T:
    """Read `file` as the dataclass `kind`. Refuse a format version above `newest`."""
    return read_versioned_document(file, kind, newest)[0]


def read_versioned_document(file: Path, kind: type[T], newest: int) -> tuple[T, int]:
    """As `read_document`, and also return the file's format version, for a migration."""
    what = kind.__name__.lower()
    fields = parse_json(_read_bytes(file, what), file, object_pairs_hook=_refuse_repeated_keys)
    if not isinstance(fields, dict) or "format" not in fields:
        raise Error(f'{file} is no {what} of nbtools, which starts with {{"format": {newest}, ...}}. {_REMEDY}')
    if type(version := fields.pop("format")) is not int or version < 1:
        raise Error(f'{file} has the format {version!r:.40}. Write a plain whole number, as in "format": {newest}.')
    if version > newest:
        raise Error(f"{file} has format {version}, and this nbtools reads up to format {newest}. Upgrade nbtools.")
    try:
        return _get_adapter(kind).validate_python(fields), version
    except ValidationError as error:
        # A misspelt key is also a missing one, and says more.
        fault = min(error.errors(), key=lambda fault: fault["type"] == "missing")
        reason = "no such key is known" if fault["type"] == "unexpected_keyword_argument" else fault["msg"]
        raise Error(f"{file} is damaged at {'.'.join(map(str, fault['loc']))}: {reason}. {_REMEDY}") from error


def parse_json(content: bytes, file: Path, **options: Any) -> Any:
    """Parse JSON in any Unicode encoding, and explain a syntax error with its place."""
    failed = f"{file} cannot be read as JSON"
    with explain_errors(failed, _REMEDY):
        try:
            return json.loads(content, **options)
        except UnicodeDecodeError as error:
            raise Error(f"{failed}: byte {error.start:,} is not Unicode. If it is text, save it as UTF-8.") from error
        except json.JSONDecodeError as error:
            if not error.doc[error.pos :].strip():
                raise Error(f"{failed}: it ends too soon. Close its brackets, or copy it again.") from error
            near = error.doc[max(0, error.pos - 30) : error.pos + 30].strip()
            place = f"line {error.lineno}, column {error.colno}"
            raise Error(f"{failed}: {error.msg} ({place}), near {near!r}. {_SYNTAX} {_REMEDY}") from error


def _read_bytes(file: Path, what: str) -> bytes:
    with explain_errors(f"{file} cannot be read", "Check the path and its permissions."):
        if not file.is_file():
            raise Error(f"There is no file {file}. Check the path; the current folder is {Path.cwd()}.")
        if (size := file.stat().st_size) > _LARGEST_BYTES and not _starts_as_written(file):
            raise Error(f"{file} has {format_bytes(size)}, far too much for a {what}. Give the .json file.")
        refuse_lfs_pointer(file)
        return file.read_bytes()


def _starts_as_written(file: Path) -> bool:
    """A recipe that `to_json` wrote may be large, since it holds the arrays that `set_constant` was given."""
    with file.open("rb") as stream:
        return b"".join(stream.read(32).split()).startswith(b'{"format":')


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, of which `json` would silently keep the last."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return fields
