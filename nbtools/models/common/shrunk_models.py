"""Build a tiny model of any architecture in transformers' main auto mappings, from its shrunk config."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from nbtools.base.errors import Error
from nbtools.conversion.loading.assets import OWN_PROCESSOR
from nbtools.conversion.loading.memory import build_on_meta_device
from nbtools.conversion.mapped_weights import count_parameters
from nbtools.models.common.shrinking import shrink_config
from nbtools.models.common.tiny import build_byte_tokenizer, build_seeded

MAPPINGS = {
    "image-text": ("AutoModelForImageTextToText", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "seq2seq": ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "masked-lm": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image-classification": (
        "AutoModelForImageClassification",
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
}
"""Each mapping's auto class and model types. A `model_type` that is in several is built with the first by default."""

_MAX_PARAMETERS = 40_000_000
_IMAGE_SIZE = 224


def list_model_types() -> list[str]:
    """List every `model_type` that one of the mappings has."""
    return sorted({name for _, names in MAPPINGS.values() for name in names})


def build_shrunk_model(model_type: str, mapping: str | None = None, /, **settings: Any) -> transformers.PreTrainedModel:
    """Build a tiny model with the head of `mapping`, and with the same weights on every call."""
    mapping = mapping or next(each for each, (_, names) in MAPPINGS.items() if model_type in names)
    # An encoder such as BERT is a causal model only with such a flag.
    flags = [name for name in ("is_decoder", "causal") if hasattr(transformers.CONFIG_MAPPING[model_type], name)]
    config = shrink_config(model_type, **{**dict.fromkeys(flags if mapping == "causal" else (), True), **settings})

    auto_class, class_names = MAPPINGS[mapping]

    def build() -> Any:
        # Among several classes, an auto class chooses by `architectures`, which a default config lacks.
        if not isinstance(names := class_names[model_type], str):
            return getattr(transformers, names[0])(config)
        return getattr(transformers, auto_class).from_config(config, dtype=torch.float32)

    count = count_parameters(build_on_meta_device(build))
    if count > _MAX_PARAMETERS and not settings:
        raise Error(f"A shrunk {model_type} still has {count:,} parameters. Pass smaller sizes for its config.")
    model = build_seeded(build, None)
    _scale_weights(model)
    is_vision = mapping == "image-classification"
    setattr(model, OWN_PROCESSOR, _build_image_processor(model) if is_vision else build_byte_tokenizer())
    return model


def _scale_weights(model: torch.nn.Module) -> None:
    """Scale each weight by its number of inputs, so that activations keep their size through any width and depth."""
    weights = (weight for weight in model.parameters() if weight.ndim > 1 and weight.is_floating_point())
    with torch.no_grad():
        for weight in weights:
            inputs = weight.shape[-1] if weight.ndim <= 3 else weight[0].numel()
            weight.mul_(min(1.0, 5 / max(inputs, 1) ** 0.5))


def _build_image_processor(model: transformers.PreTrainedModel) -> Any:
    if model.main_input_name != "pixel_values":
        return None
    size = getattr(getattr(model.config, "vision_config", model.config), "image_size", None) or _IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    return transformers.ViTImageProcessorPil(size={"height": height, "width": width})
