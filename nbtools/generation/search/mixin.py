"""The point at which transformers' `generate` hands a prepared call over to nbtools' own search."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from nbtools.compat.transformers_generation import GenerationHooks, get_pad_token_id
from nbtools.data.generation_settings import SearchBackend
from nbtools.generation.search.beam_search import NumpyBeamSearch
from nbtools.generation.search.greedy import run_greedy_or_sampling
from nbtools.generation.search.logits_processors import LogitsProcessors
from nbtools.generation.search.prompt_lookup import PromptLookup
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import supports_speculation

OWN_SEARCH = SearchBackend(("streamer", "output_scores", "output_logits", "output_attentions", "output_hidden_states"))
"""A call with one of these settings is not refused, but left to transformers' loop."""


class SearchMixin(GenerationHooks):
    """Makes an adapter use nbtools' own search for every call that it supports."""

    engine: Engine

    def run_search(self, input_ids: torch.Tensor, call: dict[str, Any]) -> Any:
        config = call["generation_config"]
        if not _is_supported(call):
            if config.num_beams > 1:
                # transformers reports the beams' final scores only together with those of every step.
                config.output_scores = config.output_scores or config.return_dict_in_generate
            return None
        logits = self.run_prefill(input_ids, call)[:, -1].float().numpy()
        processors = LogitsProcessors(call["logits_processor"], call["stopping_criteria"], logits.shape[1])
        prompts = input_ids.numpy()
        decoder = call["cache"].decoder
        if config.num_beams > 1:
            arrays = NumpyBeamSearch(prompts, processors, config).run(logits, partial(_decode_step, decoder))
            return _build_output(GenerateBeamDecoderOnlyOutput, arrays, config)
        may_draft = len(prompts) == 1 and not config.do_sample and not self.engine.is_recording
        if may_draft and supports_speculation(self.engine.bundle):
            decoder = PromptLookup(decoder, prompts[0], config.max_length)
        pad_token = get_pad_token_id(config) if processors.end_tokens else None
        step = partial(_decode_step, decoder)
        sequences = run_greedy_or_sampling(prompts, logits, step, processors, config.do_sample, pad_token)
        return _build_output(GenerateDecoderOnlyOutput, {"sequences": sequences}, config)


def _is_supported(call: Mapping[str, Any]) -> bool:
    config = call["generation_config"]
    mask = call.get("decoder_attention_mask")
    return (
        call.get("cache") is not None
        and not (config.do_sample and config.num_beams > 1)
        and not OWN_SEARCH.find_unsupported({**vars(config), "streamer": call.get("streamer")})
        and LogitsProcessors((), call["stopping_criteria"], 0).stops_by_length_or_eos
        # A model may count positions from this mask, and these searches count on from the last position.
        and (mask is None or bool(mask[:, -1].all()))
    )


def _decode_step(decoder: Any, tokens: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Feed one token for each row to a `Decoder` or a `PromptLookup`, and return the next logits.

    In beam search, `rows` names the cache row that each token continues.
    """
    if rows is not None:
        decoder.reorder(rows)
    return np.asarray(decoder.advance(tokens[:, None])[:, -1], np.float32)


def _build_output(output_class: type, arrays: Mapping[str, np.ndarray], config: GenerationConfig) -> Any:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return output_class(**tensors) if config.return_dict_in_generate else tensors["sequences"]
