"""What the export has to know about a kind of model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbtools.base.errors import Error, unknown
from nbtools.conversion.plan import Plan
from nbtools.patching import Patch
from nbtools.surgery import Surgery


@dataclass(frozen=True)
class Family:
    name: str
    tasks: Sequence[str]
    """The names of its task; the first is the one that gets recorded."""
    auto_class: Any
    """The transformers class that loads its checkpoints."""
    matches: Callable[[Any, Sequence[str]], bool]
    """Whether a config, with the class names of its model, belongs here."""
    plan: Callable[[Any], Plan]
    patches: Callable[[Any], Sequence[Patch]]
    recipe: Sequence[Surgery]
    """The exact surgeries that `optimize` applies."""
    tiny: Mapping[str, Callable[[], Any]]
    """Builders of small models, by `model_type`. The shared tests run over all of them."""


def family_for(families: Iterable[Family], config: Any, classes: Sequence[str], task: str | None) -> Family:
    by_task = {name: family for family in families for name in family.tasks}
    if task is not None and task not in by_task:
        raise unknown("task", task, by_task)
    candidates = list(by_task.values()) if task is None else [by_task[task]]
    if family := next((family for family in candidates if family.matches(config, classes)), None):
        return family
    supported = ", ".join(dict.fromkeys(family.tasks[0] for family in candidates))
    raise Error(
        f"{classes[0] if classes else config.model_type} is not a model for {supported}. If its checkpoint has such a "
        f"head, name the task (task={candidates[0].tasks[0]!r}) or load it with {candidates[0].auto_class.__name__}."
    )
