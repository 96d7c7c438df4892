"""Tell a text that has ended from one that was cut at the token limit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbtools.generation.settings import DEFAULT_NEW_TOKENS

_OTHER_STOPS = ("stop_strings", "stopping_criteria", "max_time")


def find_cut_rows(new: Sequence[Sequence[int]], prompt_width: int, settings: Mapping[str, Any]) -> list[bool]:
    """For each row of new tokens, up to and with its end token: whether it stopped at the limit."""
    limit = _new_token_limit(prompt_width, settings)
    return [_is_cut(row, limit, settings) for row in new]


def find_cut_transcripts(output: Any, settings: Mapping[str, Any]) -> list[bool]:
    """For each recording in what Whisper's `generate` returned: whether one of its windows lost words at the limit."""
    if "segments" not in output:
        return [_is_cut_window(row, settings) for row in output["sequences"].tolist()]
    return [any(_is_cut_segment(segment, settings) for segment in row) for row in output["segments"]]


def _new_token_limit(prompt_width: int, settings: Mapping[str, Any]) -> int:
    return int(
        settings.get("max_new_tokens") or settings.get("max_length", prompt_width + DEFAULT_NEW_TOKENS) - prompt_width
    )


def _is_cut(row: Sequence[int], limit: int, settings: Mapping[str, Any]) -> bool:
    is_full = len(row) >= limit
    if np.isin(row[-1:], settings.get("eos_token_id", [])).any():
        # BART and Marian put an end token in the last place, whether or not the text was done.
        return is_full and bool(np.isin(row[-1], settings.get("forced_eos_token_id", [])))
    if any(settings.get(name) for name in _OTHER_STOPS):
        return is_full and row[-1] != settings.get("pad_token_id")
    return True


def _is_cut_window(tokens: Sequence[int], settings: Mapping[str, Any]) -> bool:
    """`tokens` start with the window's prompt, whose length Whisper does not report."""
    is_padded = tokens[-1] == settings.get("pad_token_id")
    return not is_padded and _is_cut(tokens, _new_token_limit(0, settings), settings)


def _is_cut_segment(segment: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Whisper drops an unfinished segment after a pair of timestamps and decodes it again, so that loses nothing."""
    if "result" not in segment:
        return False
    result = segment["result"]
    tokens = (result["sequences"] if isinstance(result, Mapping) else result).tolist()
    ends_in_pair = min(tokens[-2:]) > settings.get("no_timestamps_token_id", np.inf)
    return segment["idxs"][1] == len(tokens) and not ends_in_pair and _is_cut_window(tokens, settings)
