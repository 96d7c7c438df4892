"""The one definition of each generation setting, and the checks that every search back end shares.

`SETTINGS` gives each setting its valid values and the neutral value at which it does nothing. Each way of running a
search declares what it cannot honour in a `SearchBackend`, which refuses such a setting by name. Surgeries read this
module too, so it imports neither torch nor transformers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from nbtools.base.errors import Error

DEFAULT_NEW_TOKENS = 20
"""How many tokens transformers generates when no length is set."""

MAX_BEAMS = 256
"""The most beams, or returned sequences, for one prompt."""

SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
"""What transformers samples with when only `do_sample=True` is given."""


@dataclass(frozen=True)
class ValueRule:
    """The valid values of a setting: a test, and the words that complete "<name> must be ..."."""

    accepts: Callable[[Any], bool]
    description: str

    def or_list(self) -> ValueRule:
        """Extend the rule to lists of valid values."""
        return ValueRule(
            lambda value: self.accepts(value) or _is_list_of(value, self.accepts),
            f"{self.description}, or a list of such",
        )


def whole_number_rule(low: int, high: float = math.inf) -> ValueRule:
    """Build the rule for integers from `low` to `high`, both included. Booleans do not count."""
    span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
    return ValueRule(
        lambda value: isinstance(value, Integral) and type(value) is not bool and low <= int(value) <= high,
        f"a whole number {span}",
    )


def number_rule(is_in_range: Callable[[float], bool], description: str) -> ValueRule:
    """Build the rule for finite numbers that pass `is_in_range`."""
    return ValueRule(
        lambda value: isinstance(value, Real) and math.isfinite(value) and is_in_range(float(value)), description
    )


def _is_list_of(value: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(accepts, value))


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | tuple)


FLAG = ValueRule(lambda value: isinstance(value, int) and value in (0, 1), "True or False")
NUMBER = number_rule(lambda _: True, "a number")
_POSITIVE = number_rule(lambda value: value > 0, "a number above 0")
_PROBABILITY = number_rule(lambda value: 0 <= value <= 1, "a number from 0 to 1")
_TEMPERATURE = number_rule(lambda value: value > 0, "a number above 0 (for no randomness, pass do_sample=False)")
_SECONDS = number_rule(lambda value: value >= 0, "a number of seconds")
_COUNT = whole_number_rule(0)
_INTEGER = ValueRule(lambda value: isinstance(value, Integral), "a whole number")
_BOOLEAN = ValueRule(lambda value: isinstance(value, bool), "True or False")
_EARLY_STOPPING = ValueRule(lambda value: FLAG.accepts(value) or str(value) == "never", "True, False or 'never'")
_IDS = ValueRule(_is_scalar, "an id").or_list()
_ONE_ID = ValueRule(lambda value: _is_scalar(value) or len(value) == 1, "one id")
_TEXTS = ValueRule(lambda value: isinstance(value, str), "a text").or_list()
_CALLABLES = ValueRule(lambda value: _is_list_of(value, callable), "a list of callables")
_DECAY = ValueRule(
    lambda value: _is_list_of(value, NUMBER.accepts) and len(value) == 2, "a pair of the start and the factor"
)
_STREAMER = ValueRule(lambda value: hasattr(value, "put"), "a streamer, such as transformers.TextStreamer(s.processor)")
_TOKENIZER = ValueRule(lambda value: hasattr(value, "decode"), "a tokenizer")
_WATERMARK = ValueRule(lambda value: isinstance(value, dict) or hasattr(value, "validate"), "a WatermarkingConfig")


@dataclass(frozen=True)
class GenerationSetting:
    """One keyword of transformers' `generate`.

    Attributes:
        name: The keyword.
        rule: Its valid values, or `None` if transformers is left to check them.
        neutral: The value at which it does nothing. `None` always does nothing.
        mode: The only kind of search that reads it, if there is one.
        rule_without_sampling: For a sampling setting, the looser rule that applies while `do_sample` is off.
        changes_tokens: Whether it makes a search choose other tokens than plain greedy search.
        needs_python: Whether it acts between decode steps, where a search inside a graph cannot call Python.
        holds_token_ids: Whether its value has to consist of ids of the vocabulary.
        unsupported: Why no search over exported graphs can honour it.
    """

    name: str
    rule: ValueRule | None = None
    neutral: Any = None
    mode: Literal["sampling", "beams"] | None = None
    rule_without_sampling: ValueRule | None = None
    changes_tokens: bool = False
    needs_python: bool = False
    holds_token_ids: bool = False
    unsupported: str | None = None

    def is_active(self, settings: Mapping[str, Any]) -> bool:
        """Tell whether this setting has an effect on the search that `settings` describe."""
        if self.mode == "sampling" and not settings.get("do_sample"):
            return False
        if self.mode == "beams" and (settings.get("num_beams") or 1) <= 1:
            return False
        value = settings.get(self.name)
        # An empty collection asks for nothing, but a callback may be an empty list that it fills later.
        if isinstance(value, list | tuple | dict | np.ndarray) and not self.needs_python:
            return len(value) > 0
        return value is not None and not bool(value == self.neutral)


def define_settings(names: str, rule: ValueRule | None = None, **traits: Any) -> list[GenerationSetting]:
    """Define one setting for each of the space-separated `names`, all with the same rule and traits."""
    return [GenerationSetting(name, rule, **traits) for name in names.split()]


def _define_search(names: str, rule: ValueRule | None = None, **traits: Any) -> list[GenerationSetting]:
    return define_settings(names, rule, changes_tokens=True, **traits)


def _define_sampling(names: str, rule: ValueRule, neutral: Any, idle: ValueRule = NUMBER) -> list[GenerationSetting]:
    return _define_search(names, rule, neutral=neutral, mode="sampling", rule_without_sampling=idle)


_SPECULATIVE = "that kind of speculative decoding needs the PyTorch model"
# `s.generate` takes these out of its call before the settings are checked.
_ONLY_IN_GENERATE = "only generate() of a model that writes text decodes speculatively"
_REMOVED = "that search is no longer part of transformers"

_DEFINITIONS = [
    # Lengths and special tokens
    *define_settings("max_new_tokens max_length prefill_chunk_size", whole_number_rule(1)),
    *define_settings("eos_token_id decoder_start_token_id", _IDS, holds_token_ids=True),
    *define_settings("pad_token_id", _ONE_ID, holds_token_ids=True),
    *define_settings("bos_token_id", holds_token_ids=True),
    # The kind of search
    *_define_search("do_sample", _BOOLEAN, neutral=False),
    *_define_search("num_beams num_return_sequences", whole_number_rule(1, MAX_BEAMS), neutral=1),
    # Logits processors
    *_define_search("min_length min_new_tokens no_repeat_ngram_size encoder_no_repeat_ngram_size", _COUNT, neutral=0),
    *_define_search("repetition_penalty encoder_repetition_penalty", _POSITIVE, neutral=1),
    *_define_search("guidance_scale", NUMBER, neutral=1),
    *_define_search("renormalize_logits remove_invalid_values", FLAG, neutral=False),
    *_define_search("forced_bos_token_id forced_eos_token_id", holds_token_ids=True),
    *_define_search("suppress_tokens begin_suppress_tokens bad_words_ids", holds_token_ids=True),
    *_define_search("sequence_bias"),
    *_define_search("exponential_decay_length_penalty", _DECAY),
    *_define_search("watermarking_config", _WATERMARK),
    # Beam search and sampling
    *_define_search("length_penalty", NUMBER, neutral=1, mode="beams"),
    *_define_search("early_stopping", _EARLY_STOPPING, neutral=False, mode="beams"),
    *_define_sampling("temperature", _TEMPERATURE, neutral=1),
    *_define_sampling("top_k", _COUNT, neutral=0, idle=_INTEGER),
    *_define_sampling("top_p typical_p", _PROBABILITY, neutral=1),
    *_define_sampling("min_p epsilon_cutoff eta_cutoff", _PROBABILITY, neutral=0),
    *_define_sampling("top_h", _PROBABILITY, neutral=None),
    # What is kept and returned
    *define_settings("use_cache", FLAG),
    *define_settings("output_scores return_dict_in_generate", FLAG, neutral=False),
    *define_settings("output_logits", FLAG, neutral=False, needs_python=True),
    # Callbacks, and stopping criteria that look at more than token ids
    *define_settings("streamer", _STREAMER, needs_python=True),
    *define_settings("logits_processor stopping_criteria", _CALLABLES, needs_python=True),
    *define_settings("prefix_allowed_tokens_fn", ValueRule(callable, "a function"), needs_python=True),
    *define_settings("stop_strings", _TEXTS, needs_python=True),
    *define_settings("max_time", _SECONDS, needs_python=True),
    *define_settings("negative_prompt_ids", needs_python=True, holds_token_ids=True),
    *define_settings("tokenizer", _TOKENIZER),
    # Timestamps and fallback in speech recognition. The generator of a model that takes them gives their rules.
    *define_settings("return_timestamps return_token_timestamps", neutral=False, needs_python=True),
    *define_settings("logprob_threshold no_speech_threshold compression_ratio_threshold", needs_python=True),
    # What no back end supports
    *define_settings(
        "output_attentions output_hidden_states", neutral=False, unsupported="the graph has no such output"
    ),
    *define_settings("inputs_embeds token_type_ids encoder_outputs", unsupported="the graph has no such input"),
    *define_settings("position_ids decoder_position_ids", unsupported="positions are counted from the mask"),
    *define_settings(
        "cache past_key_values cache_implementation cache_config", unsupported="the graph keeps a KV cache of its own"
    ),
    *define_settings("assistant_model", unsupported=_ONLY_IN_GENERATE),
    *_define_search("prompt_lookup_num_tokens", unsupported=_ONLY_IN_GENERATE),
    *define_settings("assistant_tokenizer", unsupported="a draft model needs the same tokenizer"),
    *define_settings("is_assistant", unsupported=_SPECULATIVE),
    *_define_search("assistant_early_exit", unsupported=_SPECULATIVE),
    *_define_search("use_mtp", neutral=False, unsupported=_SPECULATIVE),
    *define_settings("custom_generate", unsupported=_REMOVED),
    *_define_search("penalty_alpha diversity_penalty", neutral=0, unsupported=_REMOVED),
    *_define_search("num_beam_groups", neutral=1, unsupported=_REMOVED),
    *_define_search("dola_layers constraints force_words_ids", unsupported=_REMOVED),
    *_define_search("low_memory", neutral=False, unsupported=_REMOVED),
    *define_settings(
        "compile_config continuous_batching_config max_cache_len synced_gpus", unsupported="it tunes how PyTorch runs"
    ),
    *_define_search("token_healing", neutral=False, unsupported="it changes the prompt after it was checked"),
]

SETTINGS = {setting.name: setting for setting in _DEFINITIONS}
SEARCH_SETTINGS = tuple(name for name, setting in SETTINGS.items() if setting.changes_tokens)
PYTHON_SETTINGS = tuple(name for name, setting in SETTINGS.items() if setting.needs_python)


def _is_active(name: str, settings: Mapping[str, Any]) -> bool:
    return SETTINGS[name].is_active(settings)


def is_switched_on(name: str, settings: Mapping[str, Any]) -> bool:
    """Tell whether a setting is anything but `None`, `False` or an empty list. A threshold of 0 counts as on."""
    value = settings.get(name)
    return not (value is None or value is False or (isinstance(value, list) and not value))


@dataclass(frozen=True)
class SearchBackend:
    """One way of running a search, and the settings that it cannot honour.

    Attributes:
        unsupported: The names of those settings, or a mapping from each name to the reason.
        message: The refusal, as a template with the fields `name`, `reason`, `neutral` and `remedy`.
        is_active: Whether the named setting asks for anything. By default, whether it is off its neutral value.
    """

    unsupported: Collection[str]
    message: str = "The setting {name} is not supported: {reason}. {remedy}."
    is_active: Callable[[str, Mapping[str, Any]], bool] = _is_active

    def find_unsupported(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """Find the active settings that this back end cannot honour, each with the reason if one is declared."""
        reasons = self.unsupported if isinstance(self.unsupported, Mapping) else dict.fromkeys(self.unsupported, "")
        return {name: reason for name, reason in reasons.items() if self.is_active(name, settings)}

    def refuse_unsupported(self, settings: Mapping[str, Any], passed: Collection[str] | None = None) -> None:
        """Raise an `Error` that names the first active setting that this back end cannot honour.

        `passed` names the settings that the caller gave, by default all of them. Any other comes from the model's
        `generation_config`, so the remedy is to pass it as `None`.
        """
        for name, reason in self.find_unsupported(settings).items():
            is_passed = passed is None or name in passed
            remedy = "Leave it out" if is_passed else f"The model's generation_config sets it; pass {name}=None"
            neutral = SETTINGS[name].neutral if name in SETTINGS else None
            raise Error(self.message.format(name=name, reason=reason, neutral=neutral, remedy=remedy))


def validate_values(settings: Mapping[str, Any], own: Iterable[GenerationSetting] = ()) -> None:
    """Refuse a value that breaks its setting's rule. The rules of `own`, a model's own settings, take precedence."""
    is_sampling = settings.get("do_sample") is True
    for name, setting in (SETTINGS | {each.name: each for each in own if each.rule}).items():
        rule = setting.rule if is_sampling else setting.rule_without_sampling or setting.rule
        if rule and name in settings and not rule.accepts(settings[name]):
            raise Error(f"{name} must be {rule.description}, not {settings[name]!r:.80}.")


def validate_token_ids(
    passed: Mapping[str, Any],
    vocab_size: int,
    saved: Mapping[str, Any] | None = None,
    own: Iterable[GenerationSetting] = (),
) -> None:
    """Refuse a token id in `passed` that lies outside the vocabulary.

    A model's generation config may name special tokens that the model never produces, so the ids in `saved` pass.
    """
    names = [setting.name for setting in (*SETTINGS.values(), *own) if setting.holds_token_ids]
    exempt = [token for name in names for token in _flatten((saved or {}).get(name))]
    in_vocabulary = whole_number_rule(0, vocab_size - 1)
    for name in names:
        for token in _flatten(passed.get(name)):
            if not in_vocabulary.accepts(token) and token not in exempt:
                raise Error(f"{name} holds {token!r}, which is no id of the vocabulary (0 to {vocab_size - 1}).")


def _flatten(value: Any) -> Iterator[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        for each in value:
            yield from _flatten(each)
    elif value is not None:
        yield value
