"""The record of a single file: a graph that holds the whole search, from prompt to tokens."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nbtools.bundle.recipe import RecipeStep

REVISION = 2
"""The revision of new single files. Saved ones of revision 1 mishandle right padding and a rebuilt KV cache."""


@dataclass(frozen=True)
class InGraphSearch:
    """How a single file was built, and how to run it."""

    step: RecipeStep
    """The surgery that built the graph. It builds it again whenever a later surgery changes what is inside."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Generation settings that override the model's `generation_config`, and that a call may override in turn."""
    notes: tuple[str, ...] = ()
    """Where the file differs from transformers."""
    snippet: str = ""
    """Code that runs the saved file."""
    external_data: bool = False
    """Whether the weights are saved beside the file even if they would fit into it."""
    revision: int = 1
