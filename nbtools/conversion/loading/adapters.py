"""Load a PEFT adapter that was saved without its base model, and merge a model's adapters into a copy of it."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.base.imports import require
from nbtools.compat.torch_modules import get_child_table, get_parameter_table
from nbtools.compat.transformers_models import PEFT_ATTRIBUTES, has_adapters_disabled, list_model_classes
from nbtools.conversion.loading.checkpoints import find_file, find_weights
from nbtools.conversion.loading.dummy_inputs import make_dummy_inputs, try_forward
from nbtools.conversion.loading.unwrapping import copy_modules, is_peft_model, replace_modules
from nbtools.conversion.mapped_weights import move_weights_to_files
from nbtools.conversion.options import Options
from nbtools.conversion.precision import in_float64, measure_rounding_error
from nbtools.data.inputs import draw_random_features
from nbtools.data.metrics import absolute_errors, compute_tolerance, is_narrow, needs_float64_check

ADAPTER_CONFIG = "adapter_config.json"

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_LABEL_WEIGHTS = (
    "classifier.weight",
    "score.weight",
    "classifier.out_proj.weight",
    "classification_head.out_proj.weight",
)
_PREFIX = "base_model.model."
_NOT_MERGED = "Only an adapter that merges into the weights, such as LoRA, DoRA or IA3, can be exported."


class SavedAdapter:
    """A checkpoint that holds only an adapter, and names its base model."""

    def __init__(self, name: str, options: Options) -> None:
        import peft

        self.name = name
        self._hub_options = {"revision": options.revision, "cache_dir": options.cache_dir}
        self.config = peft.PeftConfig.from_pretrained(name, **self._hub_options)
        _refuse_prompt_learning(self.config)
        self.base: str = self.config.base_model_name_or_path
        if not self.base:
            raise Error(
                f"{name} holds only an adapter, and its {ADAPTER_CONFIG} names no base model. Set "
                "base_model_name_or_path there, or export peft.PeftModel.from_pretrained(base, folder)."
            )
        own_config = find_file(name, "config.json", options)
        self._labels = json.loads(own_config.read_bytes()).get("id2label") if own_config else None
        weights = peft.load_peft_weights(name, device="cpu", **self._hub_options)
        self._shapes = {
            key.removeprefix(_PREFIX).replace(".base_layer", ""): each.shape for key, each in weights.items()
        }

    @property
    def weight_names(self) -> set[str]:
        return set(self._shapes)

    def fit_config(self, config: transformers.PreTrainedConfig) -> None:
        """Give the base model's config the class and the head that the adapter was trained with."""
        if model_class := (self.config.auto_mapping or {}).get("base_model_class"):
            config.architectures = [model_class]
        auto = _AUTO_CLASSES.get(str(getattr(self.config.task_type, "value", self.config.task_type)))
        if auto and (classes := list_model_classes(auto, config)):
            config.architectures = [classes[0].__name__]
        if self._labels:
            config.id2label = {int(index): name for index, name in self._labels.items()}
            config.label2id = {name: index for index, name in config.id2label.items()}
        # The number of labels is often saved nowhere but in the shape of the head.
        for key, shape in self._shapes.items():
            if key in _LABEL_WEIGHTS and shape[0] != config.num_labels:
                config.num_labels = shape[0]

    def attach_to(self, model: transformers.PreTrainedModel) -> torch.nn.Module:
        """Load the adapter onto its base model, and return the `PeftModel`."""
        import peft

        self._resize_embeddings(model)
        with explain_errors(f"The adapter {self.name} does not fit {self.base}", "Check its base model, and task=."):
            return peft.PeftModel.from_pretrained(
                model,
                self.name,
                config=self.config,
                torch_device="cpu",
                strict_adapter_check="error",
                **self._hub_options,
            )

    def _resize_embeddings(self, model: transformers.PreTrainedModel) -> None:
        """Resize the base model's embeddings if the adapter was trained with added tokens, and so holds larger ones."""
        tables = []
        with suppress(NotImplementedError):
            tables = [model.get_input_embeddings(), model.get_output_embeddings()]
        weights = {each.weight for each in tables if isinstance(each, torch.nn.Embedding | torch.nn.Linear)}
        named = {name: each for name, each in model.named_parameters(remove_duplicate=False) if each in weights}
        rows = {each: self._shapes[name][0] for name, each in named.items() if name in self._shapes}
        if size := next((size for each, size in rows.items() if size != len(each)), None):
            if lacking := [name for name, each in named.items() if each not in rows and size > len(each)]:
                raise Error(
                    f"The adapter {self.name} has {size:,} tokens but does not hold {lacking[0]}, whose new rows would "
                    "be random. Save it again with save_embedding_layers=True."
                )
            model.resize_token_embeddings(size, mean_resizing=False)


