"""The values that each generation setting can take.

Each generation setting is honoured, or refused by name before any work starts.
"""

from __future__ import annotations

import copy
import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import transformers

from nbtools.base.errors import Error, explain_errors, unknown_name_error

MOST_BEAMS = 256
"""Or returned sequences, for one prompt."""

Rule = tuple[Callable[[Any], bool], str]


def is_whole(value: Any, least: int, most: float = math.inf) -> bool:
    return isinstance(value, Integral) and type(value) is not bool and least <= int(value) <= most


def _whole(least: int, most: float = math.inf) -> Rule:
    wanted = f"a whole number of {least} or more" if most == math.inf else f"a whole number from {least} to {most}"
    return lambda value: is_whole(value, least, most), wanted


def _real(holds: Callable[[float], bool], wanted: str) -> Rule:
    return lambda value: isinstance(value, Real) and math.isfinite(value) and holds(float(value)), wanted


def _is_list(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(holds, value))


def _one_or_a_list(holds: Callable[[Any], bool], wanted: str) -> Rule:
    return lambda value: holds(value) or _is_list(value, holds), f"{wanted}, or a list of such"


def _is_single(value: Any) -> bool:
    return not isinstance(value, list | tuple)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


_FLAG: Rule = lambda value: isinstance(value, int) and value in (0, 1), "True or False"
_NUMBER, _POSITIVE = _real(lambda _: True, "a number"), _real(lambda value: value > 0, "a number above 0")
_NOT_NEGATIVE = _real(lambda value: value >= 0, "a number of 0 or more")

_RULES: dict[str, Rule] = {
    **dict.fromkeys(("max_new_tokens", "max_length", "prefill_chunk_size"), _whole(1)),
    **dict.fromkeys(("min_new_tokens", "min_length", "top_k"), _whole(0)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), _whole(0)),
    **dict.fromkeys(("num_beams", "num_return_sequences"), _whole(1, MOST_BEAMS)),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), _POSITIVE),
    **dict.fromkeys(("length_penalty", "guidance_scale"), _NUMBER),
    **dict.fromkeys(("eos_token_id", "decoder_start_token_id"), _one_or_a_list(_is_single, "an id")),
    **dict.fromkeys(("use_cache", "renormalize_logits", "remove_invalid_values"), _FLAG),
    **dict.fromkeys(("output_scores", "output_logits", "return_dict_in_generate"), _FLAG),
    **dict.fromkeys(
        ("logits_processor", "stopping_criteria"), (lambda value: _is_list(value, callable), "a list of callables")
    ),
    "do_sample": (lambda value: isinstance(value, bool), "True or False"),
    "early_stopping": (lambda value: _FLAG[0](value) or str(value) == "never", "True, False or 'never'"),
    "pad_token_id": (lambda value: _is_single(value) or len(value) == 1, "one id"),
    "max_time": _real(lambda value: value >= 0, "a number of seconds"),
    "stop_strings": _one_or_a_list(_is_text, "a text"),
    "exponential_decay_length_penalty": (
        lambda value: _is_list(value, _NUMBER[0]) and len(value) == 2,
        "a pair of the start and the factor",
    ),
    "prefix_allowed_tokens_fn": (callable, "a function"),
    "streamer": (lambda value: hasattr(value, "put"), "a streamer, such as transformers.TextStreamer(s.processor)"),
    "tokenizer": (lambda value: hasattr(value, "decode"), "a tokenizer"),
    "watermarking_config": (
        lambda value: isinstance(value, dict) or hasattr(value, "validate"),
        "a WatermarkingConfig",
    ),
}
_WHEN_SAMPLING: dict[str, Rule] = {
    "temperature": _real(lambda value: value > 0, "a number above 0 (for no randomness, pass do_sample=False)"),
    **dict.fromkeys(
        ("top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
        _real(lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    ),
}
_WHEN_NOT_SAMPLING: dict[str, Rule] = {
    **dict.fromkeys(_WHEN_SAMPLING, _NUMBER),
    "top_k": (lambda value: isinstance(value, Integral), "a whole number"),
}
_WHISPERS: dict[str, Rule] = {
    "temperature": _one_or_a_list(*_NOT_NEGATIVE),
    "language": _one_or_a_list(_is_text, "a name or code such as 'de'"),
    "task": (lambda value: str(value) in ("transcribe", "translate"), "'transcribe' or 'translate'"),
    **dict.fromkeys(("return_timestamps", "return_token_timestamps", "condition_on_prev_tokens"), _FLAG),
    **dict.fromkeys(("logprob_threshold", "no_speech_threshold", "compression_ratio_threshold"), _NUMBER),
}


def check_ranges(settings: Mapping[str, Any], is_whisper: bool) -> None:
    rules = _RULES | (_WHEN_SAMPLING if settings.get("do_sample") is True else _WHEN_NOT_SAMPLING)
    for name, (holds, wanted) in (rules | _WHISPERS if is_whisper else rules).items():
        if name in settings and not holds(settings[name]):
            raise Error(f"{name} must be {wanted}, not {settings[name]!r:.80}.")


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
    with explain_errors("These generation settings do not go together", "Change one of them."):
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
        return unknown_name_error("generation setting", name, offered)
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
