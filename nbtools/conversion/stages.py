"""The stages of an export, as a user sees them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from nbtools.base.display import Displayable
from nbtools.base.errors import Error
from nbtools.base.named import NamedSequence


@dataclass(frozen=True, repr=False)
class Stage(Displayable):
    """One stage of an export, as `Stepwise.next()` and `Stepwise.stages` return it.

    Attributes:
        name: `"load"`, `"plan"`, `"patch"`, `"capture"`, `"translate"`, `"clean up"` or `"verify"`.
        purpose: One sentence on what the stage does.
        status: `"waiting"`, `"done"` or `"failed"`.
        result: What the stage produced, to look at in a notebook; `None` unless it is done.
        seconds: How long the stage took, if it is done.
        error: The `nb.Error` that the stage raised, if it failed.
    """

    name: str
    purpose: str
    status: Literal["waiting", "done", "failed"] = "waiting"
    result: Any = None
    seconds: float = 0.0
    error: Error | None = None


class Stages(NamedSequence[Stage]):
    """The stages in order. Look one up by its name or its position."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        super().__init__("stage")
        self._items.update({stage.name: stage for stage in stages})
