"""transformers models with no weights, whose forward pass runs the graphs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from nbtools.base import progress
from nbtools.bundle.specs import EncoderInputSpec, TextSpec
from nbtools.generation.search.mixin import SearchMixin
from nbtools.runtime.decoder import ArraysByPort, Decoder, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import get_capacity


class AdapterCache(Cache):
    """As much of a transformers cache as `generate` asks for."""

    is_compileable = False

    def __init__(self, engine: Engine, **hints: Any) -> None:
        super().__init__(layers=[])
        self.decoding = Decoder(engine, for_search=True, **hints)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.decoding.length

    def reorder_cache(self, rows: Any) -> None:
        self.decoding.reorder(rows.numpy())

    def step(self, *tensors: Any) -> Any:
        progress.report(f"token {self.decoding.length + tensors[0].shape[1]}")
        return torch.from_numpy(self.decoding.step(*to_numpy(tensors)))


class GenerationAdapter(PreTrainedModel, SearchMixin, GenerationMixin):
    config_class = PreTrainedConfig
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, engine: Engine, config: Any, generation_config: Any) -> None:
        super().__init__(config)
        self.generation_config = generation_config
        self.engine = engine

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with one_torch_thread():
            return super().generate(*args, **kwargs)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """The request has been checked, and with better messages."""

    def _extract_generation_mode_kwargs(self, custom_generate: Any, *others: Any) -> Any:
        """With a loop other than its own, as in `generate_many`, transformers drops the tokenizer of stop strings."""
        return super()._extract_generation_mode_kwargs(None, *others)

    def _prepare_cache_for_generation(self, generation_config: Any, model_kwargs: dict[str, Any], *_: Any) -> None:
        # Only here is the length final: transformers has added its defaults, and Whisper its prefix.
        longest = generation_config.max_length
        get_capacity(self.engine.bundle).check_length(longest, "The prompt with its new tokens")
        if generation_config.use_cache:
            copies = max(generation_config.num_beams, generation_config.num_return_sequences)
            model_kwargs["cache"] = AdapterCache(self.engine, copies=copies, expected=longest, last_only=True)


class DecoderAdapter(GenerationAdapter):
    def __init__(self, engine: Engine, spec: TextSpec, generation_config: Any) -> None:
        config = PreTrainedConfig(vocab_size=spec.vocab_size, max_position_embeddings=spec.declared_positions)
        super().__init__(engine, config, generation_config)
        self._counts_padding = spec.generate_positions == "count"

    def _prefill(self, input_ids: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        if (cache := model_kwargs.get("cache")) is not None:
            cache.decoding.may_rebuild = False
        outputs = super()._prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)
        if cache is not None:
            cache.decoding.may_rebuild = True
        return outputs

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: AdapterCache | None = None,
        use_cache: bool = True,
        **_: Any,
    ) -> Any:
        cache = AdapterCache(self.engine) if cache is None else cache
        logits = cache.step(input_ids, attention_mask, None if self._counts_padding else position_ids)
        return CausalLMOutputWithPast(logits=logits, cache=cache if use_cache else None)


class _Encoded(dict[str, Any]):
    """`generate` repeats each tensor in here for its beams, so the row numbers stand for all the encoder's arrays."""

    def __init__(self, context: ArraysByPort, rows: int) -> None:
        super().__init__(rows=torch.arange(rows))
        self._context = context

    def for_each_row(self) -> ArraysByPort:
        rows = self["rows"].numpy()
        return {port: array if len(array) == len(rows) else array[rows] for port, array in self._context.items()}


class _Encoder(torch.nn.Module):
    def __init__(self, engine: Engine, source: EncoderInputSpec) -> None:
        super().__init__()
        self._engine = engine
        self._source = source
        self._latest: tuple[Any, Any] = None, None

    def forward(self, attention_mask: Any = None, **inputs: Any) -> _Encoded:
        progress.report("encoding")
        source = inputs[self._source.name].numpy()
        mask: Any = to_numpy(attention_mask) if self._source.is_masked else None
        # Whisper asks twice for its first window, once to detect the language.
        if not (np.array_equal(self._latest[0], source) and np.array_equal(self._latest[1], mask)):
            self._latest, self._context = (source.copy(), mask), encode(self._engine, source, mask)
        return _Encoded(self._context, len(source))


class Seq2SeqAdapter(GenerationAdapter):
    def __init__(self, engine: Engine, source: EncoderInputSpec, config: Any, generation_config: Any) -> None:
        super().__init__(engine, config, generation_config)
        self.main_input_name = source.name
        self._encoder = _Encoder(engine, source)

    def get_encoder(self) -> _Encoder:
        return self._encoder

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        output = super().generate(*args, **kwargs)
        # Whisper's loop would take the cache apart row by row, and ours has no layers to take.
        return type(output)(**{**output, "cache": None}) if isinstance(output, dict) else output

    def forward(
        self,
        decoder_input_ids: Any,
        decoder_attention_mask: Any = None,
        attention_mask: Any = None,
        encoder_outputs: _Encoded | None = None,
        cache: AdapterCache | None = None,
        use_cache: bool = True,
        **inputs: Any,
    ) -> Any:
        cache = AdapterCache(self.engine) if cache is None else cache
        if not cache.decoding.context:
            encoded = encoder_outputs or self._encoder(attention_mask=attention_mask, **inputs)
            cache.decoding.context = encoded.for_each_row()
        return Seq2SeqLMOutput(
            logits=cache.step(decoder_input_ids, decoder_attention_mask, inputs.get("decoder_position_ids")),
            cache=cache if use_cache else None,
            decoder_attentions=(),
            cross_attentions=tuple(map(torch.from_numpy, cache.decoding.cross_attentions)),
        )


def to_numpy(value: Any) -> Any:
    """A tensor, a tuple of tensors, or `None`."""
    if isinstance(value, tuple):
        return tuple(map(to_numpy, value))
    return None if value is None else value.numpy()


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """After each small operation, PyTorch's other threads would spin on the cores that ONNX Runtime needs next."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
