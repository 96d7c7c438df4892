"""The interface between the export and an architecture: how its models are recognized, loaded, planned and patched."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from nbtools.base.errors import Error, unknown_name_error
from nbtools.conversion.options import Options
from nbtools.conversion.plan import Plan
from nbtools.patching import Patch

ANY_HEAD = "forward"
"""The task that exports one forward pass of a model, whatever its head."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """A group of architectures that export in the same way. Each module that `models/registry.py` lists defines one.

    Most families only fill in the fields. One with an unusual checkpoint or model object also overrides methods.
    """

    name: str
    tasks: Sequence[str]
    """The values of `task=` that select it. The first is the one that is recorded."""
    auto_class: Any = None
    """The transformers class that loads its checkpoints."""
    matches: Callable[[transformers.PreTrainedConfig, Sequence[str]], bool]
    """Checks whether a config, with the class names of its model, belongs to this family."""
    plan: Callable[[torch.nn.Module, Options], Plan]
    """Plans the graphs for a model. By then `options.processor` is the loaded processor."""
    patches: Callable[[torch.nn.Module], Sequence[Patch]]
    """Lists the patches that make a model traceable."""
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
    """Whether the graph also has the optional outputs that a config can ask for, such as hidden states."""

    def claims(self, source: Any, options: Options) -> bool:
        """Check whether a live model, or the name of a checkpoint, belongs to this family whatever its config says."""
        return False

    def task_of(self, model: torch.nn.Module) -> str:
        """Return the task name that is recorded for `model`."""
        return self.tasks[0]

    def model_class(self, config: transformers.PreTrainedConfig, task: str | None) -> Any:
        """Return the transformers class that loads a checkpoint with this config for `task`."""
        return self.auto_class

    def processor_of(self, model: torch.nn.Module) -> Any:
        """Return the processor that the model itself holds, if any."""
        return None

    def collect_assets(self, model: torch.nn.Module, processor: Any) -> dict[str, bytes]:
        """Return further files to save besides the configs and the processor, by name."""
        return {}

    def completed(self, model: torch.nn.Module, options: Options) -> torch.nn.Module:
        """Return the model to trace: `model` itself, or a shallow copy with extra modules from the options."""
        return model

    def read(
        self, name: str, config: transformers.PreTrainedConfig, options: Options, /, **overrides: Any
    ) -> torch.nn.Module:
        """Load the model of a checkpoint, in float32. `overrides` go to `from_pretrained`."""
        model_class = self.model_class(config, options.task)
        return model_class.from_pretrained(name, dtype="float32", **options.hub, **overrides)

    def from_config(self, config: transformers.PreTrainedConfig, options: Options) -> torch.nn.Module:
        """Build the model that `read` would return, without loading the checkpoint's weights."""
        model_class = self.model_class(config, options.task)
        own = copy.deepcopy(config)
        is_auto = hasattr(model_class, "from_config")
        return (
            model_class.from_config(own, trust_remote_code=options.trust_remote_code) if is_auto else model_class(own)
        )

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


def list_families(families: Collection[Family], task: str | None) -> list[Family]:
    """List the families that support `task`, or all of them if it is `None`."""
    tasks = {name for family in families for name in family.tasks}
    if task is not None and task not in tasks:
        raise unknown_name_error("task", task, tasks)
    return [family for family in families if task is None or task in family.tasks]


def find_family(
    families: Collection[Family], config: transformers.PreTrainedConfig, classes: Sequence[str], task: str | None
) -> Family:
    """Find the first family for `task` that matches a config and the class names of its model."""
    if family := next((each for each in list_families(families, task) if each.matches(config, classes)), None):
        return family
    raise Error(
        f"{classes[0] if classes else config.model_type} is not a model for {task}. If its checkpoint has such "
        "a head, load it with the transformers class for that task. Otherwise leave task= out."
    )


def has_head(mapping: Any, config: transformers.PreTrainedConfig, classes: Sequence[str], *endings: str) -> bool:
    """Check that transformers' auto `mapping` knows `config`, and that one of `classes`, if given, has that head.

    A class has it if it is the one in the mapping, or if its name ends with one of `endings`.
    """
    known = mapping.get(type(config), None)
    if not classes:
        return known is not None
    return any(name == getattr(known, "__name__", None) or name.endswith(endings) for name in classes)


def is_masked_lm(config: transformers.PreTrainedConfig, classes: Sequence[str]) -> bool:
    """Check for a masked language model. XLM has one class for this and for generating, and its config decides."""
    reads_both_ways = not any(getattr(config, name, False) for name in ("causal", "is_decoder", "is_encoder_decoder"))
    return reads_both_ways and bool(classes) and has_head(transformers.MODEL_FOR_MASKED_LM_MAPPING, config, classes)
