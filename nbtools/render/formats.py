"""Render a page as text for a terminal, or as HTML for a notebook.

All HTML escaping happens here. Styles are inline, because an untrusted notebook drops style sheets.
"""

from __future__ import annotations

import re
import textwrap
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from unicodedata import combining, east_asian_width

from nbtools.render.page import Audio, Block, Cell, Code, Collapsible, Page, Picture, Table, Text, describe, printable

# Keep MathJax (versions 3 and 2) from typesetting the text between two `$` as a formula.
_CLASSES = "nbtools-page mathjax_ignore tex2jax_ignore"
_RULE = "1px solid rgba(128,128,128,0.3)"
_CELL = f"text-align:left;vertical-align:top;padding:3px 14px 3px 0;white-space:pre-wrap;border-bottom:{_RULE}"
_NUMBER = re.compile(r"[-+]?\d[\d.,e+-]{0,20}( ?[%\w]{1,5})?")
_TONES = {
    "plain": "",
    "quiet": "opacity:0.75",
    "good": "border-left:4px solid #2e9e5b;padding:2px 10px",
    "warning": "border-left:4px solid #d9930d;padding:2px 10px",
    "bad": "border-left:4px solid #d64545;padding:2px 10px",
}


def to_text(result: object) -> str:
    """Render a result or a page as plain text."""
    return printable(_render_text(describe(result)))


def _render_text(block: Block) -> str:
    match block:
        case Page(title, blocks):
            body = "\n".join(filter(None, map(_render_text, blocks)))
            return f"{title}\n{textwrap.indent(body, '  ')}".rstrip()
        case Text(text) | Code(text):
            return text
        case Table():
            return _render_text_table(block)
        case Collapsible(summary):
            return summary
        case Audio(_, label):
            return label
        case Picture():
            return ""


def _render_text_table(table: Table) -> str:
    cells = [table.header, *table.rows] if any(table.header) else table.rows
    rows = [[_render_text_cell(cell) for cell in row] for row in cells]
    widths = [max(map(_display_width, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(_pad_cell, row, widths)).rstrip() for row in rows)


def _render_text_cell(cell: Cell) -> str:
    text = "" if isinstance(cell, Picture) else cell if isinstance(cell, str) else "  ".join(cell)
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _pad_cell(cell: str, width: int) -> str:
    return cell + " " * (width - _display_width(cell))


def _display_width(cell: str) -> int:
    """Count the terminal columns of `cell`. A wide character takes two, and a combining one none."""
    return sum(0 if combining(each) else 2 if east_asian_width(each) in "WF" else 1 for each in cell)


def to_html(result: object) -> str:
    """Render a result or a page as HTML."""
    return printable(_render_html(describe(result)))


def _render_html(block: Block) -> str:
    match block:
        case Page(title, blocks):
            heading = f'<div style="font-weight:600;margin:6px 0 4px">{escape(title)}</div>'
            return f'<div class="{_CLASSES}" style="line-height:1.45">{heading}{_render_html_blocks(blocks)}</div>'
        case Text(text, tone):
            return f'<div style="margin:4px 0;white-space:pre-wrap;{_TONES[tone]}">{escape(text)}</div>'
        case Code(text):
            return f'<pre style="margin:4px 0;max-height:28em;overflow:auto;white-space:pre">{escape(text)}</pre>'
        case Table(header, rows):
            body = (_render_html_row("th", header) if any(header) else "") + "".join(
                _render_html_row("td", row) for row in rows
            )
            return f'<table style="margin:4px 0;border-collapse:collapse;table-layout:auto">{body}</table>'
        case Collapsible(summary, blocks):
            label = f'<summary style="cursor:pointer">{escape(summary)}</summary>'
            return f"<details>{label}{_render_html_blocks(blocks)}</details>"
        case Picture(data, mime_type, description):
            source = f"data:{mime_type};base64,{b64encode(data).decode()}"
            return f'<img style="max-width:100%" alt="{escape(description)}" src="{source}">'
        case Audio(wav, label):
            source = f"data:audio/wav;base64,{b64encode(wav).decode()}"
            player = f'<audio controls style="height:32px;vertical-align:middle" src="{source}"></audio>'
            return f'<div style="margin:4px 0">{player} {escape(label)}</div>'


def _render_html_blocks(blocks: Sequence[Block]) -> str:
    return "".join(map(_render_html, blocks))


def _render_html_row(tag: str, cells: Sequence[Cell]) -> str:
    inner = "".join(_render_html_cell(tag, cell) for cell in cells)
    return f'<tr style="background:none">{inner}</tr>'


def _render_html_cell(tag: str, cell: Cell) -> str:
    if isinstance(cell, Picture):
        return f'<{tag} style="{_CELL}">{_render_html(cell)}</{tag}>'
    cell = cell if isinstance(cell, str) else "\n".join(cell)
    # A narrow table would break 1.2e-06 at its hyphen.
    style = f"{_CELL};white-space:nowrap" if _NUMBER.fullmatch(cell) else _CELL
    return f'<{tag} style="{style}">{escape(cell)}</{tag}>'
