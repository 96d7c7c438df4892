"""The settings that `generation_loop` supports. Any other that would change a token is refused by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from nbtools.base.errors import Error, unknown_name_error
from nbtools.data.generation_settings import DEFAULT_NEW_TOKENS, MAX_BEAMS, SAMPLING_DEFAULTS, SEARCH_SETTINGS
from nbtools.surgery.in_graph.settings import (
    OUTSIDE_THE_SEARCH,
    SurgerySettings,
    TokenIds,
    check_tokens,
    list_token_ids,
    refuse_outside_settings,
)

MOST_ROWS = MAX_BEAMS
"""The most beams or returned sequences for one prompt, which the saved file checks too."""
UNSET = -1
"""Stands for `None` in an integer input of the graph."""

_Int64 = Annotated[int, Field(ge=0, lt=2**63)]

_ACCEPTED_AND_IGNORED = ("use_cache", "return_dict_in_generate")


class LoopSettings(SurgerySettings):
    """The settings that the loop honours. Except for the length, each default is the value that does nothing."""

    surgery = "generation_loop"
    unsupported_message = "generation_loop cannot honour {name}. {remedy}, or generate without a single file."

    max_new_tokens: _Int64 = DEFAULT_NEW_TOKENS
    min_length: _Int64 = 0
    min_new_tokens: _Int64 = UNSET
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: _Int64 = 0
    eos_token_id: TokenIds = Field(default_factory=list)
    pad_token_id: int = UNSET
    bos_token_id: _Int64 = UNSET
    decoder_start_token_id: _Int64 = UNSET
    suppress_tokens: TokenIds = Field(default_factory=list)
    begin_suppress_tokens: TokenIds = Field(default_factory=list)
    forced_bos_token_id: _Int64 = UNSET
    forced_eos_token_id: TokenIds = Field(default_factory=list)
    num_return_sequences: int = 1
    output_scores: bool = False
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: _Int64 = 0
    top_p: float = 1.0
    seed: _Int64 = UNSET


def read_loop_settings(effective: Mapping[str, Any]) -> LoopSettings:
    """Validate the effective settings of one `generate` call on a file that holds the loop."""
    return LoopSettings.parse(effective, passed=None)


def validate_loop_settings(saved: Mapping[str, Any], passed: Mapping[str, Any], vocab_size: int) -> LoopSettings:
    """Merge the surgery's arguments over the model's generation config (`saved`), and validate the result."""
    if passed.get("max_length") is not None:
        raise Error("generation_loop cannot honour max_length: the file counts new tokens. Pass max_new_tokens.")
    known = {*LoopSettings.model_fields, *SEARCH_SETTINGS, *OUTSIDE_THE_SEARCH, *_ACCEPTED_AND_IGNORED, "max_length"}
    if unknown := [name for name in passed if name not in known]:
        raise unknown_name_error("generation_loop setting", unknown[0], LoopSettings.model_fields)
    refuse_outside_settings(LoopSettings.surgery, saved, passed)
    settings = LoopSettings.parse({**SAMPLING_DEFAULTS, **saved, **passed}, passed)
    check_tokens(passed, vocab_size)
    _validate_combination(settings)
    return settings


def _validate_combination(settings: LoopSettings) -> None:
    returned, beams = settings.num_return_sequences, settings.num_beams
    if returned > beams and (beams > 1 or not settings.do_sample):
        raise Error(f"num_return_sequences={returned} needs as many beams, or sampling. Raise num_beams from {beams}.")
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        forced = set(list_token_ids(getattr(settings, name)))
        if forced and forced <= set(settings.suppress_tokens):
            raise Error(f"{name} forces what suppress_tokens rules out, which leaves no token. Change one of them.")
