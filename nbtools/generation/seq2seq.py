"""The generator of an encoder-decoder that reads text or images."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.specs import TextSpec
from nbtools.data import inputs as checks
from nbtools.data.images import compute_image_features
from nbtools.generation.adapter import Seq2SeqAdapter
from nbtools.generation.configs import Configs
from nbtools.generation.generator import Generator
from nbtools.runtime.engine import Engine


class Seq2SeqGenerator(Generator):
    """Adds the encoder's input, and an optional prompt for the decoder, to `Generator`."""

    adapter_class: type[Seq2SeqAdapter] = Seq2SeqAdapter

    def __init__(self, spec: TextSpec, configs: Configs) -> None:
        super().__init__(spec, configs)
        assert spec.encoder_input is not None
        self.encoder_input = spec.encoder_input
        self.input_names = (spec.encoder_input.name, "attention_mask", "decoder_input_ids", "decoder_attention_mask")

    def adapter(self, engine: Engine) -> Seq2SeqAdapter:
        return self.adapter_class(
            engine, self.encoder_input, copy.deepcopy(self.configs.model), self.configs.generation
        )

    def _prepare_inputs(
        self, inputs: Any, tensors: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        arrays = self._prepare_encoder_inputs(inputs, tensors)
        prompt = tensors.get("decoder_input_ids")
        if prompt is not None:
            prompt = arrays["decoder_input_ids"] = checks.validate_token_id_array(
                "decoder_input_ids", prompt, self.spec.vocab_size
            )
            if len(prompt) != (rows := len(arrays[self.encoder_input.name])):
                raise Error(f"decoder_input_ids has {len(prompt)} rows for {rows} inputs. Give one row for each.")
        if "decoder_attention_mask" in tensors:
            if prompt is None:
                raise Error("decoder_attention_mask= goes with decoder_input_ids=. Pass both, or neither.")
            name = "decoder_attention_mask"
            arrays[name] = checks.validate_attention_mask(name, tensors[name], prompt.shape)
        has_start = prompt is not None and np.isin(prompt[:, 0], settings.get("decoder_start_token_id", [])).any()
        width = (0 if prompt is None else prompt.shape[1]) + (not has_start)
        self._check_length(width, width, settings)
        return arrays, prompt

    def _prepare_encoder_inputs(self, inputs: Any, tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Tokenize or preprocess `inputs` unless tensors were given, and validate the encoder's input and mask."""
        value = tensors.get(self.encoder_input.name)
        mask = tensors.get("attention_mask")
        if self.encoder_input.kind == "text":
            value, mask = self._tokenize(inputs, tensors, pad_left=False)
        elif value is None:
            features = compute_image_features(inputs, self._require_processor(), self.encoder_input.name)
            value, mask = features[self.encoder_input.name], features.get("attention_mask", mask)
        array, mask = checks.validate_encoder_input(self.encoder_input, value, mask)
        return {self.encoder_input.name: array, **({} if mask is None else {"attention_mask": mask})}

    def _require_processor(self) -> Any:
        processor = self.configs.processor
        if processor is None or processor is self.configs.tokenizer:
            raise Error(
                f"This model came with no {self.encoder_input.kind} processor. Pass {self.encoder_input.name}=, "
                "or export it with processor=."
            )
        return processor
