"""Define surgeries: the decorator that registers an edit function, and the objects that users get from it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Literal, get_args, overload

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, unknown_name_error
from nbtools.base.registry import Registry
from nbtools.bundle.recipe import Recipe, RecipeStep
from nbtools.surgery.parameters import CALIBRATION, Examples, Parameters, read_calibration

Promise = Literal["exact", "lossy", "interface"]
Edit = Callable[..., None]

SURGERIES: Registry[Definition] = Registry("surgery")

# Everyday words, which a user's own surgery may have as its name too. It is registered with a prefix then.
_SHARED_NAMES = {
    *("rename", "cast_ports", "cut", "convert_opset"),
    *("set_attribute", "set_constant", "remove_node", "insert_node", "rewire"),
}
_OWN = "your own "

_SECTION_HEADING = re.compile(r"^(Args|Returns|Raises):\n", re.MULTILINE)
_RETURNS = "Returns:\n    A `Surgery`, to pass to `s.preview` or `s.apply`."


class Definition(Displayable):
    """A registered surgery, such as `S.fuse_norms`. Call it with its parameters to get a `Surgery`.

    Attributes:
        edit: The function that edits a `Draft`, or a `BundleEditor` if `edits_bundle` is set.
        description: Its docstring up to the first of the sections `Args:`, `Returns:` and `Raises:`.
        parameter_docs: What the `Args:` section says about each parameter.
        is_hand_edit: Whether the user decides what it changes, so that it may well change the numbers.
        fits_single_file: Whether it can work on the graphs inside a single file, around which the search is rebuilt.
    """

    def __init__(
        self,
        edit: Edit,
        promise: Promise,
        edits_bundle: bool = False,
        *,
        is_hand_edit: bool = False,
        fits_single_file: bool = True,
    ) -> None:
        self.is_hand_edit = is_hand_edit
        self.fits_single_file = fits_single_file
        self.edit = edit
        self.edits_bundle = edits_bundle
        self.promise = promise
        self.name = edit.__name__
        self.parameters = Parameters(edit)
        if self.parameters.takes_calibration:
            if not edits_bundle:
                raise Error(f"{self.name} edits one graph at a time, so it cannot take calibration data.")
            self.edit = _pass_calibration(edit)
        self.__signature__ = self.parameters.signature
        docstring = inspect.getdoc(edit) or ""
        description, *rest = _SECTION_HEADING.split(docstring)
        sections = dict(zip(rest[::2], rest[1::2], strict=True))
        self.description = description.strip()
        self.parameter_docs = _parse_args_section(sections.get("Args", ""))
        # The edit function returns nothing, but users call this object, and its docstring is what Shift+Tab shows.
        self.__doc__ = f"{docstring}\n\n{_RETURNS}" if self.is_built_in and "Returns" not in sections else docstring

    @property
    def is_built_in(self) -> bool:
        return str(self.edit.__module__).startswith("nbtools.")

    @property
    def is_trusted(self) -> bool:
        """Whether it is known to keep its promise. Parity checks any other step against the state before it."""
        return self.is_built_in and not self.is_hand_edit

    @property
    def required(self) -> list[str]:
        """The parameters that have no default."""
        return self.parameters.required

    def __call__(self, /, *args: Any, **kwargs: Any) -> Surgery:
        parameters, calibration = self.parameters.validate(args, kwargs)
        return Surgery(self, parameters, calibration=calibration)


def _pass_calibration(edit: Edit) -> Edit:
    """Wrap `edit` so that it also gets the surgery's data, which is not among the stored parameters."""

    @wraps(edit)
    def edit_with_data(editor: Any, **parameters: Any) -> None:
        data = editor.surgery.calibration
        edit(editor, **parameters, **{CALIBRATION: None if data is None else list(data)})

    return edit_with_data


def _parse_args_section(section: str) -> dict[str, str]:
    """Map each `name: text` entry of a Google-style section to its text, with continuation lines joined."""
    entries = re.finditer(r"^( +)\**(\w+)(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", section, re.MULTILINE)
    return {entry[2]: " ".join(entry[3].split()) for entry in entries}


