"""Validate a surgery's arguments against its signature, and describe in words what each parameter accepts."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from inspect import Parameter
from operator import or_
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from nbtools.base.errors import Error, explain_errors, unknown_name_error
from nbtools.base.wording import format_count
from nbtools.data.datasets import collect_examples

_TYPE_PHRASES = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "True or False",
    "string": "a text",
    "null": "None",
    "array": "a list",
    "object": "a dict",
}
_BOUND_PHRASES = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}
_CONSTRAINTS_WITHOUT_PHRASE = {"pattern", "format", "minItems", "maxItems", "properties"}
_JSON_ONLY_ADVICE = "A recipe can store only finite numbers, text, booleans, None, lists and dicts."

CALIBRATION = "calibration"
_IS_DATA = object()

Calibration = Annotated[Any, _IS_DATA]
"""The type of a surgery's parameter `calibration`, which takes the user's data and is never stored.

The user passes examples in any iterable, or the path of a file or a folder. The edit function gets a list, or `None`.
"""


class Examples(list[Any]):
    """A surgery's calibration data. It shows only its length, and equals only itself, since it may hold arrays."""

    def __repr__(self) -> str:
        return f"<{format_count(len(self), 'example')}>"

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


def read_calibration(data: Any) -> Examples | None:
    """Read `data` once, so that a generator serves every preview, replay and repair of a surgery."""
    if data is None or isinstance(data, Examples):
        return data
    if not (examples := Examples(collect_examples(data, CALIBRATION))):
        raise Error(f"{CALIBRATION} is empty. Give it some examples; a generator can be read only once.")
    return examples


@dataclass(frozen=True)
class StoredAs:
    """In an `Annotated` type, the function that turns an argument into JSON values, if it may be something else."""

    encode: Callable[[Any], Any]


class Parameters:
    """The parameters of an edit function after its first, which is the draft or the bundle editor."""

    def __init__(self, edit: Callable[..., None]) -> None:
        name = self._surgery = edit.__name__
        with explain_errors(f"The signature of {name} cannot be read", "Import the types that it names."):
            parameters = list(inspect.signature(edit, eval_str=True).parameters.values())
        kinds = [each.kind for each in parameters]
        takes_a_draft = kinds[:1] in ([Parameter.POSITIONAL_ONLY], [Parameter.POSITIONAL_OR_KEYWORD])
        if not takes_a_draft or {Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL} & set(kinds[1:]):
            raise Error(f"{name} must take a draft, and then only named parameters: def {name}(draft, ...).")
        self._by_name = {each.name: each for each in parameters[1:]}
        self._var_keyword = next((each for each in self._by_name.values() if each.kind is each.VAR_KEYWORD), None)
        marked = [name for name, each in self._by_name.items() if each.annotation == Calibration]
        if marked not in ([], [CALIBRATION]):
            raise Error(f"Only a parameter called {CALIBRATION} can have the type Calibration. Rename it in {name}.")
        self.takes_calibration = bool(marked)
        self.signature = inspect.Signature(
            [each.replace(annotation=_strip_constraints(each.annotation)) for each in self._by_name.values()]
        )

    @property
    def required(self) -> list[str]:
        """The names of the parameters that have no default."""
        named = (each for each in self._by_name.values() if each is not self._var_keyword)
        return [each.name for each in named if each.default is each.empty]

    def describe(self, name: str) -> str:
        """Say what `name` accepts, such as "a whole number from 1, or None". Empty if there is no short phrase."""
        if self.takes_calibration and name == CALIBRATION:
            return "examples, or the path of a file or a folder"
        return describe_schema(self._create_adapter(name).json_schema())

    def validate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], Examples | None]:
        """Return the arguments by name, and apart from them the calibration data.

        The arguments make a round trip through JSON, so that a replayed recipe cannot differ.
        """
        if not self._var_keyword and (unknown := [name for name in kwargs if name not in self._by_name]):
            raise unknown_name_error(f"{self._surgery} parameter", unknown[0], self._by_name)
        advice = f"Call it as {self._surgery}{self.signature}, and hand the result to s.preview or s.apply."
        with explain_errors(f"{self._surgery} cannot take these arguments", advice):
            given = self.signature.bind(*args, **kwargs).arguments
        given.update(given.pop(self._var_keyword.name, {}) if self._var_keyword else {})
        data = given.pop(CALIBRATION, None) if self.takes_calibration else None
        if self.takes_calibration and data is None and CALIBRATION in self.required:
            raise Error(f"{self._surgery} needs data. Pass {CALIBRATION}=, with examples of what the model will get.")
        return {name: self._validate_argument(name, value) for name, value in given.items()}, read_calibration(data)

    def _validate_argument(self, name: str, value: Any) -> Any:
        with explain_errors(f"{self._surgery} cannot take this {name}", _JSON_ONLY_ADVICE):
            for marker in getattr(self._get_annotation(name), "__metadata__", ()):
                value = marker.encode(value) if isinstance(marker, StoredAs) else value
            stored = json.dumps(value, allow_nan=False, default=_to_json_value)
            try:
                # In lax mode, True would pass for 1, and "no" for False.
                return self._create_adapter(name).validate_json(stored, strict=True)
            except ValidationError as error:
                raise build_parameter_error(self._surgery, name, value, self.describe(name), error) from error

    def _create_adapter(self, name: str) -> TypeAdapter[Any]:
        return TypeAdapter(self._get_annotation(name))

    def _get_annotation(self, name: str) -> Any:
        parameter = self._var_keyword if self._var_keyword and name not in self._by_name else self._by_name[name]
        return Any if parameter.annotation is Parameter.empty else parameter.annotation


def build_parameter_error(surgery: str, name: str, value: Any, accepted: str, error: ValidationError) -> Error:
    """Create the error for an invalid argument. `accepted` describes the valid ones, if there is a phrase for them."""
    advice = f"Pass {accepted}" if accepted else error.errors()[0]["msg"]
    return Error(f"{surgery} cannot take {name}={value!r:.80}. {advice}.")


def describe_schema(schema: Mapping[str, Any]) -> str:
    """Describe a JSON schema in a phrase, or return an empty string if some part of it has none."""
    if "anyOf" in schema:
        choices = [describe_schema(each) for each in schema["anyOf"]]
        return ", or ".join(choices) if all(choices) else ""
    if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return " or ".join(map(repr, values))
    if schema.get("type") not in _TYPE_PHRASES or schema.keys() & _CONSTRAINTS_WITHOUT_PHRASE:
        return ""
    words = [_TYPE_PHRASES[schema["type"]]]
    words += [f"{word} {schema[key]:,}" for key, word in _BOUND_PHRASES.items() if key in schema]
    entry = schema.get("items") or schema.get("additionalProperties")
    if isinstance(entry, Mapping) and (each := describe_schema(entry)):
        words.append(f"(each entry {each})")
    return " ".join(words)


def _strip_constraints(annotation: Any) -> Any:
    """Drop the `Annotated` constraints from a type, which would clutter the displayed signature."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _strip_constraints(arguments[0])
    if origin in (Union, UnionType):
        return reduce(or_, map(_strip_constraints, arguments))
    return origin[tuple(map(_strip_constraints, arguments))] if origin in (list, dict) and arguments else annotation


def _to_json_value(value: Any) -> Any:
    """Convert a NumPy or PyTorch scalar, or an integer array. A float array is data, which a recipe does not hold."""
    if hasattr(value, "tolist") and (value.ndim == 0 or "int" in str(value.dtype)):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not a JSON value")
