"""Generation adapters: transformers models with no weights, whose forward pass runs the ONNX graphs.

transformers' `generate` runs on an adapter as on any model, so it handles every setting as it does for PyTorch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import Cache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from nbtools.base import progress
from nbtools.bundle.specs import EncoderInputSpec, TextSpec
from nbtools.generation.search.mixin import SearchMixin
from nbtools.runtime.decoder import ArraysByPort, Decoder, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import get_capacity


class AdapterCache(Cache):
    """The part of a transformers cache that `generate` uses. The KV cache itself lives in `decoder`."""

    is_compileable = False

    def __init__(self, engine: Engine, **decoder_options: Any) -> None:
        super().__init__(layers=[])
        self.decoder = Decoder(engine, for_search=True, **decoder_options)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.decoder.length

    def reorder_cache(self, rows: torch.Tensor) -> None:
        self.decoder.reorder(rows.numpy())

    def step(self, token_ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None) -> torch.Tensor:
        """Run the decoder on `token_ids`, add them to the KV cache, and return their logits."""
        progress.report(f"token {self.decoder.length + token_ids.shape[1]}")
        return torch.from_numpy(self.decoder.step(*to_numpy((token_ids, mask, positions))))


class GenerationAdapter(PreTrainedModel, SearchMixin, GenerationMixin):
    """The base of the adapters. A subclass supplies `forward`."""

    config_class = PreTrainedConfig
    device = torch.device("cpu")
    dtype = torch.float32

    single_file: Engine | None = None
    """Set when the search runs inside a graph. `engine` then holds the graphs within that one, and is never run."""
    context: ArraysByPort | None = None
    """What the decoder gets beside its tokens, if that is known before the search starts."""

    def __init__(self, engine: Engine, config: PreTrainedConfig, generation_config: GenerationConfig) -> None:
        super().__init__(config)
        self.generation_config = generation_config
        self.engine = engine

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with one_torch_thread():
            return super().generate(*args, **kwargs)

    def create_cache(self, config: GenerationConfig) -> AdapterCache | None:
        # Only here does the length include transformers' defaults, and any prefix that the model adds.
        get_capacity(self.engine.bundle).check_length(config.max_length, "The prompt with its new tokens")
        if not config.use_cache:
            return None
        copies = max(config.num_beams, config.num_return_sequences)
        return AdapterCache(
            self.engine, context=self.context, copies=copies, expected=config.max_length, last_only=True
        )


class DecoderAdapter(GenerationAdapter):
    """The adapter of a causal language model."""

    def __init__(self, engine: Engine, spec: TextSpec, generation_config: GenerationConfig) -> None:
        config = PreTrainedConfig(vocab_size=spec.vocab_size, max_position_embeddings=spec.declared_positions)
        super().__init__(engine, config, generation_config)
        self._counts_padding = spec.generate_positions == "count"

    @contextmanager
    def prefill_context(self, model_kwargs: Mapping[str, Any]) -> Iterator[None]:
        """Keep the KV cache between the chunks of a prompt. A model rebuilds it only in a decode step."""
        cache = model_kwargs.get("cache")
        if cache is not None:
            cache.decoder.may_rebuild = False
        yield
        if cache is not None:
            cache.decoder.may_rebuild = True

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: AdapterCache | None = None,
        use_cache: bool = True,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        cache = AdapterCache(self.engine, context=self.context) if cache is None else cache
        logits = cache.step(input_ids, attention_mask, None if self._counts_padding else position_ids)
        return CausalLMOutputWithPast(logits=logits, cache=cache if use_cache else None)


class _EncoderOutputs(dict[str, Any]):
    """The encoder's arrays, which `generate` sees only as a tensor of row numbers that it repeats for its beams."""

    def __init__(self, arrays: ArraysByPort, rows: int) -> None:
        super().__init__(rows=torch.arange(rows))
        self._arrays = arrays

    def expand_rows(self) -> ArraysByPort:
        """Repeat the rows of each array as `generate` has repeated the row numbers."""
        rows = self["rows"].numpy()
        return {port: array if len(array) == len(rows) else array[rows] for port, array in self._arrays.items()}


class _EncoderAdapter(torch.nn.Module):
    """The module that `generate` takes for the encoder. It runs the encoder's graph."""

    def __init__(self, engine: Engine, spec: EncoderInputSpec) -> None:
        super().__init__()
        self._engine = engine
        self._spec = spec
        self._latest_inputs: tuple[Any, Any] = None, None

    def forward(self, attention_mask: torch.Tensor | None = None, **inputs: Any) -> _EncoderOutputs:
        progress.report("encoding")
        values = inputs[self._spec.name].numpy()
        mask: Any = to_numpy(attention_mask) if self._spec.is_masked else None
        # A model that detects the language first asks twice for the same input.
        if not (np.array_equal(self._latest_inputs[0], values) and np.array_equal(self._latest_inputs[1], mask)):
            self._latest_outputs = encode(self._engine, values, mask)
            self._latest_inputs = values.copy(), mask
        return _EncoderOutputs(self._latest_outputs, len(values))


class Seq2SeqAdapter(GenerationAdapter):
    """The adapter of an encoder-decoder."""

    def __init__(
        self, engine: Engine, spec: EncoderInputSpec, config: PreTrainedConfig, generation_config: GenerationConfig
    ) -> None:
        super().__init__(engine, config, generation_config)
        self.main_input_name = spec.name
        self._encoder = _EncoderAdapter(engine, spec)

    def get_encoder(self) -> _EncoderAdapter:
        return self._encoder

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        output = super().generate(*args, **kwargs)
        # A model's own outer loop would split the cache's layers by row, and an `AdapterCache` has no layers.
        return type(output)(**{**output, "cache": None}) if isinstance(output, dict) else output

    def forward(
        self,
        decoder_input_ids: torch.Tensor,
        decoder_attention_mask: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        encoder_outputs: _EncoderOutputs | None = None,
        cache: AdapterCache | None = None,
        use_cache: bool = True,
        **inputs: Any,
    ) -> Seq2SeqLMOutput:
        cache = AdapterCache(self.engine) if cache is None else cache
        if not cache.decoder.context:
            encoded = encoder_outputs or self._encoder(attention_mask=attention_mask, **inputs)
            cache.decoder.context = encoded.expand_rows()
        return Seq2SeqLMOutput(
            logits=cache.step(decoder_input_ids, decoder_attention_mask, inputs.get("decoder_position_ids")),
            cache=cache if use_cache else None,
            decoder_attentions=(),
            cross_attentions=tuple(map(torch.from_numpy, cache.decoder.cross_attentions)),
        )


def to_numpy(value: Any) -> Any:
    """Convert a tensor, or a tuple of tensors, to NumPy. `None` stays `None`."""
    if isinstance(value, tuple):
        return tuple(map(to_numpy, value))
    return None if value is None else value.numpy()


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Hold PyTorch to one thread. After each small operation its others would spin on ONNX Runtime's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
