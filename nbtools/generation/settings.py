"""Merge a call's generation settings over the model's `generation_config`, and validate them before any work starts.

The settings themselves are defined in `nbtools.data.generation_settings`.
"""

from __future__ import annotations

import copy
import difflib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from transformers import GenerationConfig

from nbtools.base.errors import Error, explain_errors, unknown_name_error
from nbtools.data.generation_settings import (
    SETTINGS,
    GenerationSetting,
    SearchBackend,
    validate_token_ids,
    validate_values,
)

# Arguments of `generate` that are not fields of a GenerationConfig.
_CALL_ARGUMENTS = (
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "tokenizer",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
)

# A model's own config may ask PyTorch to compute the same tokens in another way, which the graph can ignore.
_PYTORCH_TUNING = ("compile_config", "continuous_batching_config", "max_cache_len", "cache_config", "low_memory")
_SPECULATIVE_DECODING = ("assistant_early_exit", "use_mtp")

# What other libraries call the first argument.
_PROMPT_KEYWORDS = ("prompt", "prompts", "text", "texts", "messages", "audio", "image", "images")


def _is_requested(name: str, settings: Mapping[str, Any]) -> bool:
    """Tell whether transformers would act on a setting. It does so even for an empty list or an empty cache."""
    value = settings.get(name)
    if not isinstance(value, str | Real):
        return value is not None
    is_default_cache = name == "cache_implementation" and value in ("dynamic", "hybrid")
    return bool(value) and value != SETTINGS[name].neutral and not is_default_cache


TRANSFORMERS_LOOP = SearchBackend(
    {name: setting.unsupported for name, setting in SETTINGS.items() if setting.unsupported}, is_active=_is_requested
)
"""transformers prepares every call, so what its loop refuses is refused for all other back ends too."""


def effective_settings(
    saved: GenerationConfig, given: Mapping[str, Any], vocab_size: int, own: Sequence[GenerationSetting]
) -> dict[str, Any]:
    """Merge the settings of a call over the model's, and validate the result.

    Args:
        saved: The model's generation config.
        given: The keywords of the call, without the model's input tensors.
        vocab_size: The size of the decoder's vocabulary.
        own: The further settings that this model's `generate` takes.

    Returns:
        Every setting that is not `None`.
    """
    given = without_tuning(saved, given)
    config = given.get("generation_config")
    if config is not None and not isinstance(config, GenerationConfig):
        raise Error(f"generation_config must be a transformers.GenerationConfig, not {type(config).__name__}.")
    passed = collect_passed_settings(given)
    settings = {name: value for name, value in {**vars(saved), **passed}.items() if value is not None}
    TRANSFORMERS_LOOP.refuse_unsupported(settings, passed)

    arguments = {*_CALL_ARGUMENTS, *(setting.name for setting in own)}
    known = {*vars(saved), *vars(GenerationConfig()), *arguments, *TRANSFORMERS_LOOP.unsupported}
    if unknown := [name for name in passed if name not in known and (name in given or not name.startswith("_"))]:
        raise _unknown_setting_error(unknown[0], known)
    validate_values(settings, own)
    validate_token_ids(passed, vocab_size, vars(saved), own)
    with explain_errors("These generation settings do not go together", "Change one of them."):
        fields = {name: value for name, value in passed.items() if name not in arguments}
        copy.deepcopy(saved).update(**{**fields, "return_dict_in_generate": True})
    return settings


def collect_passed_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a call's keywords over the fields that are set in its `generation_config=`, if it has one."""
    config = keywords.get("generation_config")
    fields = vars(config) if hasattr(config, "to_dict") else {}
    return {name: value for name, value in fields.items() if value is not None} | dict(keywords)


def without_tuning(saved: GenerationConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """Add `None` to `given` for each setting of the model's config that only tunes how PyTorch runs."""
    settings = {**vars(saved), **collect_passed_settings(given)}
    names = [*_PYTORCH_TUNING, "prompt_lookup_num_tokens"]
    if settings.get("cache_implementation") != "quantized":
        names.append("cache_implementation")
    # With draft tokens, sampling draws other random numbers.
    if settings.get("do_sample") is not True:
        names += _SPECULATIVE_DECODING
    inherited = {
        name: value for name in names if name not in given and (value := getattr(saved, name, None)) is not None
    }
    return {**given, **{name: None for name, value in inherited.items() if settings[name] == value}}


def find_refused_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Find the settings that `generate` would refuse as unsupported, each with the reason."""
    return TRANSFORMERS_LOOP.find_unsupported(settings)


def _unknown_setting_error(name: str, known: Iterable[str]) -> Error:
    if name in _PROMPT_KEYWORDS:
        return Error(f"There is no {name}=. Pass it as the first argument, with no name.")
    public = [each for each in known if not each.startswith("_")]
    if difflib.get_close_matches(name, public):
        return unknown_name_error("generation setting", name, public)
    return Error(f"Unknown generation setting {name!r}. Use those of transformers' generate, such as max_new_tokens.")
