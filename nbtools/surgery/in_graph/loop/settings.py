"""The settings that the loop honours. Any other that would change a token is refused by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from nbtools.base.errors import Error, unknown_name_error
from nbtools.runtime.in_graph_search import SEARCH_SETTINGS, active
from nbtools.surgery.in_graph.settings import (
    OUTSIDE_THE_SEARCH,
    Ids,
    Keywords,
    Positive,
    Share,
    check_tokens,
    listed,
    refuse_outside_settings,
    switching_off,
)

MOST_ROWS = 256
UNSET = -1

_Whole = Annotated[int, Field(ge=0, lt=2**63)]
_Rows = Annotated[int, Field(ge=1, le=MOST_ROWS)]

_CHANGE_NO_TOKEN = ("use_cache", "return_dict_in_generate")


class Settings(Keywords):
    """Each default is the value at which the setting does nothing."""

    surgery = "generation_loop"

    max_new_tokens: Annotated[_Whole, Field(ge=1)] = 20
    min_length: _Whole = 0
    min_new_tokens: _Whole = UNSET
    repetition_penalty: Positive = 1.0
    no_repeat_ngram_size: _Whole = 0
    eos_token_id: Ids = Field(default_factory=list)
    pad_token_id: int = UNSET
    bos_token_id: _Whole = UNSET
    decoder_start_token_id: _Whole = UNSET
    suppress_tokens: Ids = Field(default_factory=list)
    begin_suppress_tokens: Ids = Field(default_factory=list)
    forced_bos_token_id: _Whole = UNSET
    forced_eos_token_id: Ids = Field(default_factory=list)
    num_return_sequences: _Rows = 1
    output_scores: bool = False
    num_beams: _Rows = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: Positive = 1.0
    top_k: _Whole = 0
    top_p: Share = 1.0
    seed: _Whole = UNSET


def settings_of(in_force: Mapping[str, Any], chosen: Mapping[str, Any] | None = None) -> Settings:
    """`chosen` are those that did not come from the model's `generation_config`, if that is known."""
    settings = Settings.in_force(in_force)
    for name in active(in_force):
        if name not in Settings.model_fields:
            remedy = switching_off(name, chosen is not None and name not in chosen)
            raise Error(f"generation_loop cannot honour {name}. {remedy}, or generate without a single file.")
    return settings


def checked(saved: Mapping[str, Any], chosen: Mapping[str, Any], vocab_size: int) -> Settings:
    """What is in force once the user's settings lie over the model's, and those over transformers' defaults."""
    if chosen.get("max_length") is not None:
        raise Error("generation_loop cannot honour max_length: the file counts new tokens. Pass max_new_tokens.")
    known = {*Settings.model_fields, *SEARCH_SETTINGS, *OUTSIDE_THE_SEARCH, *_CHANGE_NO_TOKEN, "max_length"}
    if stray := [name for name in chosen if name not in known]:
        raise unknown_name_error("generation_loop setting", stray[0], Settings.model_fields)
    refuse_outside_settings(Settings.surgery, saved, chosen)
    settings = settings_of({"top_k": 50, **saved, **chosen}, chosen)
    check_tokens(chosen, vocab_size)
    _check_together(settings)
    return settings


def _check_together(settings: Settings) -> None:
    returned, beams = settings.num_return_sequences, settings.num_beams
    if returned > beams and (beams > 1 or not settings.do_sample):
        raise Error(f"num_return_sequences={returned} needs as many beams, or sampling. Raise num_beams from {beams}.")
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if (tokens := set(listed(getattr(settings, name)))) and tokens <= set(settings.suppress_tokens):
            raise Error(f"{name} forces what suppress_tokens rules out, which leaves no token. Change one of them.")
