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
from nbtools.generation.search.drafters import Drafter
from nbtools.generation.search.greedy import GreedyOrSampling
from nbtools.generation.search.logits_processors import LogitsProcessors
from nbtools.generation.search.prompt_lookup import PromptLookup
from nbtools.generation.search.speculative import SpeculationRequest, SpeculativeDecoder
from nbtools.runtime.decoder import Decoder
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import suits_prompt_lookup

OWN_SEARCH = SearchBackend(("output_scores", "output_logits", "output_attentions", "output_hidden_states"))
"""A call with one of these settings is not refused, but left to transformers' loop unless it asks for draft tokens."""


class SearchMixin(GenerationHooks):
    """Makes an adapter use nbtools' own search for every call that it supports."""

    engine: Engine
    speculation: SpeculationRequest | None = None
    """Set for a call that asks for speculative decoding."""

    def run_search(self, input_ids: torch.Tensor, call: dict[str, Any]) -> Any:
        config = call["generation_config"]
        if self.speculation is None and not _is_supported(call):
            if config.num_beams > 1:
                # transformers reports the beams' final scores only together with those of every step.
                config.output_scores = config.output_scores or config.return_dict_in_generate
            return None
        logits = self.run_prefill(input_ids, call)[:, -1].float().numpy()
        processors = LogitsProcessors(call["logits_processor"], call["stopping_criteria"], logits.shape[1])
        prompts = input_ids.numpy()
        decoder = call["cache"].decoder
        if config.num_beams > 1:
            arrays = NumpyBeamSearch(prompts, processors, config).run(logits, partial(_step_beams, decoder))
            return _build_output(GenerateBeamDecoderOnlyOutput, arrays, config)
        has_end_token = any(hasattr(each, "eos_token_id") for each in call["stopping_criteria"])
        pad_token = get_pad_token_id(config) if has_end_token else None
        kept = [name for name in ("scores", "logits") if getattr(config, f"output_{name}")]
        search = GreedyOrSampling(
            processors, config.do_sample, pad_token, call.get("streamer"), dict.fromkeys(kept, ())
        )
        drafter = self._create_drafter(decoder, processors, config)
        speculative = SpeculativeDecoder(decoder, drafter, config.max_length)
        sequences, ends = search.run(prompts, logits, speculative)
        if self.speculation:
            self.speculation.rows += speculative.list_rows(sequences, prompts.shape[1], ends)
        return _build_output(GenerateDecoderOnlyOutput, {"sequences": sequences}, config, **search.kept)

    def _create_drafter(
        self, decoder: Decoder, processors: LogitsProcessors, config: GenerationConfig
    ) -> Drafter | None:
        """Create the drafter that the call asks for, or else prompt lookup where that costs almost nothing."""
        if self.speculation:
            return self.speculation.create_drafter(decoder, processors, config.max_length, config.do_sample)
        may_draft = len(decoder.mask) == 1 and not config.do_sample and not self.engine.is_recording
        return PromptLookup() if may_draft and suits_prompt_lookup(self.engine.bundle) else None


def _is_supported(call: Mapping[str, Any]) -> bool:
    config = call["generation_config"]
    mask = call.get("decoder_attention_mask")
    return (
        call.get("cache") is not None
        and not (config.do_sample and config.num_beams > 1)
        and not OWN_SEARCH.find_unsupported(vars(config))
        and (config.num_beams == 1 or LogitsProcessors((), call["stopping_criteria"], 0).stops_by_length_or_eos)
        # A model may count positions from this mask, and these searches count on from the last position.
        and (mask is None or bool(mask[:, -1].all()))
    )


def _step_beams(decoder: Decoder, tokens: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Feed one token for each beam, and return the next logits. `rows` names the cache row that each continues."""
    if rows is not None:
        decoder.reorder(rows)
    return np.asarray(decoder.advance(tokens[:, None])[:, -1], np.float32)


def _build_output(output_class: type, arrays: Mapping[str, np.ndarray], config: GenerationConfig, **steps: Any) -> Any:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return output_class(**tensors, **steps) if config.return_dict_in_generate else tensors["sequences"]
