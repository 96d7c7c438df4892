"""A page as text for a terminal."""

from __future__ import annotations

import textwrap

from nbtools.render.page import Audio, Block, Code, Fold, Page, Picture, Table, Text, describe


def to_text(result: object) -> str:
    return _text(describe(result))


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
    rows = [[cell.replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
