"""What the export has to know about a kind of model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import transformers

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
    plan: Callable[[Any, str | None], Plan]
    """From the model and the layout."""
    patches: Callable[[Any], Sequence[Patch]]
    recipe: Sequence[Surgery]
    """The exact surgeries that `optimize` applies."""
    tiny: Mapping[str, Callable[..., Any]]
    """Builders of small models, by `model_type`. The shared tests run over all of them."""
    load_processor: Callable[..., Any] = transformers.AutoProcessor.from_pretrained


def family_for(families: Collection[Family], config: Any, classes: Sequence[str], task: str | None) -> Family:
    tasks = {name for family in families for name in family.tasks}
    if task is not None and task not in tasks:
        raise unknown("task", task, tasks)
    candidates = [family for family in families if task is None or task in family.tasks]
    if family := next((family for family in candidates if family.matches(config, classes)), None):
        return family
    supported = " or ".join(sorted({family.tasks[0] for family in candidates}))
    raise Error(
        f"{classes[0] if classes else config.model_type} is not a model for {supported}. If its checkpoint has such "
        "a head, name the task with task=, or load it with the transformers class for that task."
    )


def has_head(mapping: Any, config: Any, classes: Sequence[str], *endings: str) -> bool:
    """Whether transformers' `mapping` knows `config`, and `classes`, if any are given, name a model with that head."""
    known = mapping.get(type(config), None)
    if not classes:
        return known is not None
    return any(name == getattr(known, "__name__", None) or name.endswith(endings) for name in classes)
