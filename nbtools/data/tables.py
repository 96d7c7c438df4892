"""Read text files and tables as editors and spreadsheets save them, and find a table's inputs and labels."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from nbtools.base.errors import Error, explain_errors, unknown_name_error
from nbtools.base.memory import check_memory

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")

# In both, an earlier name wins over a later one.
TEXT_COLUMNS = ("text", "sentence", "review", "prompt", "input", "source", "content", "question", "tweet", "message")
FILE_COLUMNS = ("file_name", "filename", "path", "file_path", "image_path", "audio_path", "file", "image", "audio")
_TEXT_LABEL_COLUMNS = ("transcription", "transcript", "caption", "translation", "summary")
LABEL_COLUMNS = ("label", "labels", "class", "target", "category", "sentiment", *_TEXT_LABEL_COLUMNS)

_INDEX_COLUMN = re.compile(r"|#|id|idx|index|no\.?|nr\.?|row|unnamed:_\d+")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 10
# The bytes, the decoded text, and its cells.
_MEMORY_PER_BYTE = 12

Row = tuple[int, list[str]]
"""A line number and the cells that start there."""


def read_text(path: Path) -> str:
    """Read a Unicode file, with each line ending as a newline. A code page is refused, since it can only be guessed."""
    with explain_errors(f"{path} cannot be read", "Check the path and its permissions."):
        check_memory(_MEMORY_PER_BYTE * path.stat().st_size, f"Reading {path}", "Pass a part of it.")
        raw = path.read_bytes()
    match = charset_normalizer.from_bytes(raw, cp_isolation=["utf_8", "utf_16", "utf_32"], threshold=1.0).best()
    if match is not None and "\0" in str(match):
        raise Error(f"{path} holds NUL characters, so it is no plain text. Save it with the encoding UTF-8.")
    if match is None:
        raise Error(
            f"{path} is not text in UTF-8 or UTF-16. Save it with the encoding UTF-8; in Excel, as 'CSV UTF-8'."
        )
    return re.sub("\r+\n?", "\n", str(match).replace("\ufeff", "").rstrip("\x1a"))


@dataclass(frozen=True)
class DataTable:
    """A table without its title and its empty rows. Every row has a cell for each column."""

    path: Path
    header: list[str]
    rows: list[Row]

    def get_column(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]

    def find_column(self, names: Sequence[str]) -> int | None:
        """Return the column with the first of `names` that the header has, in any case and spacing."""
        known = list(map(_normalize_name, self.header))
        name = next((each for each in map(_normalize_name, names) if each in known), None)
        if name is not None and known.count(name) > 1:
            raise Error(f"{self.path} has several columns called {name!r}. Rename all but one.")
        return None if name is None else known.index(name)

    def require_column(self, name: str) -> int:
        if (index := self.find_column([name])) is None:
            raise unknown_name_error(f"column of {self.path}:", name, self.header)
        return index

    def has_header(self) -> bool:
        """Tell names from a first row of data, which has a number or a value that comes again in its column."""
        known = sum(_normalize_name(name) in (*TEXT_COLUMNS, *FILE_COLUMNS, *LABEL_COLUMNS) for name in self.header)
        if known >= min(2, len(self.header)):
            return True
        has_number = not known and any(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in self.header)
        return not has_number and not any(name and name in self.get_column(at) for at, name in enumerate(self.header))

    def list_data_columns(self) -> list[int]:
        """The columns that are neither empty nor an index."""
        named = [index for index, name in enumerate(self.header) if not _INDEX_COLUMN.fullmatch(_normalize_name(name))]
        return [index for index in named if any(self.get_column(index))]


def read_table(path: Path, named: Sequence[str] = ()) -> DataTable:
    """Read a CSV, TSV or JSON Lines file. `named` are the user's column names, which help to find the header."""
    text = read_text(path)
    if path.suffix.lower() == ".jsonl":
        return _parse_json_lines(path, text)
    known = {*TEXT_COLUMNS, *FILE_COLUMNS, *LABEL_COLUMNS, *map(_normalize_name, named)}
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    delimiter, start = _find_header(text, delimiters, known)
    rows = _parse_rows(path, text, delimiter, start)
    if len(rows) < 2:
        raise Error(f"{path} has no rows below its header. Add examples, under a first row such as text,label.")
    (_, header), *rows = rows
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise Error(
                f"Line {line} of {path} has {len(cells)} cells, and the header has {len(header)}. "
                f"Put quotes around a text that holds {delimiter!r}."
            )
    # Files that were joined repeat their header.
    rows = [(line, (cells + [""] * len(header))[: len(header)]) for line, cells in rows if cells != header]
    return DataTable(path, header, rows)


def _normalize_name(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _find_header(text: str, delimiters: str, known: set[str]) -> tuple[str, int]:
    """Return the delimiter and the header's line, counted from 0. Title rows may stand above it."""
    lines = text.split("\n", 10 * _MAX_TITLE_ROWS)[: 10 * _MAX_TITLE_ROWS]
    filled = [(number, line) for number, line in enumerate(lines) if line.strip(f"{delimiters} ")][:_MAX_TITLE_ROWS]
    candidates = []
    for delimiter in delimiters:
        widest = 0
        for number, line in filled:
            names = [name for cell in line.split(delimiter) if (name := _normalize_name(cell.strip(" \"'")))]
            matches = len(known.intersection(names))
            # A row of data may hold a word such as "question" too, but is no wider than the rows above it.
            if len(names) > widest or matches > 1:
                candidates.append(((matches, -number, len(names)), delimiter, number))
            widest = max(widest, len(names))
    _, delimiter, number = max(candidates, key=lambda each: each[0], default=((), delimiters[0], 0))
    return delimiter, number


def _parse_rows(path: Path, text: str, delimiter: str, start: int) -> list[Row]:
    lines = io.StringIO(text).readlines()[start:]
    # The limit guards against a quote that is never closed, which `strict` reports anyway.
    previous_limit = csv.field_size_limit(min(len(text) + 1, 2**31 - 1))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], start + 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = start + reader.line_num + 1
    except csv.Error as error:
        if delimiter != "\t":
            raise Error(
                f"Line {line} of {path} has a stray quote ({error}). Quote that cell, and double the quotes in it."
            ) from None
        # Many TSV files, such as GLUE's, quote nothing, so a quote in them is part of the text.
        rows = [(start + 1 + n, [cell.strip() for cell in each.split("\t")]) for n, each in enumerate(lines)]
    finally:
        csv.field_size_limit(previous_limit)
    return [(line, cells) for line, cells in rows if any(cells)]


def _parse_json_lines(path: Path, text: str) -> DataTable:
    records = []
    for line, each in enumerate(text.split("\n"), 1):
        if each.strip():
            with explain_errors(f"Line {line} of {path} is not a JSON object", "Write one object on each line."):
                records.append((line, dict(json.loads(each).items())))
    if not records:
        raise Error(f"{path} is empty. Add one JSON object for each example.")
    header = list(dict.fromkeys(name for _, record in records for name in record))
    for line, record in records:
        for name, value in record.items():
            if isinstance(value, list | dict) and _normalize_name(name) in (*TEXT_COLUMNS, *FILE_COLUMNS):
                raise Error(f"In line {line} of {path}, {name!r} is not a text. Load the file, and pass a list.")
    rows = [(line, ["" if each.get(name) is None else str(each[name]) for name in header]) for line, each in records]
    return DataTable(path, header, rows)
