"""Build a form from a surgery's signature and docstring, and parse it back into a surgery."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from inspect import Parameter, formatannotation
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from nbtools.base.errors import Error
from nbtools.surgery.definition import Definition, Surgery
from nbtools.widgets.workbench.dom.elements import Element, box, prose
from nbtools.widgets.workbench.state import WorkbenchState

# Python's parser raises the last two for deeply nested input.
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)


class SurgeryForm:
    """One field for each parameter of a surgery. An empty field means the default, which its placeholder shows."""

    def __init__(self, state: WorkbenchState, definition: Definition) -> None:
        self._state, self._definition = state, definition
        self._parameters = list(definition.__signature__.parameters.values())

    def draw(self) -> Iterator[Element]:
        for parameter in self._parameters:
            yield box(
                "parameter",
                self._draw_field(parameter),
                prose(find_parameter_help(parameter.name, str(self._definition.__doc__))),
            )

    def build_surgery(self) -> Surgery:
        """Build the surgery from the fields' text."""
        texts = [(each, self._state.text(self._field_name(each))) for each in self._parameters]
        if missing := [each.name for each, text in texts if not text and each.name in self._definition.required]:
            raise Error(f"{self._definition.name} needs a value for {missing[0]}. Fill in that field.")
        arguments: dict[str, Any] = {}
        for each, text in texts:
            if each.kind is each.VAR_KEYWORD:
                arguments |= _parse_keywords(each.name, text, taken=[other.name for other, _ in texts])
            elif text and (value := _parse_value(each, text)) != each.default:
                arguments[each.name] = value
        return self._definition(**arguments)

    def _draw_field(self, parameter: Parameter) -> Element:
        name = self._field_name(parameter)
        if parameter.kind is parameter.VAR_KEYWORD:
            return self._state.field(name, parameter.name, placeholder="name=value, ...", data_enter="Preview")
        choices = list(_list_choices(parameter))
        is_required = parameter.default is parameter.empty
        if choices and self._state.fields.get(name) not in choices:
            self._state.fields[name] = choices[0] if is_required else str(parameter.default)
        placeholder = "required" if is_required else str(parameter.default)
        label = parameter.name if choices else f"{parameter.name}{_format_annotation(parameter)}"
        return self._state.field(name, label, choices=choices, placeholder=placeholder, data_enter="Preview")

    def _field_name(self, parameter: Parameter) -> str:
        return f"{self._definition.name}.{parameter.name}"


def find_parameter_help(name: str, docstring: str) -> str:
    """Return the docstring's `name: ...` entry, or else its sentences that mention the name in backticks."""
    if entry := re.search(rf"^( *){name}(?: \(.*?\))?: (.*(?:\n\1 +.*)*)", docstring, flags=re.M):
        return " ".join(entry[2].split())
    sentences = re.split(r"(?<=[.!?]) ", " ".join(docstring.split()))
    return " ".join(sentence for sentence in sentences if re.search(rf"`\**{name}[`=]", sentence))


def _list_types(parameter: Parameter) -> tuple[Any, ...]:
    """List the alternatives of a parameter's annotation or, if it has none, the type of its default."""
    annotation = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _list_choices(parameter: Parameter) -> dict[str, Any]:
    """Map labels to all the values that a parameter can take. It is empty unless they can be enumerated."""
    enumerable = {bool: (False, True), type(None): (None,)}
    groups = [
        get_args(kind) if get_origin(kind) is Literal else enumerable.get(kind, ()) for kind in _list_types(parameter)
    ]
    values = [value for group in groups for value in group]
    if not all(groups) or values == [None]:
        return {}
    return {str(value): value for value in (*values, parameter.default) if value is not parameter.empty}


def _format_annotation(parameter: Parameter) -> str:
    return "" if parameter.annotation is parameter.empty else f": {formatannotation(parameter.annotation)}"


def _parse_value(parameter: Parameter, text: str) -> Any:
    """Parse a field as a Python literal, where a string needs no quotes. The surgery validates the type."""
    if text in (choices := _list_choices(parameter)):
        return choices[text]
    try:
        literal = ast.literal_eval(text)
    except _PARSE_ERRORS:
        return text
    kinds = [get_origin(kind) or kind for kind in _list_types(parameter)]
    takes_more_than_text = any(kind not in (str, type(None)) for kind in kinds)
    is_literal = str not in kinds or takes_more_than_text or type(literal) in kinds
    return literal if is_literal else text


def _parse_keywords(field: str, text: str, taken: list[str]) -> dict[str, Any]:
    """Parse `a=1, b=[2]` into a dict. The values are read as literals, and never executed."""
    refusal = Error(f"{field} cannot be read. Write it as in a call, with plain values: num_beams=4, do_sample=False.")
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise refusal
        keywords = {each.arg or "": ast.literal_eval(each.value) for each in call.keywords}
    except _PARSE_ERRORS as error:
        raise refusal from error
    if "" in keywords:
        raise refusal
    if repeated := [name for name in keywords if name in taken and name != field]:
        raise Error(f"{repeated[0]} has a field of its own. Take it out of {field}.")
    return keywords
