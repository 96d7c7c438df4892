"""The generator of a decoder whose prompts may hold images or audio."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from transformers import GenerationConfig

from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import TextSpec
from nbtools.compat.transformers_generation import prepare_position_ids
from nbtools.data.chats import MEDIA_KEYWORDS, has_media, process_prompts
from nbtools.data.inputs import cast_safely
from nbtools.data.media import Arrays, validate_media
from nbtools.generation.adapter import DecoderAdapter
from nbtools.generation.configs import Configs
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.runtime.decoder import EncoderState
from nbtools.runtime.engine import Engine
from nbtools.runtime.media import continue_positions, encode_media

_OTHER_MEDIA = ("pixel_values", "pixel_values_videos", "videos", "images", "audio", "input_features", "input_values")


class MultimodalGenerator(Generator):
    """Adds the encoder's inputs to `Generator`, and makes them from chats."""

    continuous_batching_obstacle = "a model that reads images or audio"

    def __init__(self, spec: TextSpec, configs: Configs) -> None:
        super().__init__(spec, configs)
        assert spec.media is not None
        self.media = spec.media
        self.input_names = (*Generator.input_names, *self.media.input_names, *self.media.token_type_inputs)

    def adapter(self, engine: Engine) -> MultimodalAdapter:
        return MultimodalAdapter(engine, self, self.configs.generation)

    def request(self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
        keywords = dict(keywords)
        kind = self.media.kind
        media = keywords.pop(MEDIA_KEYWORDS[kind], None)
        if media is not None or has_media(inputs, self.configs.processor):
            if clashing := [name for name in self.input_names if keywords.get(name) is not None]:
                raise Error(f"{clashing[0]}= is made from the prompt and its {kind} for you. Leave it out.")
            rate = keywords.pop("sampling_rate", None) if kind == "audio" else None
            inputs = process_prompts(inputs, media, self.configs.processor, kind, rate)
        return super().request(bundle, inputs, keywords)

    def validate_media_inputs(self, token_ids: np.ndarray, tensors: Mapping[str, Any]) -> Arrays:
        """Check the inputs beside the token ids and their mask."""
        arrays = validate_media(self.media, tensors)
        for name in (name for name in self.media.token_type_inputs if name in tensors):
            arrays[name] = cast_safely(name, tensors[name], np.int64)
            if arrays[name].shape != token_ids.shape:
                raise Error(f"{name} has the shape {arrays[name].shape}, and input_ids {token_ids.shape}. Match them.")
        return arrays

    def encode_media(self, engine: Engine, inputs: Mapping[str, np.ndarray]) -> EncoderState:
        state = EncoderState()
        has_axes = self.media.position_axes and self.media.values in inputs
        state.media = encode_media(engine, inputs, self._compute_positions(inputs) if has_axes else None)
        return state

    def list_reference_positions(self, inputs: Mapping[str, np.ndarray], length: int) -> Arrays:
        # `generate` counts on from the last column even if it is padding, and a single pass would skip that.
        if not (self.media.position_axes and self.media.values in inputs) or inputs["attention_mask"][:, -1].all():
            return {}
        return {"position_ids": np.moveaxis(continue_positions(self._compute_positions(inputs), 0, length), -1, 0)}

    def comparable(self, request: Request) -> Request:
        if self.media.values in request.inputs and request.settings.get("num_return_sequences", 1) > 1:
            raise Error(f"With {self.media.values}, only one sequence is compared. Leave num_return_sequences out.")
        if self.media.kind == "audio" and request.uses_beams and len(request.inputs.get(self.media.values, ())) > 1:
            rows_with_audio = (request.inputs["input_ids"] == self.media.token_id).any(axis=1).sum()
            if len(request.inputs[self.media.values]) > rows_with_audio:
                raise Error(
                    "transformers gives the beams of a prompt with several recordings the wrong ones, so it is no "
                    "reference there. Compare with num_beams=1."
                )
        return super().comparable(request)

    def _refuse_media(self, keywords: Mapping[str, Any]) -> None:
        if "image" in keywords and self.media.kind == "image":
            raise Error("Unknown setting 'image'. Write images=, also for a single one.")
        for name in _OTHER_MEDIA:
            if keywords.get(name) is not None and name not in self.input_names:
                raise Error(f"This export takes {self.media.values}, and has no graph for {name}. Leave that out.")

    def _prepare_inputs(
        self, inputs: Any, tensors: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        arrays, prompt = super()._prepare_inputs(inputs, tensors, settings)
        return {**arrays, **self.validate_media_inputs(arrays["input_ids"], tensors)}, prompt

    def _compute_positions(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Ask the model's own class, since each lays an image out along the axes of its RoPE in another way."""
        tensors = {name: torch.tensor(array) for name, array in inputs.items() if name != self.media.values}
        with explain_errors(f"The {self.media.kind} has no positions", "Pass the inputs as the processor made them."):
            positions = prepare_position_ids(self._weightless_model, tensors)
        return np.moveaxis(positions.numpy()[-self.media.position_axes :], 0, -1)

    @cached_property
    def _weightless_model(self) -> Any:
        config = copy.deepcopy(self.configs.model)
        with torch.device("meta"):
            return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)](config)


class MultimodalAdapter(DecoderAdapter):
    """Runs the encoder before the search, so that transformers sees only token ids."""

    def __init__(self, engine: Engine, generator: MultimodalGenerator, generation_config: GenerationConfig) -> None:
        super().__init__(engine, generator.spec, generation_config)
        self._generator = generator

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        names: Sequence[str] = [name for name in self._generator.input_names if name in kwargs]
        self.context = state = self._generator.encode_media(self.engine, {name: kwargs[name].numpy() for name in names})
        uses_cache = kwargs.get("use_cache", kwargs.get("generation_config", self.generation_config).use_cache)
        if state.media and uses_cache is False and "token_type_ids" in names:
            state.media = replace(state.media, repeats_last_type=True)
        rest = {name: value for name, value in kwargs.items() if name not in names or name in Generator.input_names}
        return super().generate(*args, **rest)
