"""The settings that the loop honours. Any other that would change a token is refused by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nbtools.base.errors import Error, unknown
from nbtools.runtime.searching import NEEDS_THE_HOST, SEARCH_SETTINGS, active

MOST_ROWS = 256
UNSET = -1

_Whole = Annotated[int, Field(ge=0, lt=2**63)]
_Rows = Annotated[int, Field(ge=1, le=MOST_ROWS)]
_Positive = Annotated[float, Field(gt=0)]
_Tokens = Annotated[list[_Whole], BeforeValidator(lambda ids: np.ravel(ids).tolist())]

_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p")
_CHANGE_NO_TOKEN = ("use_cache", "return_dict_in_generate")
_TOKEN_SETTINGS = ("suppress_tokens", "begin_suppress_tokens")


class Settings(BaseModel):
    """Each default is the value at which the setting does nothing."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    max_new_tokens: Annotated[_Whole, Field(ge=1)] = 20
    min_length: _Whole = 0
    min_new_tokens: _Whole = UNSET
    repetition_penalty: _Positive = 1.0
    no_repeat_ngram_size: _Whole = 0
    eos_token_id: _Tokens = []
    pad_token_id: int = UNSET
    bos_token_id: _Whole = UNSET
    decoder_start_token_id: _Whole = UNSET
    suppress_tokens: _Tokens = []
    begin_suppress_tokens: _Tokens = []
    forced_bos_token_id: _Whole = UNSET
    forced_eos_token_id: _Tokens = []
    num_return_sequences: _Rows = 1
    output_scores: bool = False
    num_beams: _Rows = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: _Positive = 1.0
    top_k: _Whole = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: _Whole = UNSET


def settings_of(in_force: Mapping[str, Any], chosen: Mapping[str, Any] | None = None) -> Settings:
    """`chosen` are those that did not come from the model's `generation_config`, if that is known."""
    unused = () if in_force.get("do_sample") else _ONLY_FOR_SAMPLING
    try:
        settings = Settings(
            **{name: each for name, each in in_force.items() if each is not None and name not in unused}
        )
    except ValidationError as error:
        name, problem = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        raise Error(f"generation_loop cannot take {name}={in_force[name]!r}. {problem}.") from error
    host = {name: in_force[name] for name in NEEDS_THE_HOST if in_force.get(name) not in (None, False, [])}
    for name in {**active(in_force), **host}:
        if name not in Settings.model_fields:
            own = chosen is not None and name not in chosen
            remedy = f"The model's generation_config sets it; pass {name}=None" if own else f"Pass {name}=None"
            raise Error(f"generation_loop cannot honour {name}. {remedy}, or generate without a single file.")
    return settings


def checked(saved: Mapping[str, Any], chosen: Mapping[str, Any], vocab_size: int) -> Settings:
    """What is in force once the user's settings lie over the model's, and those over transformers' defaults."""
    if chosen.get("max_length") is not None:
        raise Error("generation_loop cannot honour max_length: the file counts new tokens. Pass max_new_tokens.")
    known = {*Settings.model_fields, *SEARCH_SETTINGS, *NEEDS_THE_HOST, *_CHANGE_NO_TOKEN, "max_length"}
    if stray := [name for name in chosen if name not in known]:
        raise unknown("generation_loop setting", stray[0], Settings.model_fields)
    settings = settings_of({"top_k": 50, **saved, **chosen}, chosen)
    for name in (name for name in chosen if name.endswith("_token_id") or name in _TOKEN_SETTINGS):
        if wrong := [each for each in _listed(chosen[name]) if not 0 <= each < vocab_size]:
            raise Error(f"{name} holds {wrong[0]}, which is no id of the vocabulary (0 to {vocab_size - 1}).")
    _check_together(settings)
    return settings


def _check_together(settings: Settings) -> None:
    returned, beams = settings.num_return_sequences, settings.num_beams
    if returned > beams and (beams > 1 or not settings.do_sample):
        raise Error(f"num_return_sequences={returned} needs as many beams, or sampling. Raise num_beams from {beams}.")
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if (tokens := set(_listed(getattr(settings, name)))) and tokens <= set(settings.suppress_tokens):
            raise Error(f"{name} forces what suppress_tokens rules out, which leaves no token. Change one of them.")


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else list(np.ravel(ids).tolist())
