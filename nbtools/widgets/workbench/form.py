"""A surgery's form, made from its signature and its docstring."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from inspect import Parameter, formatannotation
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from nbtools.base.errors import Error
from nbtools.surgery.definition import Definition, Surgery
from nbtools.widgets.workbench.desk import Desk
from nbtools.widgets.workbench.elements import Element, box, prose


class Form:
    """A field that is left empty means the default, which its placeholder shows."""

    def __init__(self, desk: Desk, definition: Definition) -> None:
        self._desk, self._definition = desk, definition
        self._parameters = list(definition.__signature__.parameters.values())

    def draw(self) -> Iterator[Element]:
        for parameter in self._parameters:
            name, choices = self._name(parameter), list(_choices(parameter))
            is_required = parameter.default is parameter.empty
            if choices and self._desk.typed.get(name) not in choices:
                self._desk.typed[name] = choices[0] if is_required else str(parameter.default)
            placeholder = "required" if is_required else str(parameter.default)
            label = parameter.name if choices else f"{parameter.name}{_kind(parameter)}"
            field = self._desk.field(name, label, choices=choices, placeholder=placeholder, data_enter="Preview")
            yield box("parameter", field, prose(help_for(parameter.name, str(self._definition.__doc__))))

    def surgery(self) -> Surgery:
        typed = [(each, self._desk.text(self._name(each))) for each in self._parameters]
        if missing := [each.name for each, text in typed if not text and each.default is each.empty]:
            raise Error(f"{self._definition.name} needs a value for {missing[0]}. Fill in that field.")
        values = [(each, _value(each, text)) for each, text in typed if text]
        return self._definition(**{each.name: value for each, value in values if value != each.default})

    def _name(self, parameter: Parameter) -> str:
        return f"{self._definition.name}.{parameter.name}"


def help_for(name: str, docstring: str) -> str:
    """The line `name: ...` with its indented continuation, or else the sentences that mention the name in backticks."""
    if entry := re.search(rf"^( *){name}(?: \(.*?\))?: (.*(?:\n\1 +.*)*)", docstring, flags=re.M):
        return " ".join(entry[2].split())
    sentences = re.split(r"(?<=[.!?]) ", " ".join(docstring.split()))
    return " ".join(sentence for sentence in sentences if re.search(rf"`{name}[`=]", sentence))


def _types(parameter: Parameter) -> tuple[Any, ...]:
    """The alternatives of its annotation or, with none, the type of its default."""
    annotation = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _choices(parameter: Parameter) -> dict[str, Any]:
    """Every value that it can take, by its label; nothing if there is no such list."""
    few = {bool: (False, True), type(None): (None,)}
    groups = [get_args(kind) if get_origin(kind) is Literal else few.get(kind, ()) for kind in _types(parameter)]
    values = [value for group in groups for value in group]
    if not all(groups) or values == [None]:
        return {}
    return {str(value): value for value in (*values, parameter.default) if value is not parameter.empty}


def _kind(parameter: Parameter) -> str:
    return "" if parameter.annotation is parameter.empty else f": {formatannotation(parameter.annotation)}"


def _value(parameter: Parameter, text: str) -> Any:
    """A Python literal, where text needs no quotes. The surgery then checks it against the annotation."""
    if text in (choices := _choices(parameter)):
        return choices[text]
    try:
        literal = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
    kinds = [get_origin(kind) or kind for kind in _types(parameter)]
    takes_more_than_text = any(kind not in (str, type(None)) for kind in kinds)
    is_literal = str not in kinds or takes_more_than_text or type(literal) in kinds
    return literal if is_literal else text
