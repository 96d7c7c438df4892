"""Reads the model's saved `generation_config` without importing transformers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import TextSpec

# These change no token. `check_use_cache` handles the one exception.
_IGNORED_SETTINGS = ("transformers_version", "output_attentions", "output_hidden_states", "use_cache")
# What transformers generates when the settings name no length.
_DEFAULT_NEW_TOKENS = 20


def read_json_asset(bundle: Bundle, name: str) -> dict[str, Any]:
    with explain_errors(f"{name} cannot be read", "Export or save the model again."):
        return dict(json.loads(bundle.assets[name]))


def read_generation_config(bundle: Bundle) -> dict[str, Any]:
    """Read the settings of the model's `generation_config` that are set and can change a token."""
    return {
        name: value
        for name, value in read_json_asset(bundle, "generation_config.json").items()
        if value is not None and name not in _IGNORED_SETTINGS and not name.startswith("_")
    }


def is_cache_enabled(bundle: Bundle, user_settings: Mapping[str, Any]) -> bool:
    """Tell whether transformers would use a KV cache. The user's settings override the model's."""
    return {**read_json_asset(bundle, "generation_config.json"), **user_settings}.get("use_cache") is not False


def check_use_cache(bundle: Bundle, user_settings: Mapping[str, Any]) -> None:
    """Refuse `use_cache=False` where it would change the tokens, since a single file always uses its KV cache.

    That is so only for a model whose RoPE frequencies depend on the length of the text.
    """
    threshold = bundle.text_spec.rope_changes_after
    if threshold and bundle.named(bundle.decoder, Role.PAST) and not is_cache_enabled(bundle, user_settings):
        raise Error(
            f"A single file cannot honour use_cache=False, which changes this model's tokens once a text passes "
            f"{threshold:,} of them. Pass use_cache=True, or generate without a single file."
        )


@dataclass(frozen=True)
class LengthLimit:
    """A number of tokens, counted with the prompt (like `max_length`) or without it (like `max_new_tokens`)."""

    tokens: int
    includes_prompt: bool

    def total(self, prompt_length: int) -> int:
        return self.tokens if self.includes_prompt else prompt_length + self.tokens


def choose_default_length(
    settings: Mapping[str, Any], spec: TextSpec, prompt_length: int, max_length_includes_prompt: bool
) -> LengthLimit:
    """Choose the length that `generate` would with `settings`, for a decoder prompt of `prompt_length` tokens."""
    if settings.get("max_new_tokens") or not settings.get("max_length"):
        limit = LengthLimit(settings.get("max_new_tokens") or _DEFAULT_NEW_TOKENS, includes_prompt=False)
    else:
        limit = LengthLimit(settings["max_length"], max_length_includes_prompt)
    positions = spec.declared_positions if spec.has_position_table else None
    if positions and limit.total(prompt_length) > positions:
        return LengthLimit(positions, includes_prompt=True)
    return limit
