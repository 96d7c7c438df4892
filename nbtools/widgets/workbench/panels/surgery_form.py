"""Build a form from a surgery's signature and docstring, and parse it back into a surgery."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from inspect import Parameter, formatannotation
from itertools import accumulate
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from nbtools.base.errors import Error
from nbtools.base.python_source import parse_keywords, parse_literal
from nbtools.session.completions import Completions
from nbtools.session.edit_forms import parse_operands
from nbtools.surgery.definition import Definition, Surgery
from nbtools.surgery.parameters import CALIBRATION
from nbtools.widgets.workbench.dom.elements import Element, box, button, prose
from nbtools.widgets.workbench.state import WorkbenchState

_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.) ")
_HELP_LENGTH = 100
_EXAMPLES = {"names": "old=new, ...", "dtypes": "name=float16, ..."}


class SurgeryForm:
    """One field for each parameter of a surgery. An empty field means the default, which its placeholder shows."""

    def __init__(self, state: WorkbenchState, definition: Definition, completions: Completions) -> None:
        self._state, self._definition, self._completions = state, definition, completions
        self._parameters = list(definition.__signature__.parameters.values())

    def draw(self) -> Iterator[Element]:
        for parameter in self._parameters:
            text = self._find_help(parameter)
            line = box("help", prose(_shorten_help(text)), title=text.replace("`", "")) if text else None
            yield box("parameter", self._draw_field(parameter), self._draw_selection_button(parameter), line)

    def draw_full_help(self) -> list[Element]:
        """Draw all that the docstring says about each parameter. A field has one line of it."""
        return [prose(f"`{each.name}`: {text}") for each in self._parameters if (text := self._find_help(each))]

    def build_surgery(self) -> Surgery:
        """Build the surgery from the fields' text. This reads the calibration data, if there is a path for it."""
        return self._definition(**self.read_arguments())

    def read_arguments(self) -> dict[str, Any]:
        """Parse the fields' text."""
        texts = [(each, self._state.text(self._field_name(each))) for each in self._parameters]
        if missing := [each.name for each, text in texts if not text and each.name in self._definition.required]:
            raise Error(f"{self._definition.name} needs a value for {missing[0]}. Fill in that field.")
        arguments: dict[str, Any] = {}
        for each, text in texts:
            if each.kind is each.VAR_KEYWORD:
                arguments |= _parse_keywords(each.name, text, taken=[other.name for other, _ in texts])
            elif text and self._is_data(each):
                arguments[each.name] = text
            elif text and (value := _parse_value(each, text, self._list_names(each))) != each.default:
                arguments[each.name] = value
        return arguments

    @property
    def data_path(self) -> str | None:
        """The path of the calibration data, if the surgery takes any."""
        return next(
            (self._state.text(self._field_name(each)) for each in self._parameters if self._is_data(each)), None
        )

    def _find_help(self, parameter: Parameter) -> str:
        return find_parameter_help(parameter.name, str(self._definition.__doc__))

    def _is_data(self, parameter: Parameter) -> bool:
        return parameter.name == CALIBRATION and self._definition.parameters.takes_calibration

    def _draw_field(self, parameter: Parameter) -> Element:
        name = self._field_name(parameter)
        if parameter.kind is parameter.VAR_KEYWORD:
            return self._state.field(name, parameter.name, placeholder="name=value, ...", data_enter="Preview")
        if self._is_data(parameter):
            return self._state.field(name, parameter.name, placeholder="a file or a folder", data_enter="Preview")
        choices = list(_list_choices(parameter))
        is_required = parameter.default is parameter.empty
        if choices and self._state.fields.get(name) not in choices:
            self._state.fields[name] = choices[0] if is_required else str(parameter.default)
        placeholder = _EXAMPLES.get(parameter.name, "required") if is_required else str(parameter.default)
        label = parameter.name if choices else f"{parameter.name}{_format_annotation(parameter)}"
        names = self._list_names(parameter)
        completes: dict[str, Any] = (
            {"data_names": json.dumps(names), "data_several": _takes_several_names(parameter)} if names else {}
        )
        return self._state.field(
            name, label, choices=choices, placeholder=placeholder, data_enter="Preview", **completes
        )

    def _list_names(self, parameter: Parameter) -> list[str]:
        texts = {each.name: self._state.text(self._field_name(each)) for each in self._parameters}
        return self._completions.list_names(self._definition, parameter.name, texts)

    def _draw_selection_button(self, parameter: Parameter) -> Element | None:
        """Offer what is selected in the Graph tab, if this field can take it."""
        if (selection := self._state.get_selection()) is None:
            return None
        if (name := self._completions.name_selection(self._definition, parameter.name, selection)) is None:
            return None
        use = partial(self._use_name, parameter, name, self._completions.find_part(selection))
        key = f"use {self._field_name(parameter)}"
        return button(f"Use {name}", use, "small", key=key, title="Take what is selected in the Graph tab.")

    def _use_name(self, parameter: Parameter, name: str, part: str | None) -> None:
        field = self._field_name(parameter)
        earlier = self._state.text(field).rstrip(",") if _takes_several_names(parameter) else ""
        entry = f"{name}=" if dict in _list_kinds(parameter) else name
        self._state.fields[field] = f"{earlier}, {entry}" if earlier else entry
        if part is not None and any(each.name == "part" for each in self._parameters):
            self._state.fields[f"{self._definition.name}.part"] = part

    def _field_name(self, parameter: Parameter) -> str:
        return f"{self._definition.name}.{parameter.name}"