def find_saved_adapter(name: str, options: Options) -> SavedAdapter | None:
    """Return the adapter if the checkpoint holds nothing else.

    An adapter beside whole weights is loaded by transformers. That needs peft too, or transformers would ignore it.
    """
    if find_file(name, ADAPTER_CONFIG, options) is None:
        return None
    require("peft", "peft", f"A checkpoint with {ADAPTER_CONFIG}")
    if find_file(name, "modules.json", options) or find_weights(name, options):
        return None
    return SavedAdapter(name, options)


def _is_from_peft(module: torch.nn.Module) -> bool:
    return any(
        kind.__module__.startswith("peft.") and issubclass(kind, torch.nn.Module) for kind in type(module).__mro__
    )


def merge_adapters(model: torch.nn.Module, sample: Any = None) -> tuple[torch.nn.Module, list[str]]:
    """Return a plain copy of `model` that computes the same, and a note that says what was merged.

    A model without adapters is returned as it is. `sample` is an input on which to check the merge.
    """
    if not any(_is_from_peft(module) for module in model.modules()):
        return model, []
    for module in model.modules():
        if is_peft_model(module) and not has_adapters_disabled(module):
            for name in module.active_adapters:
                _refuse_prompt_learning(module.peft_config[name])
    adapters = _describe_adapters(model)
    merged = replace_modules(copy_modules(model), _unwrap_peft_model)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        merged = replace_modules(merged, _merge_layer)
    if left := next((module for module in merged.modules() if _is_from_peft(module)), None):
        raise Error(f"The adapter's {type(left).__name__} cannot be merged. {_NOT_MERGED}")
    for module in merged.modules():
        for name in PEFT_ATTRIBUTES:
            vars(module).pop(name, None)
    _check_merge(model, merged, sample)
    if not adapters:
        return merged, ["The model's adapters are disabled, so a copy without them was exported."]
    return merged, [f"Exported a copy of the model with {adapters} merged into its weights."]


def _refuse_prompt_learning(config: Any) -> None:
    if config.is_prompt_learning:
        raise Error(
            f"This {_name_method(config)} adapter adds virtual tokens to every input, so it cannot be merged. "
            f"{_NOT_MERGED}"
        )


def _name_method(config: Any) -> str:
    """Name an adapter's method, such as "LoRA", for a message."""
    kind = "DoRA" if getattr(config, "use_dora", False) else getattr(config.peft_type, "value", config.peft_type)
    return str(kind).replace("LORA", "LoRA").replace("_", " ")


def _list_adapter_layers(model: torch.nn.Module) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def _describe_adapters(model: torch.nn.Module) -> str:
    """Name the active adapters for a note. The text is empty if all are disabled."""
    configs = {name: each for module in model.modules() for name, each in vars(module).get("peft_config", {}).items()}
    enabled = [layer for layer in _list_adapter_layers(model) if not layer.disable_adapters]
    names = dict.fromkeys(name for layer in enabled for name in layer.merged_adapters or layer.active_adapters)
    return " and ".join(f"the {_name_method(configs[name])} adapter {name!r}" for name in names if name in configs) or (
        "the adapters" if names else ""
    )


