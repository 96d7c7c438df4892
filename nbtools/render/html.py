"""A page as HTML. All escaping happens here. Styles are inline, since a notebook that is not trusted drops others."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Sequence
from html import escape

from nbtools.render.page import Audio, Block, Code, Fold, Page, Picture, Table, Text, describe, printable

# A notebook runs MathJax over HTML outputs, and would set what lies between two `$`. The second name is version 2's.
_CLASSES = "nbtools-page mathjax_ignore tex2jax_ignore"
_RULE = "1px solid rgba(128,128,128,0.3)"
_CELL = f"text-align:left;vertical-align:top;padding:3px 14px 3px 0;white-space:pre-wrap;border-bottom:{_RULE}"
_TONES = {
    "plain": "",
    "quiet": "opacity:0.75",
    "good": "border-left:4px solid #2e9e5b;padding:2px 10px",
    "warning": "border-left:4px solid #d9930d;padding:2px 10px",
    "bad": "border-left:4px solid #d64545;padding:2px 10px",
}


def to_html(result: object) -> str:
    return printable(_html(describe(result)))


def _html(block: Block) -> str:
    match block:
        case Page(title, blocks):
            heading = f'<div style="font-weight:600;margin:6px 0 4px">{escape(title)}</div>'
            return f'<div class="{_CLASSES}" style="line-height:1.45">{heading}{_all(blocks)}</div>'
        case Text(text, tone):
            return f'<div style="margin:4px 0;white-space:pre-wrap;{_TONES[tone]}">{escape(text)}</div>'
        case Code(text):
            return f'<pre style="margin:4px 0;max-height:28em;overflow:auto;white-space:pre">{escape(text)}</pre>'
        case Table(header, rows):
            body = (_row("th", header) if any(header) else "") + "".join(_row("td", row) for row in rows)
            return f'<table style="margin:4px 0;border-collapse:collapse;table-layout:auto">{body}</table>'
        case Fold(summary, blocks):
            return f'<details><summary style="cursor:pointer">{escape(summary)}</summary>{_all(blocks)}</details>'
        case Picture(data, mime_type, description):
            source = f"data:{mime_type};base64,{b64encode(data).decode()}"
            return f'<img style="max-width:100%" alt="{escape(description)}" src="{source}">'
        case Audio(wav, label):
            source = f"data:audio/wav;base64,{b64encode(wav).decode()}"
            player = f'<audio controls style="height:32px;vertical-align:middle" src="{source}"></audio>'
            return f'<div style="margin:4px 0">{player} {escape(label)}</div>'


def _all(blocks: Sequence[Block]) -> str:
    return "".join(map(_html, blocks))


def _row(tag: str, cells: Sequence[str]) -> str:
    inner = "".join(f'<{tag} style="{_CELL}">{escape(cell)}</{tag}>' for cell in cells)
    return f'<tr style="background:none">{inner}</tr>'
