"""Build a sample input for an unknown model, from the user's `sample=`, the processor or the config."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.specs import Plain
from nbtools.conversion.loading.dummy_inputs import (
    add_decoder_inputs,
    is_decoder,
    list_keywords,
    make_dummy_inputs,
    try_forward,
)
from nbtools.data.images import compute_image_features
from nbtools.data.inputs import Arrays, as_array
from nbtools.data.processors import compute_audio_features, find_feature_extractor, find_image_processor
from nbtools.data.samples import sample_audio, sample_images

_AUDIO = {"input_values", "input_features"}
ADVICE = "Pass sample={'name': tensor, ...} with one input as the model takes it."


def prepare_sample(model: Any, given: Any, processor: Any) -> tuple[Arrays, dict[str, Plain]]:
    """Return the input tensors by keyword, and the other arguments, which become constants in the graph."""
    named = _make_sample(model, processor) if given is None else _bind_sample(model, given)
    settings = {name: value for name, value in named.items() if isinstance(value, Plain)}
    arrays = {
        name: _validate_tensor(name, value)
        for name, value in named.items()
        if value is not None and name not in settings
    }
    if not arrays:
        raise Error(f"Nothing says what {type(model).__name__} takes as its input. {ADVICE}")
    if "input_ids" in arrays and "attention_mask" not in arrays:
        is_named = "attention_mask" in inspect.signature(model.forward).parameters
        if is_named or _reads_a_mask(model, {**arrays, **settings}):
            arrays["attention_mask"] = np.ones_like(arrays["input_ids"])
    return arrays, settings


def _bind_sample(model: Any, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    with explain_errors("sample= does not fit the model's forward()", ADVICE):
        values = given if isinstance(given, tuple) else (given,)
        named = dict(inspect.signature(model.forward).bind(*values).arguments)
    if isinstance(given, str):
        raise Error(f"sample= takes tensors, not text. Run the tokenizer on it first. {ADVICE}")
    return named


def _validate_tensor(name: str, value: Any) -> np.ndarray:
    is_torch_float = hasattr(value, "is_floating_point") and value.is_floating_point()
    array = as_array(f"The sample's {name}", value.float() if is_torch_float else value)
    if array.dtype.kind not in "biuf" or not array.size or not np.isfinite(array).all():
        raise Error(f"The sample's {name} must be a tensor of finite numbers, with at least one. {ADVICE}")
    return array.astype(np.float32 if array.dtype.kind == "f" else array.dtype)


def _make_sample(model: Any, processor: Any) -> dict[str, Any]:
    keywords, sample = list_keywords(model), dict[str, Any](make_dummy_inputs(model))
    if is_decoder(model) and "pixel_values" in keywords:
        raise Error(f"{type(model).__name__} generates text from images in a way that no family covers. {ADVICE}")
    if "pixel_values" in sample and (prepare := find_image_processor(processor)):
        sample |= compute_image_features(sample_images(), prepare, "pixel_values")
    if keywords & _AUDIO and (extractor := find_feature_extractor(processor)):
        sample = {name: value for name, value in sample.items() if name not in _AUDIO}
        sample |= compute_audio_features(sample_audio(extractor.sampling_rate), None, extractor)
    return add_decoder_inputs(model, {name: value for name, value in sample.items() if name in keywords})


def _reads_a_mask(model: Any, sample: Mapping[str, Any]) -> bool:
    """Tell whether an attention mask changes the output. `forward` may take it through `**kwargs`."""
    mask = np.ones_like(sample["input_ids"])
    gapped = mask * (np.arange(mask.size) % 3 != 1).reshape(mask.shape)
    whole, partial = (try_forward(model, {**sample, "attention_mask": each}) for each in (mask, gapped))
    return any(not np.array_equal(array, partial.get(name, array)) for name, array in whole.items())
