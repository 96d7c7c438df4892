"""The settings of `generate`, as both kinds of single file read them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nbtools.base.errors import Error
from nbtools.runtime.in_graph_search import NEEDS_THE_HOST
from nbtools.surgery.parameters import in_words, refusal

Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
# One id stands for a list of it.
Ids = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], BeforeValidator(lambda ids: np.ravel(ids).tolist())]

# With transformers' defaults, of which nobody needs to be told that they do nothing.
_FOR_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "seed": None}
_FOR_BEAMS = {"length_penalty": 1.0, "early_stopping": False}

OUTSIDE_THE_SEARCH = (*NEEDS_THE_HOST, "condition_on_prev_tokens", "cache_implementation")
"""Settings that `generate` applies around or between the steps. A surgery takes them only to switch them off."""


class Keywords(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    surgery: ClassVar[str]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From those of `given` that are its own. `None` means the default."""
        own = {name: _plain(given[name]) for name in cls.model_fields if given.get(name) is not None}
        try:
            return cls(**own)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            accepted = in_words(cls.model_json_schema()["properties"][name])
            raise refusal(cls.surgery, name, own[name], accepted, error) from error

    @classmethod
    def in_force(cls, given: Mapping[str, Any]) -> Self:
        """Like transformers, it ignores the settings of sampling while that is off, whatever their values."""
        ignored = () if given.get("do_sample") else _FOR_SAMPLING
        return cls.of({name: value for name, value in given.items() if name not in ignored})

    def for_generate(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """transformers refuses a penalty of 2 where it takes 2.0."""
        reals = {name for name, value in self if isinstance(value, float)}
        return {name: float(each) if name in reals and type(each) is int else each for name, each in chosen.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def without_idle(chosen: Mapping[str, Any], samples: bool, has_beams: bool) -> tuple[dict[str, Any], list[str]]:
    """The user's settings less those that a file of this form cannot use, and a note on each of these."""
    idle = {**({} if samples else _FOR_SAMPLING), **({} if has_beams else _FOR_BEAMS)}
    return {name: value for name, value in chosen.items() if name not in idle}, list(_notes(chosen, idle))


def _notes(chosen: Mapping[str, Any], idle: Mapping[str, Any]) -> Iterator[str]:
    for name in (name for name, default in idle.items() if chosen.get(name) not in (None, default)):
        need = "do_sample=True" if name in _FOR_SAMPLING else "num_beams above 1"
        yield f"{name}={chosen[name]!r:.80} has no effect without {need}. Pass that too, or leave it out."


def check_tokens(chosen: Mapping[str, Any], vocab_size: int) -> None:
    """`chosen` are the user's own, since a model's config may name tokens that the model lacks."""
    for name in (name for name in chosen if name.endswith(("_token_id", "suppress_tokens", "_words_ids"))):
        if wrong := [each for each in listed(chosen[name]) if not 0 <= each < vocab_size]:
            raise Error(f"{name} holds {wrong[0]}, which is no id of the vocabulary (0 to {vocab_size - 1}).")


def listed(ids: Any) -> list[int]:
    return [] if ids is None else list(np.ravel(ids).tolist())


def start_token(*choices: int | None) -> int:
    """The first that is set."""
    for token in choices:
        if token is not None and token >= 0:
            return token
    raise Error("This model names no token for its decoder to start from. Pass decoder_start_token_id=.")


def refuse_outside_settings(surgery: str, saved: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
    """`saved` is the model's generation config, and `chosen` are the user's settings."""
    for name in OUTSIDE_THE_SEARCH:
        value = chosen.get(name, saved.get(name))
        if value is None or value is False or (isinstance(value, list) and not value):
            continue
        # Every other kind of KV cache holds the same numbers as the file's own.
        if name == "cache_implementation" and name not in chosen and value != "quantized":
            continue
        remedy = switching_off(name, name not in chosen)
        raise Error(f"{surgery} cannot honour {name}. {remedy}, or generate without a single file.")


def switching_off(name: str, is_the_models: bool) -> str:
    """The advice on a setting that a file cannot honour."""
    return f"The model's generation_config sets it; pass {name}=None" if is_the_models else "Leave it out"
