"""Collects every message that the library can hand to a widget, from the texts in its source."""

import ast
from functools import cache
from pathlib import Path

import nbtools

# These write programs and command lines, or draw, and advise nobody in a widget.
_SKIPPED = ("cli/", "targets/card/", "render/plots/", "render/results/sketch.py", "widgets/")
_PLACEHOLDER = "thing"


@cache
def list_messages():
    """List each text of three words or more that is not a docstring, with a word for each field of an f-string."""
    root = Path(nbtools.__file__).parent
    files = [file for file in sorted(root.rglob("*.py")) if not file.relative_to(root).as_posix().startswith(_SKIPPED)]
    return [text for file in files for text in _list_texts(ast.parse(file.read_text("utf-8"))) if text.count(" ") >= 2]


def _list_texts(node):
    match node:
        case ast.Expr(ast.Constant()):
            pass
        case ast.Constant(str(text)):
            yield text
        case ast.JoinedStr(values):
            yield "".join(each.value if isinstance(each, ast.Constant) else _PLACEHOLDER for each in values)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _list_texts(child)
