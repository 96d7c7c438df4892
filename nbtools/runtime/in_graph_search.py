"""Call a single file, whose graph runs a whole generation. Each surgery that builds one registers how to call it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base.registry import Registry
from nbtools.bundle.bundle import MODEL
from nbtools.runtime.engine import Engine

# Each of transformers' settings that can change the tokens of a search, with the value at which it does not.
_NEUTRAL: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "num_beam_groups": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "diversity_penalty": 0,
    **dict.fromkeys(("renormalize_logits", "remove_invalid_values", "token_healing", "low_memory", "use_mtp"), False),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids", "prompt_lookup_num_tokens")),
    "assistant_early_exit": None,
}
_NEUTRAL_WITH_BEAMS = {"length_penalty": 1, "early_stopping": False}
_NEUTRAL_WITH_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "typical_p"), 1),
    **dict.fromkeys(("top_k", "min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    "top_h": None,
}

NEEDS_THE_HOST = (
    *("streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "stop_strings", "max_time"),
    *("negative_prompt_ids", "output_logits", "return_timestamps", "return_token_timestamps"),
    *("logprob_threshold", "no_speech_threshold", "compression_ratio_threshold"),
)
"""Settings that need Python code between two decode steps, which a single file cannot run."""

SEARCH_SETTINGS = (*_NEUTRAL, *_NEUTRAL_WITH_BEAMS, *_NEUTRAL_WITH_SAMPLING)


@dataclass(frozen=True)
class SearchCall:
    """The inputs of one generation. Its ids, masks, lengths and ranges have been checked."""

    source: np.ndarray | None
    """The encoder input, if the model has an encoder."""
    source_mask: np.ndarray | None
    prompt: np.ndarray
    """All that the decoder starts from, including any start token or forced prefix."""
    prompt_mask: np.ndarray
    max_new_tokens: int
    seed: int
    settings: Mapping[str, Any]
    """Every setting in force, under transformers' names and with its defaults. None of them is `None`."""


@dataclass(frozen=True)
class SearchOutput:
    """What the search returns, with the fields of the result of `GenerationMixin.generate`."""

    sequences: np.ndarray
    sequences_scores: np.ndarray | None = None
    scores: np.ndarray | tuple[np.ndarray, ...] | None = None
    """For each step, (rows, vocabulary)."""
    beam_indices: np.ndarray | None = None


Run = Callable[[Engine, SearchCall], SearchOutput]


@dataclass(frozen=True)
class SingleFileCaller:
    """How to call the single files of one surgery."""

    run: Run
    keywords: tuple[str, ...]
    """What `generate` takes for such a file beyond transformers' own keywords. They arrive among the settings."""


CALLERS: Registry[SingleFileCaller] = Registry("single-file form")


def register_caller(surgery: str, keywords: tuple[str, ...] = ()) -> Callable[[Run], Run]:
    """Register the function that calls the graphs which `surgery` builds."""

    def register(run: Run) -> Run:
        CALLERS[surgery] = SingleFileCaller(run, keywords)
        return run

    return register


def get_active_search(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that make a search differ from plain greedy search."""
    neutral = {
        **_NEUTRAL,
        **(_NEUTRAL_WITH_BEAMS if (settings.get("num_beams") or 1) > 1 else {}),
        **(_NEUTRAL_WITH_SAMPLING if settings.get("do_sample") else {}),
    }
    return {name: settings[name] for name, value in neutral.items() if not _is_neutral(settings.get(name), value)}


def _is_neutral(value: Any, neutral: Any) -> bool:
    if isinstance(value, list | tuple | dict | np.ndarray):
        return len(value) == 0
    return value is None or bool(value == neutral)


def run_file(engine: Engine, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run the single file's graph, which does the whole generation in one call."""
    return engine.runner(MODEL).run(feeds)
