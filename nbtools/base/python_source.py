"""Write calls as Python source, and read typed text as Python values. Neither ever runs a user's text."""

from __future__ import annotations

import ast
import math
from itertools import starmap
from keyword import iskeyword
from typing import Any

from nbtools.base.errors import Error

# Python's parser raises the last two for deeply nested input.
PARSE_ERRORS = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)

_NUMBERS = {"inf": math.inf, "nan": math.nan}


def format_call(function: str, /, *args: Any, **kwargs: Any) -> str:
    """Write a call as Python source."""
    return f"{function}({', '.join([*map(repr, args), *starmap(_format_keyword, kwargs.items())])})"


def _format_keyword(name: str, value: Any) -> str:
    """Write a keyword argument. A name from a recipe can be any text, so one that is no identifier is quoted."""
    is_plain = name.isascii() and name.isidentifier() and not iskeyword(name)
    return f"{name}={value!r}" if is_plain else f"**{ {name: value}!r}"


class _ReadNumbers(ast.NodeTransformer):
    """Turns `inf` and `nan`, which Python prints but has no literal for, into constants."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_NUMBERS[node.id]) if node.id in _NUMBERS else node


def parse_literal(text: str) -> Any:
    """Read a Python literal, which may hold `inf` and `nan`. Anything else is returned as the text that it is."""
    try:
        return ast.literal_eval(_ReadNumbers().visit(ast.parse(text.strip(), mode="eval")))
    except PARSE_ERRORS:
        return text


def parse_keywords(field: str, text: str, example: str) -> dict[str, Any]:
    """Read `a=1, b=[2]` as a dict. `field` and `example` are for the error."""
    refusal = Error(f"{field} cannot be read. Write it as in a call, with plain values: {example}.")
    try:
        call = _ReadNumbers().visit(ast.parse(f"f({text})", mode="eval")).body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise refusal
        keywords = {each.arg or "": ast.literal_eval(each.value) for each in call.keywords}
    except PARSE_ERRORS as error:
        raise refusal from error
    if "" in keywords:
        raise refusal
    return keywords
