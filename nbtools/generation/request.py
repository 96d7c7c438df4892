"""One call of `generate`, checked, in a form that the ONNX model and the PyTorch model both take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbtools.base.errors import Error
from nbtools.bundle.bundle import TextFacts
from nbtools.generation.configs import Configs
from nbtools.generation.prompts import is_text, tokenized
from nbtools.generation.settings import effective_settings
from nbtools.runtime import inputs as checks

# What transformers generates when no length is set.
_DEFAULT_NEW_TOKENS = 20


@dataclass(frozen=True)
class Request:
    input_ids: np.ndarray
    attention_mask: np.ndarray
    given: Mapping[str, Any]
    """The caller's settings, to pass on."""
    settings: Mapping[str, Any]
    """All that is in force, the model's own settings included."""

    @property
    def uses_beams(self) -> bool:
        return bool(self.settings.get("num_beams", 1) > 1)

    @property
    def end_tokens(self) -> list[int]:
        return list(np.ravel(self.settings.get("eos_token_id", [])))

    def arguments(self, **more: Any) -> dict[str, Any]:
        """For transformers' `generate`. Beam search reports its final scores only along with all the others."""
        return {
            **self.given,
            "input_ids": torch.tensor(self.input_ids),
            "attention_mask": torch.tensor(self.attention_mask),
            "return_dict_in_generate": True,
            **({"output_scores": True} if self.uses_beams else {}),
            **more,
        }


def request_for(inputs: Any, keywords: Mapping[str, Any], facts: TextFacts, configs: Configs) -> Request:
    if isinstance(inputs, Mapping):
        inputs, keywords = None, {**inputs, **keywords}
    given = {name: value.item() if isinstance(value, np.generic) else value for name, value in keywords.items()}
    ids, mask = given.pop("input_ids", None), given.pop("attention_mask", None)
    if (inputs is None) == (ids is None):
        raise Error("Give one prompt: a text, a list of texts, chat messages, or input_ids=.")
    settings = effective_settings(configs.generation, given, facts.vocab_size)
    if is_text(inputs):
        if mask is not None:
            raise Error("attention_mask= goes with input_ids=. For text it is made for you, so leave it out.")
        inputs, mask = tokenized(inputs, configs.tokenizer)
    ids = checks.token_ids("input_ids", ids if inputs is None else inputs, facts.vocab_size)
    mask = checks.attention_mask("attention_mask", _mask_by_padding(ids, settings) if mask is None else mask, ids.shape)
    _check_length(facts, mask, settings)
    return Request(ids, mask, {**_implied(settings, configs), **given}, settings)


def _mask_by_padding(ids: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray | None:
    """transformers' rule: the pad token marks padding, unless it also ends a text."""
    padding = settings.get("pad_token_id")
    return None if padding is None or padding in np.ravel(settings.get("eos_token_id", [])) else ids != int(padding)


def _implied(settings: Mapping[str, Any], configs: Configs) -> dict[str, Any]:
    """What transformers would ask for, or assume with a warning."""
    implied = {}
    if "stop_strings" in settings and "tokenizer" not in settings:
        implied["tokenizer"] = configs.tokenizer
    ends = np.ravel(settings.get("eos_token_id", []))
    if ends.size and "pad_token_id" not in settings and "generation_config" not in settings:
        implied["pad_token_id"] = int(ends[0])
    return implied


def _check_length(facts: TextFacts, mask: np.ndarray, settings: Mapping[str, Any]) -> None:
    width, longest = mask.shape[1], int(mask.sum(axis=1).max())
    if "max_new_tokens" in settings:
        new = settings["max_new_tokens"]
    elif "max_length" in settings:
        new = settings["max_length"] - width
        if new < 1:
            raise Error(f"The prompt has {width} tokens, and max_length is {width + new}. Pass max_new_tokens instead.")
    else:
        new = max(1, min(_DEFAULT_NEW_TOKENS, (facts.declared_positions or width + _DEFAULT_NEW_TOKENS) - width))
    # The last new token is never fed back, so it needs no position.
    asked = f"A prompt of {longest} tokens with {new} new ones"
    checks.check_length(facts, longest + new - 1, asked, "Shorten the prompt, or lower max_new_tokens.")
