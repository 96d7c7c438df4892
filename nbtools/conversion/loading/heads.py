"""Infer a checkpoint's model class from the names of its weights, when its config names no architecture."""

from __future__ import annotations

import copy
import importlib
import re
from collections import defaultdict
from functools import partial
from typing import Any

import transformers

from nbtools.base.errors import Error
from nbtools.conversion.loading.checkpoints import find_weights, list_weight_names
from nbtools.conversion.loading.memory import build_on_meta_device
from nbtools.conversion.options import Options
from nbtools.conversion.quiet import quiet

# A multiple-choice head has the same weights as a sequence classifier. The others are building blocks, not models.
_EXCLUDED_CLASSES = re.compile(r"ForMultipleChoice$|Pre[Tt]rained|Backbone$|Wrapper$")


def infer_head(name: str, config: transformers.PreTrainedConfig, options: Options) -> str | None:
    """Name the class that fits the weights best. Return `None` for custom code, whose classes are not known."""
    if not type(config).__module__.startswith("transformers.") or not (file := find_weights(name, options)):
        return None
    saved = {re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key)) for key in list_weight_names(file)}
    misfits = {
        model_class: misfit
        for model_class in _list_classes(config)
        if (misfit := _count_misfits(model_class, config, saved))
    }
    best = [model_class for model_class, misfit in misfits.items() if misfit == min(misfits.values())]
    # BERT's masked and causal heads have the same weights, and a head that is tied to the embedding has none.
    is_masked = any(model_class.__name__.endswith("ForMaskedLM") for model_class in best) and not getattr(
        config, "is_decoder", False
    )
    best = [model_class for model_class in best if model_class.can_generate() != is_masked] or best
    usual = [model_class for model_class in best if not model_class.__name__.endswith("ForPreTraining")] or best
    if len(usual) > 1:
        raise Error(
            f"The config of {name} names no architecture, and its weights fit "
            f"{' and '.join(model_class.__name__ for model_class in usual)} alike. Say which it is with task=."
        )
    return usual[0].__name__ if usual else None


def _list_classes(config: transformers.PreTrainedConfig) -> list[Any]:
    """List the model classes that transformers has for this type of config."""
    try:
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return []
    found = [getattr(module, name) for name in getattr(module, "__all__", ()) if not _EXCLUDED_CLASSES.search(name)]
    models = [
        model_class
        for model_class in found
        if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ]
    return [model_class for model_class in models if getattr(model_class, "config_class", None) is type(config)]


def _count_misfits(model_class: Any, config: transformers.PreTrainedConfig, saved: set[str]) -> tuple[int, int] | None:
    """Score how badly a class fits the `saved` weight names, or return `None` if it cannot be built.

    The first number counts the weights that only one side has. The second breaks ties: it also counts names that differ
    only in the base model's prefix.
    """
    # Several classes log that the config is not meant for them.
    with quiet("transformers"):
        model = build_on_meta_device(partial(model_class, copy.deepcopy(config)))
    if not isinstance(model, model_class) or not hasattr(model, "all_tied_weights_keys"):
        return None

    def strip(key: str) -> str:
        return key.removeprefix(f"{model.base_model_prefix}.")

    tied = model.all_tied_weights_keys
    held = set(map(strip, saved))
    own = model.state_dict().keys()
    groups: dict[str, set[str]] = defaultdict(set)
    for key, _ in model.named_parameters(remove_duplicate=False):
        groups[tied.get(key, key)].add(strip(key))
    missing = [names for names in groups.values() if not names & held]
    return len(missing) + len(held - set(map(strip, own))), len(saved - own)
