"""What is known about a graph that turns a prompt into tokens by itself."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nbtools.bundle.recipe import RecipeStep

REVISION = 2
"""Of the searches that are built now. Those of revision 1 go wrong after right padding, or where a cache is rebuilt."""


@dataclass(frozen=True)
class InGraphSearch:
    step: RecipeStep
    """The surgery that built the graph. It builds it again whenever a later surgery changes what is inside."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Keywords of `generate` that hold unless a call overrides them. They lie over the model's `generation_config`."""
    notes: tuple[str, ...] = ()
    """Where the file differs from transformers."""
    snippet: str = ""
    """Code that runs the saved file."""
    external_data: bool = False
    """Whether the weights are saved beside the file even if they would fit into it."""
    revision: int = 1
