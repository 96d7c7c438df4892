"""A MusicGen with no weights, whose three models run the graphs."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import MusicgenForCausalLM, MusicgenForConditionalGeneration, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from nbtools.base import progress
from nbtools.generation.host import to_numpy
from nbtools.runtime.engine import Engine
from nbtools.runtime.feeding import Arrays
from nbtools.runtime.sound import CODEC, Steps, check_cache, check_positions, encode, facts_of, run_part


class _Delays:
    """As much of the decoder as `generate` asks for."""

    build_delay_pattern_mask = MusicgenForCausalLM.build_delay_pattern_mask
    apply_delay_pattern_mask = staticmethod(MusicgenForCausalLM.apply_delay_pattern_mask)

    def __init__(self, config: Any) -> None:
        self.config, self.num_codebooks = config, config.num_codebooks


class _Encoder(torch.nn.Module):
    """Its states are row numbers from 1, so the zeros that guidance adds to them mark the rows with no text."""

    main_input_name = "input_ids"

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    def forward(self, input_ids: Any, attention_mask: Any, **_: Any) -> Any:
        progress.report("encoding")
        self._context = encode(self._engine, input_ids.numpy(), attention_mask.numpy())[0]
        return BaseModelOutput(last_hidden_state=torch.arange(len(input_ids)) + 1)

    def context_of(self, rows: np.ndarray) -> Arrays:
        """No text has keys and values of zero. It gets a full mask, since some kernels make NaN of an empty one."""
        return {
            name: np.concatenate([np.full_like(array[:1], name == "attention_mask"), array])[rows]
            for name, array in self._context.items()
        }


class MusicHost(MusicgenForConditionalGeneration):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, engine: Engine, config: Any, generation_config: Any) -> None:
        PreTrainedModel.__init__(self, config)
        self.generation_config = generation_config
        self.text_encoder, self.decoder = _Encoder(engine), _Delays(config.decoder)
        self.audio_encoder = SimpleNamespace(decode=self._decode)
        self._engine = engine

    def get_encoder(self, modality: str | None = None) -> _Encoder:
        return self.text_encoder

    def forward(
        self,
        decoder_input_ids: Any,
        encoder_outputs: Any,
        decoder_attention_mask: Any = None,
        cache: Steps | None = None,
        use_cache: bool = True,
        **_: Any,
    ) -> Any:
        steps = cache or Steps(self._engine, self.text_encoder.context_of(encoder_outputs[0].numpy()))
        count = decoder_input_ids.shape[1]
        progress.report(f"step {steps.length + count}")
        codes = decoder_input_ids.numpy().reshape(-1, self.decoder.num_codebooks, count)
        logits = steps.step(count, to_numpy(decoder_attention_mask), input_codes=codes)["logits"]
        return Seq2SeqLMOutput(logits=torch.from_numpy(logits).flatten(0, 1), cache=steps if use_cache else None)

    def _decode(self, codes: Any, **_: Any) -> Any:
        progress.report("decoding the audio")
        values = run_part(self._engine, CODEC, audio_codes=codes[0].numpy())["audio_values"]
        return SimpleNamespace(audio_values=torch.from_numpy(values))

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """The call has been checked, and with better messages."""

    def _prepare_generated_length(self, **known: Any) -> Any:
        settings = super()._prepare_generated_length(**known)
        # The last new token is never fed back, so it needs no position.
        check_positions(facts_of(self._engine)[0], settings.max_length - 1, "Lower max_new_tokens.")
        # Guidance runs each text a second time, without its words.
        rows = len(known["inputs_tensor"]) * (2 if (settings.guidance_scale or 1) > 1 else 1)
        check_cache(self._engine, rows, settings.max_length)
        return settings
