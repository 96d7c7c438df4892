"""Each generation setting is honoured, or refused by name before any work starts."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import transformers

from nbtools.base.errors import Error, explained, unknown
from nbtools.generation.ranges import check_ranges, is_whole

DEFAULT_NEW_TOKENS = 20
"""What transformers generates when no length is set."""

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

_UNSUPPORTED = {
    "the graph has no such output": ("output_attentions", "output_hidden_states"),
    "the graph has no such input": ("inputs_embeds", "token_type_ids", "encoder_outputs"),
    "positions are counted from the mask": ("position_ids", "decoder_position_ids"),
    "the graph keeps a cache of its own": ("cache", "past_key_values", "cache_implementation", "cache_config"),
    "speculative decoding needs the PyTorch model": (
        "assistant_model",
        "assistant_tokenizer",
        "assistant_early_exit",
        "prompt_lookup_num_tokens",
        "use_mtp",
        "is_assistant",
    ),
    "that search is no longer part of transformers": (
        "custom_generate",
        "penalty_alpha",
        "dola_layers",
        "num_beam_groups",
        "diversity_penalty",
        "constraints",
        "force_words_ids",
        "low_memory",
    ),
    "it tunes how PyTorch runs": ("compile_config", "continuous_batching_config", "max_cache_len", "synced_gpus"),
    "it changes the prompt after it was checked": ("token_healing",),
}
# A model's own config may ask PyTorch to compute the same tokens in another way. The graph has its own way.
_TUNING = ("compile_config", "continuous_batching_config", "max_cache_len", "cache_config", "low_memory")
_DRAFTING = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
_SAME_AS_UNSET = {"cache_implementation": ("dynamic", "hybrid"), "num_beam_groups": (1,)}

_TOKEN_SETTINGS = (
    "eos_token_id",
    "pad_token_id",
    "bos_token_id",
    "decoder_start_token_id",
    "prompt_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "negative_prompt_ids",
)

# What other libraries call the first argument.
_PROMPTS = ("prompt", "prompts", "text", "texts", "messages", "audio", "image", "images")


def effective_settings(saved: Any, given: Mapping[str, Any], vocab_size: int, own: Sequence[str]) -> dict[str, Any]:
    """What is in force once the call's settings lie over the model's `generation_config`, checked.

    `own` names the further arguments of this model's `generate`.
    """
    given = without_tuning(saved, given)
    passed = transformers.GenerationConfig() if given.get("generation_config") is None else given["generation_config"]
    if not isinstance(passed, transformers.GenerationConfig):
        raise Error(f"generation_config must be a transformers.GenerationConfig, not {type(passed).__name__}.")
    known = {*vars(saved), *vars(transformers.GenerationConfig()), *_CALL_ARGUMENTS, *own}
    chosen = {name: value for name, value in vars(passed).items() if value is not None} | dict(given)
    settings = {name: value for name, value in {**vars(saved), **chosen}.items() if value is not None}
    _refuse_unsupported(settings, chosen)
    known.update(*_UNSUPPORTED.values())
    if stray := [name for name in chosen if name not in known and (name in given or not name.startswith("_"))]:
        raise _unknown_setting(stray[0], known)
    check_ranges(settings, is_whisper="language" in own)
    _check_tokens(saved, chosen, vocab_size)
    with explained("These generation settings do not go together", "Change one of them."):
        fields = {name: value for name, value in chosen.items() if name not in (*_CALL_ARGUMENTS, *own)}
        copy.deepcopy(saved).update(**{**fields, "return_dict_in_generate": True})
    return settings


def without_tuning(saved: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with `None` for the settings of the model's own config that change no token."""
    passed = vars(given["generation_config"]) if hasattr(given.get("generation_config"), "to_dict") else {}
    settings = {**vars(saved), **{name: value for name, value in passed.items() if value is not None}, **given}
    names = [*_TUNING]
    if settings.get("cache_implementation") != "quantized":
        names.append("cache_implementation")
    # With draft tokens, sampling draws other random numbers.
    if settings.get("do_sample") is not True:
        names += _DRAFTING
    own = {name: value for name in names if name not in given and (value := getattr(saved, name, None)) is not None}
    return {**given, **{name: None for name, value in own.items() if settings[name] == value}}


def find_refused_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """The unsupported ones among `settings`, each with the reason."""

    def is_set(name: str) -> bool:
        value = settings.get(name)
        is_neutral = isinstance(value, str | Real) and (not value or value in _SAME_AS_UNSET.get(name, ()))
        return value is not None and not is_neutral

    return {name: reason for reason, names in _UNSUPPORTED.items() for name in names if is_set(name)}


def _unknown_setting(name: str, known: Iterable[str]) -> Error:
    if name in _PROMPTS:
        return Error(f"There is no {name}=. Pass it as the first argument, with no name.")
    offered = [each for each in known if not each.startswith("_")]
    if difflib.get_close_matches(name, offered):
        return unknown("generation setting", name, offered)
    return Error(f"Unknown generation setting {name!r}. Use those of transformers' generate, such as max_new_tokens.")


def _refuse_unsupported(settings: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
    for name, reason in find_refused_settings(settings).items():
        remedy = "Leave it out" if name in chosen else f"The model's generation_config sets it; pass {name}=None"
        raise Error(f"The setting {name} is not supported: {reason}. {remedy}.")


def _check_tokens(saved: Any, chosen: Mapping[str, Any], vocab_size: int) -> None:
    """A model's own config may name special tokens that it never produces, so those pass."""
    is_id = partial(is_whole, least=0, most=vocab_size - 1)
    own = [each for name in _TOKEN_SETTINGS for each in _flattened(getattr(saved, name, None))]
    for name in _TOKEN_SETTINGS:
        if wrong := [each for each in _flattened(chosen.get(name)) if not is_id(each) and each not in own]:
            raise Error(f"{name} holds {wrong[0]!r}, which is no id of the vocabulary (0 to {vocab_size - 1}).")


def _flattened(value: Any) -> Iterator[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        for each in value:
            yield from _flattened(each)
    elif value is not None:
        yield value
