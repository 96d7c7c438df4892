"""Surgeries by name and parameters, never as code."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import ConfigDict

from nbtools.base.display import Displayable
from nbtools.base.errors import explained
from nbtools.base.paths import as_path, written_whole
from nbtools.bundle.documents import read_document, to_json

FORMAT = 1
RECIPE = "recipe.json"


@dataclass(frozen=True)
class RecipeStep:
    # A misspelt "parameters" must not quietly mean the defaults.
    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid")

    surgery: str
    parameters: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.surgery}({', '.join(f'{name}={value!r}' for name, value in self.parameters.items())})"


@dataclass(frozen=True, repr=False)
class Recipe(Displayable):
    """The surgeries since the export, in order. `Session.replay` applies them to another model."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid")

    steps: tuple[RecipeStep, ...]

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> Recipe:
        """The recipe in `file`, or in a saved folder."""
        path = as_path(file, "recipe")
        return read_document(path / RECIPE if path.is_dir() else path, cls, FORMAT)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write it as JSON, whole or not at all."""
        path = as_path(file, "file")
        advice = "Choose a file in a folder that you can write to."
        with explained(f"The recipe cannot be saved to {path}", advice), written_whole(path) as draft:
            draft.write_bytes(to_json(self, FORMAT))
