"""How a function becomes a surgery."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args, overload

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, unknown_name_error
from nbtools.base.registry import Registry
from nbtools.bundle.recipe import RecipeStep
from nbtools.surgery.parameters import Parameters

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
        self.parameters = Parameters(edit)
        self.__signature__ = self.parameters.signature

    @property
    def is_built_in(self) -> bool:
        return str(self.edit.__module__).startswith("nbtools.")

    @property
    def required(self) -> list[str]:
        """The parameters that have no default."""
        return self.parameters.required

    def __call__(self, /, *args: Any, **kwargs: Any) -> Surgery:
        return Surgery(self, self.parameters.checked(args, kwargs))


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
def define(
    edit: Edit | None = None, /, *, promise: Promise = "exact", **stray: Any
) -> Definition | Callable[[Edit], Definition]:
    """Turn `def name(draft, parameter=...)` into a surgery. It is called once for each graph, and edits it in place.

    `promise` tells parity how to judge the result: `"exact"` (the same numbers, to rounding), `"lossy"` (within a
    KL budget) or `"interface"` (exact, but the inputs or outputs change).
    """
    if stray:
        raise unknown_name_error("define option", next(iter(stray)), ["promise"])
    if not isinstance(promise, str) or promise not in get_args(Promise):
        raise unknown_name_error("promise", promise, get_args(Promise))

    def register(edit: Edit) -> Definition:
        if not inspect.isfunction(edit):
            raise Error(f"define takes a function, not {edit!r:.80}. Write @S.define or @S.define(promise=...).")
        if not edit.__name__.isidentifier():
            raise Error("A recipe stores a surgery by its name, and a lambda has none. Write it with def.")
        if inspect.iscoroutinefunction(edit) or inspect.isgeneratorfunction(edit):
            raise Error(f"Calling {edit.__name__} would not run it. Write a plain function, with no async or yield.")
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
        raise Error(f"{unknown_name_error('surgery', step.surgery, SURGERIES)} {advice}")
    return SURGERIES[step.surgery](**step.parameters)
