"""The length that `generate` would choose, for the code that runs a saved file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbtools.bundle.specs import TextSpec

# transformers' own, when the settings name no length.
_DEFAULT_NEW_TOKENS = 20


@dataclass(frozen=True)
class LengthLimit:
    tokens: int
    includes_prompt: bool

    def total(self, prompt_length: int) -> int:
        return self.tokens if self.includes_prompt else prompt_length + self.tokens


def default_length(settings: Mapping[str, Any], spec: TextSpec, prompt_length: int) -> LengthLimit:
    """`settings` are the surgery's over the model's, and `prompt_length` is that of the decoder's prompt."""
    if settings.get("max_new_tokens") or not settings.get("max_length"):
        limit = LengthLimit(settings.get("max_new_tokens") or _DEFAULT_NEW_TOKENS, includes_prompt=False)
    else:
        # Whisper does not count its prompt against max_length.
        is_whisper = (
            spec.encoder_input is not None and spec.encoder_input.kind == "audio" and not spec.encoder_input.is_masked
        )
        limit = LengthLimit(settings["max_length"], includes_prompt=not is_whisper)
    positions = spec.declared_positions if spec.has_position_table else None
    return LengthLimit(positions, True) if positions and limit.total(prompt_length) > positions else limit
