"""A transformers model with no weights, whose forward pass runs the graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from nbtools.base import progress
from nbtools.bundle.bundle import TextFacts
from nbtools.runtime.decoding import Decoding
from nbtools.runtime.engine import Engine


class HostCache(Cache):
    """As much of a transformers cache as `generate` asks for."""

    is_compileable = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(layers=[])
        self.decoding = Decoding(engine)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.decoding.length

    def reorder_cache(self, rows: Any) -> None:
        self.decoding.reorder(rows.numpy())


class Host(PreTrainedModel, GenerationMixin):
    config_class = PreTrainedConfig
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, engine: Engine, facts: TextFacts, generation_config: Any) -> None:
        config = PreTrainedConfig(vocab_size=facts.vocab_size, max_position_embeddings=facts.declared_positions)
        super().__init__(config)
        self.generation_config = generation_config
        self._engine = engine

    def _prepare_cache_for_generation(self, generation_config: Any, model_kwargs: dict[str, Any], *_: Any) -> None:
        if generation_config.use_cache:
            model_kwargs["cache"] = HostCache(self._engine)

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: HostCache | None = None,
        use_cache: bool = True,
        **_: Any,
    ) -> Any:
        cache = HostCache(self._engine) if cache is None else cache
        tokens, past = input_ids.numpy(), cache.get_seq_length()
        progress.report(f"token {past + tokens.shape[1]}")
        total = past + tokens.shape[1]
        # `generate` drops a mask that is all ones.
        mask = np.ones((len(tokens), total), np.int64) if attention_mask is None else attention_mask.numpy()
        positions = np.arange(past, total) if position_ids is None else position_ids.numpy()
        logits = cache.decoding.step(tokens, mask, np.broadcast_to(positions, tokens.shape))
        return CausalLMOutputWithPast(logits=torch.from_numpy(logits), cache=cache if use_cache else None)