def find_parameter_help(name: str, docstring: str) -> str:
    """Return the docstring's `name: ...` entry, or else its sentences that mention the name in backticks."""
    if entry := re.search(rf"^( *)\**{name}(?: \(.*?\))?: (.*(?:\n\1 +.*)*)", docstring, flags=re.M):
        return " ".join(entry[2].split())
    sentences = _SENTENCE_END.split(" ".join(docstring.split()))
    return " ".join(sentence for sentence in sentences if re.search(rf"`\**{name}[`=]", sentence))


def _shorten_help(text: str) -> str:
    """Keep the first sentence, and those after it that fit on the same line."""
    first, *longer = accumulate(_SENTENCE_END.split(text), "{} {}".format)
    return max((each for each in longer if len(each) <= _HELP_LENGTH), key=len, default=first)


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
    return "" if parameter.annotation in (parameter.empty, Any) else f": {formatannotation(parameter.annotation)}"


def _list_kinds(parameter: Parameter) -> list[Any]:
    return [get_origin(kind) or kind for kind in _list_types(parameter)]


def _takes_several_names(parameter: Parameter) -> bool:
    return parameter.name == "inputs" or not {list, dict}.isdisjoint(_list_kinds(parameter))


def _parse_value(parameter: Parameter, text: str, names: Collection[str]) -> Any:
    """Parse a field as a Python literal, where a string needs no quotes. The surgery validates the type.

    In a field that takes `names`, a list may be written `a, b` and a dict `a=b, c=d`.
    """
    if text in (choices := _list_choices(parameter)):
        return choices[text]
    kinds, literal = _list_kinds(parameter), parse_literal(text)
    if names and _takes_several_names(parameter) and not isinstance(literal, list | dict | None):
        if dict in kinds:
            return _parse_pairs(parameter.name, text)
        if Any in kinds:
            return parse_operands(text, names)
        entries = [text] if text in names else [entry.strip().strip("'\"") for entry in text.split(",")]
        return entries[0] if str in kinds and not entries[1:] else list(filter(None, entries))
    takes_more_than_text = any(kind not in (str, type(None)) for kind in kinds)
    is_literal = str not in kinds or takes_more_than_text or type(literal) in kinds
    return literal if is_literal and text not in names else text


def _parse_pairs(field: str, text: str) -> dict[str, str]:
    pairs = [entry.rpartition("=")[::2] for entry in text.split(",") if entry.strip()]
    if not all(side.strip() for pair in pairs for side in pair):
        raise Error(f"{field} cannot be read. Write each entry as name=..., with commas between them.")
    return {name.strip(): value.strip() for name, value in pairs}


def _parse_keywords(field: str, text: str, taken: list[str]) -> dict[str, Any]:
    keywords = parse_keywords(field, text, "num_beams=4, do_sample=False" if field == "settings" else "axis=-1")
    if repeated := [name for name in keywords if name in taken and name != field]:
        raise Error(f"{repeated[0]} has a field of its own. Take it out of {field}.")
    return keywords
