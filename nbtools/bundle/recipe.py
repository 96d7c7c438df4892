"""Recipes: lists of surgeries, stored by name and parameters and never as code."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict, model_serializer

from nbtools.base.display import Displayable
from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import OverwriteError, as_path, validate_overwrite, write_atomically
from nbtools.bundle.documents import read_versioned_document, to_json

FORMAT = 2
RECIPE = "recipe.json"
MANIFEST = "nbtools.json"

_LONGEST_SHOWN = 10_000
_MAX_NAMES, _FIRST_NAMES = 6, 2


def _format_parameter(value: Any) -> str:
    """Abbreviate a stored array, which may have millions of numbers."""
    if isinstance(value, dict) and value.keys() == {"dtype", "shape", "base64"}:
        return f"<{value['dtype']}{value['shape']}>"
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:80]}..."


def _abbreviate_names(value: Any) -> str:
    """Also abbreviate a long list of modules."""
    if isinstance(value, list) and len(value) > _MAX_NAMES and all(isinstance(each, str) for each in value):
        return f"[{', '.join(map(repr, value[:_FIRST_NAMES]))} and {len(value) - _FIRST_NAMES} more]"
    return _format_parameter(value)


@dataclass(frozen=True)
class RecipeStep:
    """One surgery's name, and the parameters that it was given.

    Attributes:
        needs_calibration: Whether it was given calibration data, which a replay then has to supply.
    """

    # A misspelt "parameters" must not quietly mean the defaults.
    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid")

    surgery: str
    parameters: dict[str, Any] = field(default_factory=dict)
    needs_calibration: bool = False

    def __str__(self) -> str:
        """The step for a title or a line of a table."""
        return self._format(_abbreviate_names)

    def format_in_full(self) -> str:
        """Write the step with every module that it names."""
        return self._format(_format_parameter)

    def _format(self, format_value: Callable[[Any], str]) -> str:
        arguments = [f"{name}={format_value(value)}" for name, value in self.parameters.items()]
        return f"{self.surgery}({', '.join(arguments + ['calibration=...'] * self.needs_calibration)})"

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: Callable[[RecipeStep], dict[str, Any]]) -> dict[str, Any]:
        """Write `needs_calibration` only where it holds. A manifest has steps too, and its format has no such key."""
        return {key: value for key, value in serialize(self).items() if key != "needs_calibration" or value}


@dataclass(frozen=True, repr=False)
class Recipe(Displayable):
    """The surgeries since the export, in order. `Session.replay` applies them to another model."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid")

    steps: tuple[RecipeStep, ...]

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> Recipe:
        """Read a recipe from a file, or from a saved folder. One of an older format keeps its meaning."""
        path = as_path(file, "recipe")
        return _migrate(*read_versioned_document(path / RECIPE if path.is_dir() else path, cls, FORMAT))

    def save(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the recipe as JSON, all or nothing.

        Args:
            file: Where to write.
            overwrite: Replace whatever is there. Without it, only a recipe that this session saved or replayed is
                replaced, or one whose steps this recipe starts with.
        """
        path, content = as_path(file, "file"), to_json(self, FORMAT)
        advice = "Choose a file in a folder that you can write to."
        with explain_errors(f"The recipe cannot be saved to {path}", advice):
            if not validate_overwrite(overwrite) and path.is_file() and (loss := self._find_loss(path, content)):
                raise OverwriteError(f"Saving the recipe would overwrite {path}, which {loss}.", "file")
            with write_atomically(path.resolve()) as draft:
                draft.write_bytes(content)
        self._known_files.add(content)

    def share_known_files(self, known: set[bytes]) -> Recipe:
        """Use `known` as the set of file contents that may be replaced, which a session's recipes share."""
        vars(self)["_known_files"] = known
        return self

    @cached_property
    def _known_files(self) -> set[bytes]:
        """Not a field, since the fields are the saved format."""
        return set()

    def _find_loss(self, file: Path, content: bytes) -> str | None:
        """Say what overwriting `file` would lose, as the end of a sentence; `None` if nothing."""
        try:
            earlier, version = read_versioned_document(file, Recipe, FORMAT)
        except Error:
            return "is no recipe"
        if (found := file.read_bytes()) == content:
            return None
        if (target := file.resolve()).name == RECIPE and target.with_name(MANIFEST).exists():
            return "records the steps of the model that is saved beside it"
        if found in self._known_files:
            return None
        if found != to_json(earlier, version):
            return "was written or edited by hand"
        start = to_json(Recipe(self.steps[: len(earlier.steps)]), FORMAT)
        # The steps may be the file's after a replay, or those of the program that wrote the file.
        if start in (to_json(_migrate(earlier, version), FORMAT), to_json(earlier, FORMAT)):
            return None
        return f"holds other steps: {', '.join(map(str, earlier.steps))}"


def _migrate(recipe: Recipe, version: int) -> Recipe:
    return recipe if version == FORMAT else Recipe(tuple(map(_pin_defaults_of_format_1, recipe.steps)))


def _pin_defaults_of_format_1(step: RecipeStep) -> RecipeStep:
    """Spell out each default that has changed since, because a recipe stores only the parameters that were given."""
    given = step.parameters
    if step.surgery == "quantize_weights":
        return replace(step, parameters={"bits": 4, **given, "compact_scales": given.get("compact_scales", False)})
    if step.surgery == "quantize_dynamic" and given.get("exclude") is None and given.get("blockwise") is None:
        return replace(step, parameters={**given, "exclude": []})
    return step
