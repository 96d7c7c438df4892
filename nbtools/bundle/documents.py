"""Versioned JSON files, read into and written from dataclasses."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from nbtools.base.errors import Error, explained

T = TypeVar("T")


def to_json(document: object, version: int) -> bytes:
    fields = TypeAdapter(type(document)).dump_python(document, mode="json")
    return (json.dumps({"format": version, **fields}, indent=2, ensure_ascii=False) + "\n").encode()


def read_document(file: Path, kind: type[T], newest: int) -> T:
    advice = "Mend it, or save it again."
    with explained(f"{file} cannot be read as JSON", advice):
        fields = json.loads(file.read_bytes())
    version = fields.pop("format", None) if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        raise Error(f'{file} needs a whole number as its version, such as "format": {newest}. {advice}')
    if version > newest:
        raise Error(f"{file} has format {version}, and this nbtools reads up to format {newest}. Upgrade nbtools.")
    try:
        return TypeAdapter(kind).validate_python(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise Error(f"{file} is damaged at {'.'.join(map(str, fault['loc']))}: {fault['msg']}. {advice}") from error
