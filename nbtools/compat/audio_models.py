"""The private names of transformers that the audio models rely on."""

from __future__ import annotations

from typing import Any

PRENET_DROPOUT = "_consistent_dropout"
"""The method of a speech decoder's prenet that applies dropout at inference too."""


class GenerateLengthHook:
    """A mixin for a `GenerationMixin` subclass that validates its own inputs and wants to check the final length."""

    def check_max_length(self, generation_config: Any, rows: int) -> None:
        """Called once `generate` has resolved `generation_config.max_length`, before its first step."""
        raise NotImplementedError

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """Skip transformers' check of the keywords."""

    def _prepare_generated_length(self, **arguments: Any) -> Any:
        generation_config = super()._prepare_generated_length(**arguments)  # type: ignore[misc]
        self.check_max_length(generation_config, len(arguments["inputs_tensor"]))
        return generation_config


def count_qwen2_audio_frames(encoder: Any, lengths: Any) -> tuple[Any, Any]:
    """From the frames of each recording, count those that the encoder's attention sees, and those that it returns."""
    heard, kept = encoder._get_feat_extract_output_lengths(lengths)
    return heard, kept
