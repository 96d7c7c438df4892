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
from nbtools.widgets.workbench.elements import Element, box, prose
from nbtools.widgets.workbench.state import WorkbenchState

# The last two are how the parser gives up on deep nesting.
_NO_LITERAL = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)


class Form:
    """A field that is left empty means the default, which its placeholder shows."""

    def __init__(self, desk: WorkbenchState, definition: Definition) -> None:
        self._desk, self._definition = desk, definition
        self._parameters = list(definition.__signature__.parameters.values())

    def draw(self) -> Iterator[Element]:
        for parameter in self._parameters:
            yield box(
                "parameter", self._field(parameter), prose(help_for(parameter.name, str(self._definition.__doc__)))
            )

    def surgery(self) -> Surgery:
        typed = [(each, self._desk.text(self._name(each))) for each in self._parameters]
        if missing := [each.name for each, text in typed if not text and each.name in self._definition.required]:
            raise Error(f"{self._definition.name} needs a value for {missing[0]}. Fill in that field.")
        arguments: dict[str, Any] = {}
        for each, text in typed:
            if each.kind is each.VAR_KEYWORD:
                arguments |= _keywords(each.name, text, taken=[other.name for other, _ in typed])
            elif text and (value := _value(each, text)) != each.default:
                arguments[each.name] = value
        return self._definition(**arguments)

    def _field(self, parameter: Parameter) -> Element:
        name = self._name(parameter)
        if parameter.kind is parameter.VAR_KEYWORD:
            return self._desk.field(name, parameter.name, placeholder="name=value, ...", data_enter="Preview")
        choices, is_required = list(_choices(parameter)), parameter.default is parameter.empty
        if choices and self._desk.typed.get(name) not in choices:
            self._desk.typed[name] = choices[0] if is_required else str(parameter.default)
        placeholder = "required" if is_required else str(parameter.default)
        label = parameter.name if choices else f"{parameter.name}{_kind(parameter)}"
        return self._desk.field(name, label, choices=choices, placeholder=placeholder, data_enter="Preview")

    def _name(self, parameter: Parameter) -> str:
        return f"{self._definition.name}.{parameter.name}"


def help_for(name: str, docstring: str) -> str:
    """The line `name: ...` with its indented continuation, or else the sentences that mention the name in backticks."""
    if entry := re.search(rf"^( *){name}(?: \(.*?\))?: (.*(?:\n\1 +.*)*)", docstring, flags=re.M):
        return " ".join(entry[2].split())
    sentences = re.split(r"(?<=[.!?]) ", " ".join(docstring.split()))
    return " ".join(sentence for sentence in sentences if re.search(rf"`\**{name}[`=]", sentence))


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
    except _NO_LITERAL:
        return text
    kinds = [get_origin(kind) or kind for kind in _types(parameter)]
    takes_more_than_text = any(kind not in (str, type(None)) for kind in kinds)
    is_literal = str not in kinds or takes_more_than_text or type(literal) in kinds
    return literal if is_literal else text


def _keywords(field: str, text: str, taken: list[str]) -> dict[str, Any]:
    """`a=1, b=[2]` as a dict. The values are read as literals, and never run."""
    refusal = Error(f"{field} cannot be read. Write it as in a call, with plain values: num_beams=4, do_sample=False.")
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise refusal
        keywords = {each.arg or "": ast.literal_eval(each.value) for each in call.keywords}
    except _NO_LITERAL as error:
        raise refusal from error
    if "" in keywords:
        raise refusal
    if repeated := [name for name in keywords if name in taken and name != field]:
        raise Error(f"{repeated[0]} has a field of its own. Take it out of {field}.")
    return keywords
