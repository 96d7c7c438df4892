"""The private methods and fields of transformers' `generate` that nbtools relies on, behind public hooks.

Each override here runs once per `generate` call, never once per token.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from transformers import Cache, GenerationConfig, GenerationMixin, StoppingCriteriaList, StopStringCriteria

# What `generate` passes to a search besides the model's own inputs.
_SEARCH_ARGUMENTS = ("logits_processor", "stopping_criteria", "generation_config", "streamer", "synced_gpus")


class GenerationHooks(GenerationMixin):
    """A `GenerationMixin` whose KV cache, encoder pass, prefill and search can be replaced through public methods."""

    def create_cache(self, config: GenerationConfig) -> Cache | None:
        """Create the KV cache of one call, or return `None` for no cache. `config.max_length` is final by now."""
        return None

    def prepare_encoder(self, encoder_input: torch.Tensor, model_kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Return the decoder's keywords without running the encoder, or `None` to let transformers run it."""
        return None

    def prefill_context(self, model_kwargs: Mapping[str, Any]) -> AbstractContextManager[None]:
        """Return a context that is held while the prompt runs, which may take several chunks."""
        return nullcontext()

    def run_search(self, input_ids: torch.Tensor, call: dict[str, Any]) -> Any:
        """Run the whole search and return the output of `generate`, or return `None` to use transformers' loop.

        `call` holds the prepared `generation_config`, `logits_processor` and `stopping_criteria`, a `streamer` if
        there is one, and the model's keywords. `input_ids` already has a row for each beam or returned sequence.
        """
        return None

    def run_prefill(self, input_ids: torch.Tensor, call: Mapping[str, Any]) -> torch.Tensor:
        """Run the prompt as transformers' loop would, and return the logits. The arguments are `run_search`'s."""
        model_kwargs = {name: value for name, value in call.items() if name not in _SEARCH_ARGUMENTS}
        return self._prefill(input_ids, call["generation_config"], model_kwargs).logits

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """Skip transformers' check, since nbtools has validated the call, and with better messages."""

    def _extract_generation_mode_kwargs(self, custom_generate: Any, *args: Any) -> Any:
        """Hide `custom_generate`, with which transformers would drop the tokenizer that stop strings need."""
        return super()._extract_generation_mode_kwargs(None, *args)

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, encoder_input: torch.Tensor, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if (prepared := self.prepare_encoder(encoder_input, model_kwargs)) is not None:
            return prepared
        return super()._maybe_prepare_encoder_kwargs_for_generation(encoder_input, model_kwargs, *args, **kwargs)

    def _prepare_cache_for_generation(self, config: GenerationConfig, model_kwargs: dict[str, Any], *_: Any) -> None:
        if (cache := self.create_cache(config)) is not None:
            model_kwargs["cache"] = cache

    def _get_stopping_criteria(
        self, generation_config: GenerationConfig, stopping_criteria: Any, tokenizer: Any = None
    ) -> Any:
        """Reuse the criterion for stop strings. To build one, transformers sorts the whole vocabulary in each call."""
        strings, given = generation_config.stop_strings, list(stopping_criteria or ())
        if strings and tokenizer is not None and StopStringCriteria not in map(type, given):
            strings = (strings,) if isinstance(strings, str) else tuple(strings)
            given.append(_build_stop_string_criterion(tokenizer, len(tokenizer.get_added_vocab()), strings))
            generation_config = copy.copy(generation_config)
            generation_config.stop_strings = None
        return super()._get_stopping_criteria(generation_config, StoppingCriteriaList(given), tokenizer)

    def _prefill(self, input_ids: torch.Tensor, config: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        with self.prefill_context(model_kwargs):
            return super()._prefill(input_ids, config, model_kwargs, *args, **kwargs)

    def _sample(self, input_ids: torch.Tensor, **call: Any) -> Any:
        output = self.run_search(input_ids, call)
        return super()._sample(input_ids, **call) if output is None else output

    def _beam_search(self, input_ids: torch.Tensor, **call: Any) -> Any:
        output = self.run_search(input_ids, call)
        return super()._beam_search(input_ids, **call) if output is None else output


@lru_cache(maxsize=4)
def _build_stop_string_criterion(tokenizer: Any, added_tokens: int, strings: tuple[str, ...]) -> StopStringCriteria:
    """`added_tokens` is only a part of the key, since a tokenizer may gain tokens between two calls."""
    return StopStringCriteria(tokenizer, list(strings))


class SpeechGenerationHooks:
    """Hooks into a speech model's `generate`, which calls the ordinary one once for each window of audio.

    It has to come before that model's own generation mixin among the bases.
    """

    prefix_tokens: list[list[int]]
    """For each recording of the latest call, the tokens that the decoder started from. The output omits them."""

    def _retrieve_init_tokens(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        tokens = super()._retrieve_init_tokens(*args, **kwargs)  # type: ignore[misc]
        self.prefix_tokens = tokens.tolist()
        return tokens

    def _prepare_generated_length(self, generation_config: GenerationConfig, **lengths: Any) -> GenerationConfig:
        """Mark the outer loop's default lengths as defaults, or transformers would warn once for each window."""
        for end in ("min", "max"):
            lengths[f"has_default_{end}_length"] |= getattr(generation_config, f"{end}_new_tokens") is not None
        return super()._prepare_generated_length(generation_config, **lengths)  # type: ignore[misc]


def prepare_position_ids(model: GenerationMixin, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return the position ids that `generate` starts from. With multimodal RoPE they are (axis, batch, sequence)."""
    positions: torch.Tensor = model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
    return positions


def get_eos_token_ids(config: GenerationConfig) -> list[int]:
    """Return the end tokens of a config that `generate` has prepared."""
    return [] if config._eos_token_tensor is None else list(config._eos_token_tensor.tolist())


def get_pad_token_id(config: GenerationConfig) -> int:
    """Return the pad token of a config that `generate` has prepared. It has one whenever it has an end token."""
    return int(config._pad_token_tensor)
