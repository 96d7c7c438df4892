"""PEFT adapters: reading one that was saved alone, and merging those of a model into a copy of it."""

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
from nbtools.conversion.loading.checkpoints import find_file, find_weights
from nbtools.conversion.loading.dummy_inputs import make_dummy_inputs, try_forward
from nbtools.conversion.loading.unwrapping import copy_modules, is_peft_model, replace_modules
from nbtools.conversion.options import Options
from nbtools.conversion.precision import in_float64, is_in_doubt, measured_rounding
from nbtools.data.inputs import random_features
from nbtools.data.metrics import absolute_errors, compute_tolerance, is_narrow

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
    """A checkpoint that holds an adapter, and names the base model to put it on."""

    def __init__(self, name: str, options: Options) -> None:
        import peft

        self.name, self._where = name, {"revision": options.revision, "cache_dir": options.cache_dir}
        self.config = peft.PeftConfig.from_pretrained(name, **self._where)
        _refuse_prompt_learning(self.config)
        self.base: str = self.config.base_model_name_or_path
        if not self.base:
            raise Error(
                f"{name} holds only an adapter, and its {ADAPTER_CONFIG} names no base model. Set "
                "base_model_name_or_path there, or export peft.PeftModel.from_pretrained(base, folder)."
            )
        own_config = find_file(name, "config.json", options)
        self._labels = json.loads(own_config.read_bytes()).get("id2label") if own_config else None
        weights = peft.load_peft_weights(name, device="cpu", **self._where)
        self._shapes = {
            key.removeprefix(_PREFIX).replace(".base_layer", ""): each.shape for key, each in weights.items()
        }

    @property
    def weight_names(self) -> set[str]:
        return set(self._shapes)

    def fit_config(self, config: Any) -> None:
        """Give the base model's config the class and the head that the adapter was trained with."""
        if model_class := (self.config.auto_mapping or {}).get("base_model_class"):
            config.architectures = [model_class]
        auto = _AUTO_CLASSES.get(str(getattr(self.config.task_type, "value", self.config.task_type)))
        if auto and (kind := getattr(transformers, auto)._model_mapping.get(type(config), None)):
            config.architectures = [(kind[0] if isinstance(kind, tuple | list) else kind).__name__]
        if self._labels:
            config.id2label = {int(index): name for index, name in self._labels.items()}
            config.label2id = {name: index for index, name in config.id2label.items()}
        # The number of labels is often saved nowhere but in the shape of the head.
        for key, shape in self._shapes.items():
            if key in _LABEL_WEIGHTS and shape[0] != config.num_labels:
                config.num_labels = shape[0]

    def put_on(self, model: Any) -> Any:
        import peft

        self._resize_embeddings(model)
        with explain_errors(f"The adapter {self.name} does not fit {self.base}", "Check its base model, and task=."):
            return peft.PeftModel.from_pretrained(
                model, self.name, config=self.config, torch_device="cpu", strict_adapter_check="error", **self._where
            )

    def _resize_embeddings(self, model: Any) -> None:
        """An adapter that was trained with added tokens holds the larger tables."""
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
    """One that lies beside whole weights is loaded by transformers, which without peft would pass over it."""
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
    """If `model` has adapters: a plain copy that computes the same, and a note that says what was merged."""
    if not any(_is_from_peft(module) for module in model.modules()):
        return model, []
    for module in model.modules():
        if is_peft_model(module) and not getattr(module, "_adapters_disabled", False):
            for name in module.active_adapters:
                _refuse_prompt_learning(module.peft_config[name])
    adapters = _describe_adapters(model)
    merged = replace_modules(copy_modules(model), _unwrap_peft_model)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        merged = replace_modules(merged, _merge_layer)
    if left := next((module for module in merged.modules() if _is_from_peft(module)), None):
        raise Error(f"The adapter's {type(left).__name__} cannot be merged. {_NOT_MERGED}")
    for module in merged.modules():
        for name in ("peft_config", "_hf_peft_config_loaded"):
            vars(module).pop(name, None)
    _check_merge(model, merged, sample)
    if not adapters:
        return merged, ["The model's adapters are disabled, so a copy without them was exported."]
    return merged, [f"Exported a copy of the model with {adapters} merged into its weights."]


def _refuse_prompt_learning(config: Any) -> None:
    if config.is_prompt_learning:
        raise Error(
            f"This {_kind_of(config)} adapter adds virtual tokens to every input, so it cannot be merged. {_NOT_MERGED}"
        )


def _kind_of(config: Any) -> str:
    kind = "DoRA" if getattr(config, "use_dora", False) else getattr(config.peft_type, "value", config.peft_type)
    return str(kind).replace("LORA", "LoRA").replace("_", " ")


