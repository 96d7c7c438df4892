"""Surgeries by name and parameters, never as code."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from pydantic import ConfigDict

from nbtools.base.display import Displayable
from nbtools.base.errors import explained
from nbtools.base.paths import as_path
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
        with explained(f"The recipe cannot be saved to {path}", "Choose a file in a folder that you can write to."):
            path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=path.parent) as work:
                Path(work, RECIPE).write_bytes(to_json(self, FORMAT))
                Path(work, RECIPE).replace(path)
