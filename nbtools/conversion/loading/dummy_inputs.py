"""Dummy inputs from a model's config alone, for checks that come before there is a plan."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from nbtools.conversion.loading.assets import get_config
from nbtools.conversion.outputs import call_forward
from nbtools.data.inputs import draw_random_features
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode

_ROWS, _TOKENS, _DECODER_TOKENS = 2, 7, 5
_DEFAULT_IMAGE_SIZE = 224
_AUDIO_SAMPLES = 16_000


def list_keywords(model: torch.nn.Module) -> set[str]:
    """List the keywords of `forward`. If it takes `**kwargs`, add those of the methods that it may pass them to."""
    parameters = inspect.signature(model.forward).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return set(parameters)
    forwards = [vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind)]
    if not type(model).__module__.startswith("transformers."):
        forwards += [each.forward for each in model.children() if isinstance(each, transformers.PreTrainedModel)]
    return {*parameters, *(name for forward in forwards for name in inspect.signature(forward).parameters)}


def make_dummy_inputs(model: torch.nn.Module) -> dict[str, np.ndarray]:
    """Build a small batch of text, images or audio, whichever the config and the signature of `forward` call for."""
    config = get_config(model)
    keywords = list_keywords(model)
    random = np.random.default_rng(0)
    inputs: dict[str, np.ndarray] = {}
    text = config.get_text_config()
    encoder = getattr(config, "encoder", config)
    if "input_ids" in keywords and (vocab_size := getattr(text, "vocab_size", None)):
        inputs["input_ids"] = random.integers(0, vocab_size, (_ROWS, _TOKENS))
        inputs["attention_mask"] = np.ones((_ROWS, _TOKENS), np.int64)
        if getattr(text, "type_vocab_size", 0) and "token_type_ids" in keywords:
            inputs["token_type_ids"] = np.zeros((_ROWS, _TOKENS), np.int64)
    if "pixel_values" in keywords and config.model_type and not (inputs and is_decoder(model)):
        vision = getattr(config, "vision_config", None) or encoder
        size = getattr(vision, "image_size", _DEFAULT_IMAGE_SIZE)
        sides = size if isinstance(size, Sequence) else (size, size)
        inputs["pixel_values"] = draw_random_features([_ROWS, getattr(vision, "num_channels", 3), *sides], random)
    if bins := getattr(config, "num_mel_bins", None):
        if frames := getattr(config, "max_source_positions", None):
            inputs["input_features"] = draw_random_features([_ROWS, bins, 2 * frames], random)
        elif frames := getattr(config, "max_length", None):
            inputs["input_values"] = draw_random_features([_ROWS, frames, bins], random)
    elif hasattr(encoder, "conv_stride"):
        inputs["input_values"] = draw_random_features([_ROWS, _AUDIO_SAMPLES], random)
    return add_decoder_inputs(model, {name: array for name, array in inputs.items() if name in keywords})


def add_decoder_inputs(model: torch.nn.Module, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Add `decoder_input_ids` if the model is an encoder-decoder that takes them."""
    config = get_config(model)
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    if not (config.is_encoder_decoder and inputs and vocab_size and "decoder_input_ids" in list_keywords(model)):
        return inputs
    return {**inputs, "decoder_input_ids": np.random.default_rng(1).integers(0, vocab_size, (_ROWS, _DECODER_TOKENS))}


def is_decoder(model: torch.nn.Module) -> bool:
    """Check whether the model generates, and has no encoder."""
    return bool(getattr(model, "can_generate", bool)()) and not get_config(model).is_encoder_decoder


def try_forward(model: torch.nn.Module, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Run one seeded pass in eval mode, and return its outputs. They are empty if the model refuses these inputs."""
    tensors = {name: torch.tensor(each) if isinstance(each, np.ndarray) else each for name, each in inputs.items()}
    try:
        with apply_patches(inference_mode(model)), torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return {name: each.numpy() for name, each in call_forward(model, **tensors).items()} if inputs else {}
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, AttributeError):
        return {}