def _unwrap_peft_model(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return the model inside a `PeftModel`, or `None` for any other module."""
    if not is_peft_model(module):
        return None
    inner = module.get_base_model() if hasattr(type(module), "get_base_model") else module.base_model.model
    # Settings that were assigned to the wrapper reach the model only within the wrapper's `generate`.
    if "generation_config" in vars(module):
        inner.generation_config = module.generation_config
    return inner


def _merge_layer(layer: torch.nn.Module) -> torch.nn.Module | None:
    """Merge one adapter layer and return the plain layer, or return `None` for any other module.

    peft's `merge_and_unload` does not serve: it also merges disabled adapters, and writes through tied weights.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if not isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
        return None
    progress.report("merging the adapter")
    _clone_parameters(layer)
    is_enabled = not layer.disable_adapters
    with explain_errors(f"The adapter's {type(layer).__name__} layer cannot be merged", _NOT_MERGED), torch.no_grad():
        for each in _list_adapter_layers(layer):
            if each.merged and each.disable_adapters:
                each.unmerge()
        # A layer with a merged adapter runs no other.
        merge = is_enabled and not (isinstance(layer, BaseTunerLayer) and layer.merged)
        if hasattr(type(layer), "unload_and_optionally_merge_module"):
            plain = layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
        else:
            if merge:
                layer.merge()
            plain = layer.get_base_layer()
    move_weights_to_files(plain)
    return plain


def _clone_parameters(layer: torch.nn.Module) -> None:
    """Give a layer its own weights before a merge writes to them. They are shared with the user's model until then."""
    for module in layer.modules():
        table = get_parameter_table(module)
        own = {name: each for name, each in table.items() if each is not None}
        table.update({name: torch.nn.Parameter(each.detach().clone()) for name, each in own.items()})


def _check_merge(model: torch.nn.Module, merged: torch.nn.Module, sample: Any) -> None:
    """Compare the merged with the unmerged model: whole if inputs for it are known, or else each linear layer."""
    progress.report("comparing the merged adapter with the unmerged one")
    unmerged = copy_modules(model)
    for layer in _list_adapter_layers(unmerged):
        if layer.merged and layer.disable_adapters:
            # Its forward pass unmerges it, in place.
            _clone_parameters(layer)
    if _compare(unmerged, merged, dict(sample) if isinstance(sample, Mapping) else make_dummy_inputs(merged), "model"):
        return
    random = np.random.default_rng(0)
    for path, layer in replace_modules(unmerged, _unwrap_peft_model).named_modules():
        base = get_child_table(layer).get("base_layer")
        if isinstance(base, torch.nn.Linear | transformers.Conv1D) and path in dict(merged.named_modules()):
            width = base.nx if isinstance(base, transformers.Conv1D) else base.in_features
            pair = torch.nn.Sequential(layer), torch.nn.Sequential(merged.get_submodule(path))
            _compare(*pair, {"input": draw_random_features([2, 7, width], random)}, path)


def _compare(unmerged: torch.nn.Module, merged: torch.nn.Module, inputs: Mapping[str, Any], where: str) -> bool:
    """Raise if the two differ on `inputs`. Return whether they could be compared at all."""
    actual = try_forward(merged, inputs)
    expected = try_forward(unmerged, inputs) if actual else {}
    shared = [name for name in expected if name in actual]
    errors = {name: float(absolute_errors(actual[name], expected[name]).max(initial=0)) for name in shared}
    # A few scores near zero hide the size of the sums behind them, so their tolerance assumes a scale of at least 1.
    scales = {name: np.append(each, [-1, 1]) if is_narrow(each) else each for name, each in expected.items()}
    tolerances = {name: compute_tolerance(scales[name]) for name in shared}
    if any(needs_float64_check(errors[name], tolerances[name]) for name in shared):
        precise = {**inputs, **in_float64({key: each for key, each in inputs.items() if isinstance(each, np.ndarray)})}
        own = measure_rounding_error(merged, lambda model: try_forward(model, precise) or actual, actual)
        tolerances = {name: max(each, own.get(name, 0)) for name, each in tolerances.items()}
    if name := next((name for name in shared if not errors[name] <= tolerances[name]), None):
        raise Error(
            f"Merging the adapter changes the {name} of the {where} by {errors[name]:.2g}, and the tolerance is "
            f"{tolerances[name]:.2g}. This adapter, or this combination of adapters, does more than change the "
            "weights. Activate one that merges exactly, such as a single LoRA, DoRA or IA3."
        )
    return bool(shared)
