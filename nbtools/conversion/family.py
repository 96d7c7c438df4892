"""What the export has to know about a kind of model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import transformers

from nbtools.base.errors import Error, unknown_name_error
from nbtools.conversion.options import Options
from nbtools.conversion.plan import Plan
from nbtools.patching import Patch

ANY_HEAD = "forward"
"""The task of a model that is exported as it is."""


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    tasks: Sequence[str]
    """The names of its task; the first is the one that gets recorded."""
    auto_class: Any = None
    """The transformers class that loads its checkpoints."""
    matches: Callable[[Any, Sequence[str]], bool]
    """Whether a config, with the class names of its model, belongs here."""
    plan: Callable[[Any, Options], Plan]
    """From the model and the options, whose processor is loaded by then."""
    patches: Callable[[Any], Sequence[Patch]]
    tiny: Mapping[str, Callable[..., Any]]
    """Builders of small models, by `model_type`. The shared tests run over all of them."""
    load_processor: Callable[..., Any] = transformers.AutoProcessor.from_pretrained
    layouts: Sequence[str] = ("monolith", "merged")
    own_options: Mapping[str, str] = field(default_factory=dict)
    """The keywords of `nb.export` that only this family takes, each with words that complete "It is for ...".

    The family reads them with `Options.get_family_option`.
    """
    marker: str = "config.json"
    """A file that each of its checkpoints has."""
    exports_every_output: bool = False
    """Whether the graph also gives what a config can ask for, such as hidden states."""

    def claims(self, source: Any, options: Options) -> bool:
        """Whether a live model, or the name of a checkpoint, belongs here whatever its config says."""
        return False

    def task_of(self, model: Any) -> str:
        return self.tasks[0]

    def model_class(self, config: Any, task: str | None) -> Any:
        return self.auto_class

    def processor_of(self, model: Any) -> Any:
        """The processor that the model itself holds, if any."""
        return None

    def collect_assets(self, model: Any, processor: Any) -> dict[str, bytes]:
        """Further files to save, besides the configs and the processor."""
        return {}

    def completed(self, model: Any, options: Options) -> Any:
        """What is traced: `model`, or a stand-in that also holds a module which the options bring."""
        return model

    def read(self, name: str, config: Any, options: Options, /, **overrides: Any) -> Any:
        """The model of a checkpoint, in float32. `overrides` go to `from_pretrained`."""
        kind = self.model_class(config, options.task)
        return kind.from_pretrained(name, dtype="float32", **options.hub, **overrides)

    def from_config(self, config: Any, options: Options) -> Any:
        """The model that `read` would give, without the checkpoint's weights."""
        kind, own = self.model_class(config, options.task), copy.deepcopy(config)
        is_auto = hasattr(kind, "from_config")
        return kind.from_config(own, trust_remote_code=options.trust_remote_code) if is_auto else kind(own)

    def validate_options(self, options: Options, families: Collection[Family]) -> None:
        """Refuse a layout that this family lacks, and any option that belongs to another of `families`."""
        if options.layout not in (None, *self.layouts):
            choices = f"Choose {' or '.join(map(repr, self.layouts))}, or leave" if self.layouts else "Leave"
            raise Error(f"layout={options.layout!r} does not apply to the {self.name} family. {choices} it out.")
        for name, purpose in collect_family_options(families).items():
            if name not in self.own_options and options.get_family_option(name) is not None:
                raise Error(f"{name}= does not apply to the {self.name} family. It is for {purpose}.")


def collect_family_options(families: Collection[Family]) -> dict[str, str]:
    """Return every option that one of `families` declares, with its description."""
    return {name: purpose for family in families for name, purpose in family.own_options.items()}


def families_for(families: Collection[Family], task: str | None) -> list[Family]:
    tasks = {name for family in families for name in family.tasks}
    if task is not None and task not in tasks:
        raise unknown_name_error("task", task, tasks)
    return [family for family in families if task is None or task in family.tasks]


def family_for(families: Collection[Family], config: Any, classes: Sequence[str], task: str | None) -> Family:
    if family := next((each for each in families_for(families, task) if each.matches(config, classes)), None):
        return family
    raise Error(
        f"{classes[0] if classes else config.model_type} is not a model for {task}. If its checkpoint has such "
        "a head, load it with the transformers class for that task. Otherwise leave task= out."
    )


def has_head(mapping: Any, config: Any, classes: Sequence[str], *endings: str) -> bool:
    """Whether transformers' `mapping` knows `config`, and `classes`, if any are given, name a model with that head."""
    known = mapping.get(type(config), None)
    if not classes:
        return known is not None
    return any(name == getattr(known, "__name__", None) or name.endswith(endings) for name in classes)
