"""The values that each generation setting can take."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from nbtools.base.errors import Error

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
