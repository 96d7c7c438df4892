"""One input for a model that nothing is known about: from the user, the processor or the config."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explained
from nbtools.bundle.forward import Plain
from nbtools.conversion.assets import config_of
from nbtools.families.parts import sides_of
from nbtools.generation.features import audio_features, extractor_in, image_processor_in
from nbtools.generation.images import image_features
from nbtools.parity.tasks.samples import scenes, sweeps
from nbtools.runtime.feeding import Arrays
from nbtools.runtime.inputs import as_array, random_features

_ROWS, _TOKENS, _DECODER_TOKENS = 2, 7, 5
_USUAL_SIDE = 224
ADVICE = "Pass sample={'name': tensor, ...} with one input as the model takes it."


def first_sample(model: Any, given: Any, processor: Any) -> tuple[Arrays, dict[str, Plain]]:
    """The tensors by keyword, and the other keywords, which stay as they are in the graph."""
    parameters = inspect.signature(model.forward).parameters
    named = _made_up(model, parameters, processor) if given is None else _by_keyword(model, given)
    settings = {name: value for name, value in named.items() if isinstance(value, Plain)}
    arrays = {name: _tensor(name, value) for name, value in named.items() if value is not None and name not in settings}
    if not arrays:
        raise Error(f"Nothing says what {type(model).__name__} takes as its input. {ADVICE}")
    if "attention_mask" in parameters and "input_ids" in arrays:
        arrays.setdefault("attention_mask", np.ones_like(arrays["input_ids"]))
    return arrays, settings


def _by_keyword(model: Any, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    with explained("sample= does not fit the model's forward()", ADVICE):
        values = given if isinstance(given, tuple) else (given,)
        named = dict(inspect.signature(model.forward).bind(*values).arguments)
    if isinstance(given, str):
        raise Error(f"sample= takes tensors, not text. Run the tokenizer on it first. {ADVICE}")
    return named


def _tensor(name: str, value: Any) -> np.ndarray:
    is_torch_float = hasattr(value, "is_floating_point") and value.is_floating_point()
    array = as_array(f"The sample's {name}", value.float() if is_torch_float else value)
    if array.dtype.kind not in "biuf" or not array.size or not np.isfinite(array).all():
        raise Error(f"The sample's {name} must be a tensor of finite numbers, with at least one. {ADVICE}")
    return array.astype(np.float32 if array.dtype.kind == "f" else array.dtype)


def _made_up(model: Any, parameters: Mapping[str, Any], processor: Any) -> dict[str, Any]:
    config, random = config_of(model), np.random.default_rng(0)
    if getattr(model, "can_generate", bool)() and not config.is_encoder_decoder and "pixel_values" in parameters:
        raise Error(f"{type(model).__name__} generates text from images in a way that no family covers. {ADVICE}")
    text, sample = config.get_text_config(), {}
    if "input_ids" in parameters and (vocab_size := getattr(text, "vocab_size", None)):
        sample["input_ids"] = random.integers(0, vocab_size, (_ROWS, _TOKENS))
        sample["attention_mask"] = np.ones((_ROWS, _TOKENS), np.int64)
        if getattr(text, "type_vocab_size", 0):
            sample["token_type_ids"] = np.zeros((_ROWS, _TOKENS), np.int64)
    if "pixel_values" in parameters and config.model_type:
        sample |= _pictures(config, processor, random)
    if parameters.keys() & {"input_values", "input_features"}:
        sample |= _recordings(config, processor, random)
    if config.is_encoder_decoder and sample and hasattr(text, "vocab_size"):
        sample["decoder_input_ids"] = random.integers(0, text.vocab_size, (_ROWS, _DECODER_TOKENS))
    return {name: value for name, value in sample.items() if name in parameters}


def _pictures(config: Any, processor: Any, random: np.random.Generator) -> Mapping[str, Any]:
    if prepare := image_processor_in(processor):
        return image_features(scenes(), prepare, "pixel_values")
    vision = getattr(config, "vision_config", config)
    sides = sides_of(getattr(vision, "image_size", _USUAL_SIDE))
    return {"pixel_values": random_features([_ROWS, getattr(vision, "num_channels", 3), *sides], random)}


def _recordings(config: Any, processor: Any, random: np.random.Generator) -> Mapping[str, Any]:
    if extractor := extractor_in(processor):
        return audio_features(sweeps(extractor.sampling_rate), None, extractor)
    if bins := getattr(config, "num_mel_bins", None):
        if frames := getattr(config, "max_source_positions", None):
            return {"input_features": random_features([_ROWS, bins, 2 * frames], random)}
        if frames := getattr(config, "max_length", None):
            return {"input_values": random_features([_ROWS, frames, bins], random)}
    return {}