def _list_layers(model: torch.nn.Module) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def _describe_adapters(model: torch.nn.Module) -> str:
    configs = {name: each for module in model.modules() for name, each in vars(module).get("peft_config", {}).items()}
    enabled = [layer for layer in _list_layers(model) if not layer.disable_adapters]
    names = dict.fromkeys(name for layer in enabled for name in layer.merged_adapters or layer.active_adapters)
    return " and ".join(f"the {_kind_of(configs[name])} adapter {name!r}" for name in names if name in configs) or (
        "the adapters" if names else ""
    )


def _unwrap_peft_model(module: Any) -> torch.nn.Module | None:
    if not is_peft_model(module):
        return None
    inner = module.get_base_model() if hasattr(type(module), "get_base_model") else module.base_model.model
    # Settings that were assigned to the wrapper reach the model only within the wrapper's `generate`.
    if "generation_config" in vars(module):
        inner.generation_config = module.generation_config
    return inner


def _merge_layer(layer: Any) -> torch.nn.Module | None:
    """Not peft's `merge_and_unload`, which also merges disabled adapters, and writes through tied weights."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if not isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
        return None
    progress.report("merging the adapter")
    _clone_parameters(layer)
    is_enabled = not layer.disable_adapters
    with explain_errors(f"The adapter's {type(layer).__name__} layer cannot be merged", _NOT_MERGED), torch.no_grad():
        for each in _list_layers(layer):
            if each.merged and each.disable_adapters:
                each.unmerge()
        # A layer with a merged adapter runs no other.
        merge = is_enabled and not (isinstance(layer, BaseTunerLayer) and layer.merged)
        if hasattr(type(layer), "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
        if merge:
            layer.merge()
        return layer.get_base_layer()


def _clone_parameters(layer: torch.nn.Module) -> None:
    """Before they are written to. So far they share their memory with the user's model, and perhaps a tied layer."""
    for module in layer.modules():
        own = {name: each for name, each in module._parameters.items() if each is not None}
        module._parameters.update({name: torch.nn.Parameter(each.detach().clone()) for name, each in own.items()})


def _check_merge(model: torch.nn.Module, merged: torch.nn.Module, sample: Any) -> None:
    """On the whole model if inputs for it are known, and otherwise on each of its linear layers."""
    progress.report("comparing the merged adapter with the unmerged one")
    unmerged = copy_modules(model)
    for layer in _list_layers(unmerged):
        if layer.merged and layer.disable_adapters:
            # Its forward pass unmerges it, in place.
            _clone_parameters(layer)
    if _compare(unmerged, merged, dict(sample) if isinstance(sample, Mapping) else make_dummy_inputs(merged), "model"):
        return
    random = np.random.default_rng(0)
    for path, layer in replace_modules(unmerged, _unwrap_peft_model).named_modules():
        base = vars(layer)["_modules"].get("base_layer")
        if isinstance(base, torch.nn.Linear | transformers.Conv1D) and path in dict(merged.named_modules()):
            width = base.nx if isinstance(base, transformers.Conv1D) else base.in_features
            pair = torch.nn.Sequential(layer), torch.nn.Sequential(merged.get_submodule(path))
            _compare(*pair, {"input": random_features([2, 7, width], random)}, path)


def _compare(unmerged: torch.nn.Module, merged: torch.nn.Module, inputs: Mapping[str, Any], where: str) -> bool:
    """Whether the two could be compared on `inputs`. If they differ, that is an error."""
    actual = try_forward(merged, inputs)
    expected = try_forward(unmerged, inputs) if actual else {}
    shared = [name for name in expected if name in actual]
    gaps = {name: float(absolute_errors(actual[name], expected[name]).max(initial=0)) for name in shared}
    # A few scores near zero say nothing of the sums that made them, so they are judged on a scale of at least 1.
    scales = {name: np.append(each, [-1, 1]) if is_narrow(each) else each for name, each in expected.items()}
    allowed = {name: compute_tolerance(scales[name]) for name in shared}
    if any(is_in_doubt(gaps[name], allowed[name]) for name in shared):
        precise = {**inputs, **in_float64({key: each for key, each in inputs.items() if isinstance(each, np.ndarray)})}
        own = measured_rounding(merged, lambda model: try_forward(model, precise) or actual, actual)
        allowed = {name: max(each, own.get(name, 0)) for name, each in allowed.items()}
    if name := next((name for name in shared if not gaps[name] <= allowed[name]), None):
        raise Error(
            f"Merging the adapter changes the {name} of the {where} by {gaps[name]:.2g}, and the tolerance is "
            f"{allowed[name]:.2g}. This adapter, or this combination of adapters, does more than change the weights. "
            "Activate one that merges exactly, such as a single LoRA, DoRA or IA3."
        )
    return bool(shared)
