"""How a function becomes a surgery."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal, get_args, overload

from pydantic import TypeAdapter, ValidationError

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, explained, unknown
from nbtools.base.registry import Registry
from nbtools.bundle.recipe import RecipeStep

Promise = Literal["exact", "lossy", "interface"]
Edit = Callable[..., None]

SURGERIES: Registry[Definition] = Registry("surgery")


class Definition(Displayable):
    """A kind of surgery. Calling it with its parameters gives a `Surgery`."""

    def __init__(self, edit: Edit, promise: Promise, is_whole: bool = False) -> None:
        self.edit = edit
        self.is_whole = is_whole
        self.promise = promise
        self.name = edit.__name__
        self.__doc__ = inspect.getdoc(edit) or ""
        with explained(f"The signature of {self.name} cannot be read", "Import the types that it names."):
            parameters = list(inspect.signature(edit, eval_str=True).parameters.values())
        kinds = [each.kind for each in parameters]
        if not kinds or kinds[0] is Parameter.VAR_KEYWORD or Parameter.VAR_POSITIONAL in kinds:
            raise Error(f"{self.name} must take a draft, and then only named parameters: def {self.name}(draft, ...).")
        self.__signature__ = inspect.Signature(parameters[1:])
        self._rest = next((each for each in parameters if each.kind is each.VAR_KEYWORD), None)

    @property
    def is_built_in(self) -> bool:
        return str(self.edit.__module__).startswith("nbtools.")

    @property
    def required(self) -> list[str]:
        """The parameters that have no default."""
        parameters = self.__signature__.parameters.values()
        return [each.name for each in parameters if each.default is each.empty and each is not self._rest]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Surgery:
        signature = self.__signature__
        if not self._rest and (stray := [name for name in kwargs if name not in signature.parameters]):
            raise unknown(f"{self.name} parameter", stray[0], signature.parameters)
        with explained(f"{self.name} cannot take these arguments", f"Call it as {self.name}{signature}."):
            given = signature.bind(*args, **kwargs).arguments
        given.update(given.pop(self._rest.name, {}) if self._rest else {})
        return Surgery(self, {name: self._checked(name, value) for name, value in given.items()})

    def _checked(self, name: str, value: Any) -> Any:
        """`value` as it would come back from a recipe, so that a replay cannot differ from the first run."""
        parameters = self.__signature__.parameters
        annotation = (self._rest if self._rest and name not in parameters else parameters[name]).annotation
        advice = "A recipe can store only numbers, text, booleans, None, lists and dicts."
        with explained(f"{self.name} cannot take this {name}", advice):
            adapter: TypeAdapter[Any] = TypeAdapter(Any if annotation is Parameter.empty else annotation)
            try:
                return adapter.validate_python(json.loads(json.dumps(value, allow_nan=False, default=_plain)))
            except ValidationError as error:
                raise Error(f"{self.name} cannot take {name}={value!r}. {error.errors()[0]['msg']}.") from error


def _plain(value: Any) -> Any:
    """A NumPy or PyTorch number, or an array of ids. An array of floats is data, which a recipe does not hold."""
    if hasattr(value, "tolist") and (value.ndim == 0 or "int" in str(value.dtype)):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is no plain value")


@dataclass(frozen=True, repr=False)
class Surgery(Displayable):
    """A named edit with its parameters."""

    definition: Definition
    parameters: dict[str, Any]

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def promise(self) -> Promise:
        return self.definition.promise

    @property
    def recipe_step(self) -> RecipeStep:
        return RecipeStep(self.name, self.parameters)


@overload
def define(edit: Edit, /) -> Definition: ...
@overload
def define(*, promise: Promise) -> Callable[[Edit], Definition]: ...
def define(edit: Edit | None = None, /, *, promise: Promise = "exact") -> Definition | Callable[[Edit], Definition]:
    """Turn `def name(draft, parameter=...)` into a surgery. It is called once for each graph, and edits it in place.

    `promise` tells parity how to judge the result: `"exact"` (the same numbers, to rounding), `"lossy"` (within a
    KL budget) or `"interface"` (exact, but the inputs or outputs change).
    """
    if promise not in get_args(Promise):
        raise unknown("promise", promise, get_args(Promise))

    def register(edit: Edit) -> Definition:
        if not inspect.isfunction(edit):
            raise Error(f"define takes a function, not {edit!r}. Write @S.define or @S.define(promise=...).")
        definition = Definition(edit, promise)
        if definition.name in SURGERIES and SURGERIES[definition.name].is_built_in:
            raise Error(f"{definition.name} is the name of a built-in surgery. Rename your function.")
        SURGERIES[definition.name] = definition
        return definition

    return register if edit is None else register(edit)


def define_whole(promise: Promise) -> Callable[[Edit], Definition]:
    """`define` for `def name(rework, ...)`, which is called once for the whole bundle."""

    def register(edit: Edit) -> Definition:
        SURGERIES[edit.__name__] = Definition(edit, promise, is_whole=True)
        return SURGERIES[edit.__name__]

    return register


def from_recipe(step: RecipeStep) -> Surgery:
    if step.surgery not in SURGERIES:
        advice = "If it is your own, run its @S.define again first."
        raise Error(f"{unknown('surgery', step.surgery, SURGERIES)} {advice}")
    return SURGERIES[step.surgery](**step.parameters)
