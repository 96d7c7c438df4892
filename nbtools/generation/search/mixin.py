"""Where transformers' `generate` hands over to the lean searches."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from nbtools.generation.search.beam_search import BeamSearch
from nbtools.generation.search.greedy import continued
from nbtools.generation.search.logits_processors import LogitsProcessors
from nbtools.generation.search.prompt_lookup import PromptLookup
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import supports_speculation

_NEED_THE_FULL_LOOP = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


class SearchMixin(GenerationMixin):
    engine: Engine

    def _sample(self, input_ids: Any, **call: Any) -> Any:
        config = call["generation_config"]
        if not _suits(call):
            return super()._sample(input_ids, **call)
        logits, rules = self._started(input_ids, call)
        padding = int(config._pad_token_tensor) if rules.end_tokens else None
        prompts, decoding = input_ids.numpy(), call["cache"].decoding
        if len(prompts) == 1 and not config.do_sample and supports_speculation(self.engine.bundle):
            decoding = PromptLookup(decoding, prompts[0], config.max_length)
        texts = continued(prompts, logits, partial(_advanced, decoding), rules, config.do_sample, padding)
        return _output(GenerateDecoderOnlyOutput, {"sequences": texts}, config)

    def _beam_search(self, input_ids: Any, **call: Any) -> Any:
        config = call["generation_config"]
        if config.do_sample or not _suits(call):
            # transformers reports the final scores only together with all the others.
            config.output_scores = config.output_scores or config.return_dict_in_generate
            return super()._beam_search(input_ids, **call)
        logits, rules = self._started(input_ids, call)
        found = BeamSearch(input_ids.numpy(), rules, config).run(logits, partial(_advanced, call["cache"].decoding))
        return _output(GenerateBeamDecoderOnlyOutput, found, config)

    def _started(self, input_ids: Any, call: Mapping[str, Any]) -> tuple[np.ndarray, LogitsProcessors]:
        own = ("logits_processor", "stopping_criteria", "generation_config", "streamer", "synced_gpus")
        inputs = {name: value for name, value in call.items() if name not in own}
        logits = self._prefill(input_ids, call["generation_config"], inputs).logits[:, -1].float().numpy()
        return logits, LogitsProcessors(call["logits_processor"], call["stopping_criteria"], logits.shape[1])


def _suits(call: Mapping[str, Any]) -> bool:
    mask = call.get("decoder_attention_mask")
    return (
        call.get("cache") is not None
        and call.get("streamer") is None
        and not any(getattr(call["generation_config"], name) for name in _NEED_THE_FULL_LOOP)
        and LogitsProcessors((), call["stopping_criteria"], 0).are_plain
        # Whisper counts positions from this mask, and the lean searches count on from the last one.
        and (mask is None or bool(mask[:, -1].all()))
    )


def _advanced(decoding: Any, tokens: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """The logits after `tokens`, which continue `rows`."""
    if rows is not None:
        decoding.reorder(rows)
    return np.asarray(decoding.advance(tokens[:, None])[:, -1], np.float32)


def _output(kind: type, arrays: Mapping[str, np.ndarray], config: Any) -> Any:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return kind(**tensors) if config.return_dict_in_generate else tensors["sequences"]