@dataclass(frozen=True, repr=False)
class Surgery(Displayable):
    """A named edit with its parameters, to pass to `s.preview` or `s.apply`.

    Attributes:
        name: The surgery's name, such as `"fuse_norms"`.
        parameters: The arguments that were given, by name. Defaults and calibration data are not included.
        promise: How parity judges the result: `"exact"`, `"lossy"` or `"interface"`.
    """

    definition: Definition
    parameters: dict[str, Any]
    calibration: Examples | None = field(default=None, kw_only=True)
    """The user's data. It is only ever in memory."""

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def promise(self) -> Promise:
        return self.definition.promise

    @property
    def recipe_step(self) -> RecipeStep:
        return RecipeStep(self.name, self.parameters, needs_calibration=self.calibration is not None)

    @property
    def _arguments(self) -> dict[str, Any]:
        return {**self.parameters, **({} if self.calibration is None else {CALIBRATION: self.calibration})}

    def with_parameters(self, **changes: Any) -> Surgery:
        """Return this surgery with some parameters changed. The others and the calibration data stay."""
        return self.definition(**{**self._arguments, **changes})


@overload
def define(edit: Edit, /) -> Definition: ...
@overload
def define(*, promise: Promise) -> Callable[[Edit], Definition]: ...
def define(
    edit: Edit | None = None, /, *, promise: Promise = "exact", **unknown: Any
) -> Definition | Callable[[Edit], Definition]:
    """Turn a function into a surgery. Use it as `@S.define` or `@S.define(promise=...)`.

    Args:
        edit: A function `name(draft, parameter=...)`. It is called with a `Draft` of each graph, and edits that in
            place. Its arguments are stored in the recipe, so they have to be values that JSON can hold.
        promise: How parity judges the result: `"exact"` (the same numbers, up to rounding), `"lossy"` (within a KL
            budget) or `"interface"` (exact, but the inputs or outputs change).

    Returns:
        A callable that takes the function's parameters, without the draft, and returns a `Surgery`.

    Raises:
        nb.Error: If `edit` is not a plain named function that takes a draft, or has a built-in surgery's name.
    """
    if unknown:
        raise unknown_name_error("define option", next(iter(unknown)), ["promise"])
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
        key = _OWN + definition.name if definition.name in _SHARED_NAMES else definition.name
        if key in SURGERIES and SURGERIES[key].is_built_in:
            raise Error(f"{definition.name} is the name of a built-in surgery. Rename your function.")
        SURGERIES[key] = definition
        return definition

    return register if edit is None else register(edit)


def define_whole(promise: Promise, **traits: bool) -> Callable[[Edit], Definition]:
    """Register `def name(editor, ...)` as a built-in surgery, which is called once with a `BundleEditor`.

    `traits` are `is_hand_edit` and `fits_single_file`, as `Definition` describes them.
    """

    def register(edit: Edit) -> Definition:
        SURGERIES[edit.__name__] = Definition(edit, promise, edits_bundle=True, **traits)
        return SURGERIES[edit.__name__]

    return register


def read_recipe(recipe: Recipe, calibration: Any = None, flag: str = f"{CALIBRATION}=") -> list[Surgery]:
    """Recreate a recipe's surgeries, with `calibration` for those that need data. Errors call that `flag`."""
    needy = [step.surgery for step in recipe.steps if step.needs_calibration]
    if needy and calibration is None:
        raise Error(
            f"The recipe's {needy[0]} needs calibration data, which a recipe never holds. Pass it with {flag}: "
            "examples of what the model will get, or the path of a file or a folder of them."
        )
    if calibration is not None and not needy:
        raise Error(f"No step of this recipe takes calibration data. Leave {flag} out.")
    examples = read_calibration(calibration)
    return [from_recipe(step, examples) for step in recipe.steps]


def from_recipe(step: RecipeStep, calibration: Examples | None = None) -> Surgery:
    """Recreate the surgery that a recipe step records."""
    if step.surgery not in SURGERIES:
        advice = "If it is your own, run its @S.define again first."
        raise Error(f"{unknown_name_error('surgery', step.surgery, SURGERIES)} {advice}")
    definition = SURGERIES[step.surgery]
    if _OWN + step.surgery in SURGERIES:
        with suppress(TypeError):
            SURGERIES[_OWN + step.surgery].__signature__.bind(**step.parameters)
            definition = SURGERIES[_OWN + step.surgery]
    if definition.parameters.takes_calibration and CALIBRATION in step.parameters:
        # A recipe from elsewhere must not name files to read.
        raise Error(f'A recipe holds no data. In its {step.surgery}, write "needs_calibration": true instead.')
    return definition(**step.parameters, **({CALIBRATION: calibration} if step.needs_calibration else {}))
