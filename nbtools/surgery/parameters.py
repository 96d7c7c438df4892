"""A surgery's parameters: what each accepts, and the check of what is given."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from inspect import Parameter
from operator import or_
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from nbtools.base.errors import Error, explain_errors, unknown_name_error

_KINDS = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "True or False",
    "string": "a text",
    "null": "None",
    "array": "a list",
    "object": "a dict",
}
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}
_PLAIN = "A recipe can store only finite numbers, text, booleans, None, lists and dicts."


class Parameters:
    """Those of `edit` after its first, which is the draft."""

    def __init__(self, edit: Callable[..., None]) -> None:
        name = self._surgery = edit.__name__
        with explain_errors(f"The signature of {name} cannot be read", "Import the types that it names."):
            parameters = list(inspect.signature(edit, eval_str=True).parameters.values())
        kinds = [each.kind for each in parameters]
        takes_a_draft = kinds[:1] in ([Parameter.POSITIONAL_ONLY], [Parameter.POSITIONAL_OR_KEYWORD])
        if not takes_a_draft or {Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL} & set(kinds[1:]):
            raise Error(f"{name} must take a draft, and then only named parameters: def {name}(draft, ...).")
        self._own = {each.name: each for each in parameters[1:]}
        self._rest = next((each for each in self._own.values() if each.kind is each.VAR_KEYWORD), None)
        self.signature = inspect.Signature(
            [each.replace(annotation=_without_bounds(each.annotation)) for each in self._own.values()]
        )

    @property
    def required(self) -> list[str]:
        return [name for name, each in self._own.items() if each.default is each.empty and each is not self._rest]

    def accepted(self, name: str) -> str:
        """What `name` takes, such as "a whole number from 1, or None". Empty if its type has no short description."""
        return in_words(self._adapter(name).json_schema())

    def checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, as they would come back from a recipe, so that a replay cannot differ."""
        if not self._rest and (stray := [name for name in kwargs if name not in self._own]):
            raise unknown_name_error(f"{self._surgery} parameter", stray[0], self._own)
        advice = f"Call it as {self._surgery}{self.signature}, and hand the result to s.preview or s.apply."
        with explain_errors(f"{self._surgery} cannot take these arguments", advice):
            given = self.signature.bind(*args, **kwargs).arguments
        given.update(given.pop(self._rest.name, {}) if self._rest else {})
        return {name: self._checked(name, value) for name, value in given.items()}

    def _checked(self, name: str, value: Any) -> Any:
        with explain_errors(f"{self._surgery} cannot take this {name}", _PLAIN):
            stored = json.dumps(value, allow_nan=False, default=_plain)
            try:
                # Strictly, or True would pass for 1, and "no" for False.
                return self._adapter(name).validate_json(stored, strict=True)
            except ValidationError as error:
                raise refusal(self._surgery, name, value, self.accepted(name), error) from error

    def _adapter(self, name: str) -> TypeAdapter[Any]:
        annotation = (self._rest if self._rest and name not in self._own else self._own[name]).annotation
        return TypeAdapter(Any if annotation is Parameter.empty else annotation)


def refusal(surgery: str, name: str, value: Any, accepted: str, error: ValidationError) -> Error:
    advice = f"Pass {accepted}" if accepted else error.errors()[0]["msg"]
    return Error(f"{surgery} cannot take {name}={value!r:.80}. {advice}.")


def in_words(schema: Mapping[str, Any]) -> str:
    """A JSON schema as a phrase. Empty if any part of it has none."""
    if "anyOf" in schema:
        choices = [in_words(each) for each in schema["anyOf"]]
        return ", or ".join(choices) if all(choices) else ""
    if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return " or ".join(map(repr, values))
    if schema.get("type") not in _KINDS or schema.keys() & {"pattern", "format", "minItems", "maxItems", "properties"}:
        return ""
    words = [_KINDS[schema["type"]], *(f"{word} {schema[key]:,}" for key, word in _BOUNDS.items() if key in schema)]
    entry = schema.get("items") or schema.get("additionalProperties")
    if isinstance(entry, Mapping) and (each := in_words(entry)):
        words.append(f"(each entry {each})")
    return " ".join(words)


def _without_bounds(annotation: Any) -> Any:
    """The plain type, for a signature that can be read."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _without_bounds(arguments[0])
    if origin in (Union, UnionType):
        return reduce(or_, map(_without_bounds, arguments))
    return origin[tuple(map(_without_bounds, arguments))] if origin in (list, dict) and arguments else annotation


def _plain(value: Any) -> Any:
    """A NumPy or PyTorch number, or an array of ids. An array of floats is data, which a recipe does not hold."""
    if hasattr(value, "tolist") and (value.ndim == 0 or "int" in str(value.dtype)):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is no plain value")
