"""Which class a checkpoint is for, told from the names of its weights when its config does not say."""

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
from nbtools.conversion.loading.memory import outline
from nbtools.conversion.options import Options
from nbtools.conversion.quiet import quiet

# The weights of the first are those of a sequence classifier, and the others are parts of other classes.
_NO_CANDIDATE = re.compile(r"ForMultipleChoice$|Pre[Tt]rained|Backbone$|Wrapper$")


def infer_head(name: str, config: Any, options: Options) -> str | None:
    """The name of the class that fits the weights best; `None` for custom code, whose classes are not known."""
    if not type(config).__module__.startswith("transformers.") or not (file := find_weights(name, options)):
        return None
    saved = {re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key)) for key in list_weight_names(file)}
    misfits = {kind: misfit for kind in _list_classes(config) if (misfit := _count_misfits(kind, config, saved))}
    best = [kind for kind, misfit in misfits.items() if misfit == min(misfits.values())]
    # BERT's masked and causal heads have the same weights, and a head that is tied to the embedding has none.
    is_masked = any(kind.__name__.endswith("ForMaskedLM") for kind in best) and not getattr(config, "is_decoder", False)
    best = [kind for kind in best if kind.can_generate() != is_masked] or best
    usual = [kind for kind in best if not kind.__name__.endswith("ForPreTraining")] or best
    if len(usual) > 1:
        raise Error(
            f"The config of {name} names no architecture, and its weights fit "
            f"{' and '.join(kind.__name__ for kind in usual)} alike. Say which it is with task=."
        )
    return usual[0].__name__ if usual else None


def _list_classes(config: Any) -> list[Any]:
    try:
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return []
    found = [getattr(module, name) for name in getattr(module, "__all__", ()) if not _NO_CANDIDATE.search(name)]
    models = [kind for kind in found if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)]
    return [kind for kind in models if getattr(kind, "config_class", None) is type(config)]


def _count_misfits(kind: Any, config: Any, saved: set[str]) -> tuple[int, int] | None:
    """The weights that only one side has, and then those whose names differ in the base model's prefix."""
    # Several classes log that the config is not meant for them.
    with quiet("transformers"):
        model = outline(partial(kind, copy.deepcopy(config)))
    if not isinstance(model, kind) or not hasattr(model, "all_tied_weights_keys"):
        return None

    def strip(key: str) -> str:
        return key.removeprefix(f"{model.base_model_prefix}.")

    tied, held, own = model.all_tied_weights_keys, set(map(strip, saved)), model.state_dict().keys()
    groups: dict[str, set[str]] = defaultdict(set)
    for key, _ in model.named_parameters(remove_duplicate=False):
        groups[tied.get(key, key)].add(strip(key))
    missing = [names for names in groups.values() if not names & held]
    return len(missing) + len(held - set(map(strip, own))), len(saved - own)
