"""How `generation_loop` and `generation_op` read and validate the settings of `generate`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nbtools.base.errors import Error
from nbtools.data.generation_settings import (
    PYTHON_SETTINGS,
    SAMPLING_DEFAULTS,
    SEARCH_SETTINGS,
    SETTINGS,
    SearchBackend,
    is_switched_on,
    validate_token_ids,
)
from nbtools.surgery.parameters import build_parameter_error, describe_schema


def list_token_ids(ids: Any) -> list[int]:
    """Flatten one id, several ids or `None` into a list."""
    return [] if ids is None else list(np.ravel(ids).tolist())


TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], BeforeValidator(list_token_ids)]

OUTSIDE_THE_SEARCH = (*PYTHON_SETTINGS, "condition_on_prev_tokens", "cache_implementation")
"""Settings that `generate` applies around or between the steps. A surgery takes them only to switch them off."""

# Each with its default, at which the user needs no note that it has no effect.
_SAMPLING_ONLY = {**SAMPLING_DEFAULTS, "seed": None}
_BEAMS_ONLY = {name: setting.neutral for name, setting in SETTINGS.items() if setting.mode == "beams"}


class SurgerySettings(BaseModel):
    """The base of a single-file surgery's settings. The fields of a subclass declare what its search supports.

    A field's valid range comes from the shared definition in `SETTINGS`. Its annotation adds only the type that the
    graph stores it in, and any narrower limit of this search.
    """

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    surgery: ClassVar[str]
    unsupported_message: ClassVar[str]
    """The `SearchBackend.message` for a setting that changes tokens and is not a field."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Validate the entries of `given` that are fields of this class. `None` means the default."""
        values = {name: _to_plain(given[name]) for name in cls.model_fields if given.get(name) is not None}
        for name, value in values.items():
            # `TokenIds` takes ids in any nesting, and `check_tokens` holds them to the vocabulary.
            rule = SETTINGS[name].rule if name in SETTINGS and not SETTINGS[name].holds_token_ids else None
            if rule and not rule.accepts(value):
                raise Error(f"{cls.surgery} cannot take {name}={value!r:.80}. Pass {rule.description}.")
        try:
            return cls(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            accepted = describe_schema(cls.model_json_schema()["properties"][name])
            raise build_parameter_error(cls.surgery, name, values[name], accepted, error) from error

    @classmethod
    def parse(cls, settings: Mapping[str, Any], passed: Collection[str] | None) -> Self:
        """Validate the effective `settings`, and refuse by name any that changes tokens and is not a field.

        `passed` names those that did not come from the model's `generation_config`, if that is known. As in
        transformers, sampling settings are ignored without `do_sample`, whatever their values.
        """
        ignored = () if settings.get("do_sample") else _SAMPLING_ONLY
        result = cls.of({name: value for name, value in settings.items() if name not in ignored})
        unsupported = [name for name in SEARCH_SETTINGS if name not in cls.model_fields]
        SearchBackend(unsupported, cls.unsupported_message).refuse_unsupported(settings, passed)
        return result

    def for_generate(self, passed: Mapping[str, Any]) -> dict[str, Any]:
        """Cast integers to floats where the field is one, since transformers refuses a penalty of 2 but takes 2.0."""
        floats = {name for name, value in self if isinstance(value, float)}
        return {name: float(each) if name in floats and type(each) is int else each for name, each in passed.items()}


def _to_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def drop_unused_settings(passed: Mapping[str, Any], samples: bool, has_beams: bool) -> tuple[dict[str, Any], list[str]]:
    """Drop the user's settings that this kind of search ignores. Returns the others, and a note on each dropped one."""
    ignored = {**({} if samples else _SAMPLING_ONLY), **({} if has_beams else _BEAMS_ONLY)}
    notes = []
    for name, default in ignored.items():
        if passed.get(name) not in (None, default):
            needed = "do_sample=True" if name in _SAMPLING_ONLY else "num_beams above 1"
            notes.append(f"{name}={passed[name]!r:.80} has no effect without {needed}. Pass that too, or leave it out.")
    return {name: value for name, value in passed.items() if name not in ignored}, notes


def check_tokens(passed: Mapping[str, Any], vocab_size: int) -> None:
    """Refuse a token id outside the vocabulary among the user's settings, other than those that are switched off."""
    validate_token_ids({name: value for name, value in passed.items() if name not in OUTSIDE_THE_SEARCH}, vocab_size)


def get_start_token(*candidates: int | None) -> int:
    """Return the first of `candidates` that is set, as the token from which the decoder starts."""
    for token in candidates:
        if token is not None and token >= 0:
            return token
    raise Error("This model names no token for its decoder to start from. Pass decoder_start_token_id=.")


def refuse_outside_settings(surgery: str, saved: Mapping[str, Any], passed: Mapping[str, Any]) -> None:
    """Refuse any of `OUTSIDE_THE_SEARCH` that the model's generation config (`saved`) or the user switches on."""
    # Every kind of KV cache but the quantized one holds the same numbers as the file's own.
    if saved.get("cache_implementation") != "quantized":
        saved = {**saved, "cache_implementation": None}
    message = surgery + " cannot honour {name}. {remedy}, or generate without a single file."
    SearchBackend(OUTSIDE_THE_SEARCH, message, is_switched_on).refuse_unsupported({**saved, **passed}, passed)
