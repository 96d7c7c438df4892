"""A page as text for a terminal."""

from __future__ import annotations

import textwrap
from unicodedata import combining, east_asian_width

from nbtools.render.page import Audio, Block, Code, Fold, Page, Picture, Table, Text, describe, printable


def to_text(result: object) -> str:
    return printable(_text(describe(result)))


def _text(block: Block) -> str:
    match block:
        case Page(title, blocks):
            body = "\n".join(filter(None, map(_text, blocks)))
            return f"{title}\n{textwrap.indent(body, '  ')}".rstrip()
        case Text(text) | Code(text):
            return text
        case Table():
            return _table(block)
        case Fold(summary):
            return summary
        case Audio(_, label):
            return label
        case Picture():
            return ""


def _table(table: Table) -> str:
    rows = [table.header, *table.rows] if any(table.header) else table.rows
    rows = [[printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(_padded, row, widths)).rstrip() for row in rows)


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - _width(cell))


def _width(cell: str) -> int:
    """In a terminal's columns, of which a Chinese character takes two."""
    return sum(0 if combining(each) else 2 if east_asian_width(each) in "WF" else 1 for each in cell)
