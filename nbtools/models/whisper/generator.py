"""Whisper's own `generate`, with its language detection, timestamps and 30-second windows, over the graphs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data import inputs as checks
from nbtools.data.audio import recordings
from nbtools.generation.adapter import Seq2SeqAdapter
from nbtools.generation.request import Request
from nbtools.generation.result import Generation, Segment
from nbtools.generation.seq2seq import Seq2SeqGenerator
from nbtools.generation.stopping import find_cut_transcripts
from nbtools.models.whisper.alignment import FRAMES_PER_POSITION, alignment_of

_RATE = "sampling_rate"
_FEATURES = "input_features"


class WhisperAdapter(WhisperGenerationMixin, Seq2SeqAdapter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Whisper's loop reads the strides of the encoder's convolutions, and sets an attention flag.
        strides = {"conv1": SimpleNamespace(stride=(1,)), "conv2": SimpleNamespace(stride=(FRAMES_PER_POSITION,))}
        self.model = SimpleNamespace(encoder=SimpleNamespace(**strides), config=SimpleNamespace())
        self.prefixes: list[list[int]] = []

    def prepare_inputs_for_generation(self, input_ids: Any, **kwargs: Any) -> Any:
        """Whisper pads the earlier text of a batch on the left, and counts positions from the mask."""
        if (mask := kwargs.get("decoder_attention_mask")) is not None:
            kwargs["decoder_position_ids"] = torch.from_numpy(checks.positions_from(mask.numpy()))
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def _prepare_generated_length(self, generation_config: Any, **lengths: Any) -> Any:
        """Whisper's loop passes its own defaults on as if they were chosen, which would bring a warning each window."""
        for end in ("min", "max"):
            lengths[f"has_default_{end}_length"] |= getattr(generation_config, f"{end}_new_tokens") is not None
        return super()._prepare_generated_length(generation_config, **lengths)

    def _retrieve_init_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """The detected language is in these tokens, which Whisper leaves out of its result."""
        tokens = super()._retrieve_init_tokens(*args, **kwargs)
        self.prefixes = tokens.tolist()
        return tokens


class WhisperGenerator(Seq2SeqGenerator):
    host_class = WhisperAdapter
    own_settings = tuple(inspect.signature(WhisperGenerationMixin.generate).parameters.keys() - {"self", "kwargs"})
    comparison_settings = {"force_unique_generate_call": True}
    dropped_in_parity = ("return_token_timestamps",)
    max_prefix_length = 4

    def request(self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
        given = dict(keywords)
        if given.get("return_token_timestamps") and not bundle.named(bundle.decoder, Role.CROSS_ATTENTION):
            raise Error(
                "Token timestamps are read from the cross-attention, which this graph does not output. "
                "Apply S.output_cross_attention() first."
            )
        rate = given.pop(_RATE, None)
        if inputs is not None and not (isinstance(inputs, Mapping) and _FEATURES in inputs):
            inputs = self._features(inputs, rate)
        elif rate is not None:
            raise Error(f"sampling_rate= goes with audio, and {_FEATURES} are made already. Leave it out.")
        if given.get("prompt_ids") is not None:
            given["prompt_ids"] = torch.tensor(_prompt_ids(given["prompt_ids"]))
        request = super().request(bundle, inputs, given)
        if request.inputs[_FEATURES].shape[2] <= self._window or "return_timestamps" in given:
            return request
        # Timestamps are how Whisper finds the start of its next window, and saved configs often switch them off.
        timed = {"return_timestamps": True}
        return replace(request, given={**request.given, **timed}, settings={**request.settings, **timed})

    def comparable(self, request: Request) -> Request:
        """Each 30-second window as a row of its own, decoded in one call and returned with its prefix."""
        features, window = request.inputs[_FEATURES], self._window
        count = -(-features.shape[2] // window)
        padded = np.pad(features, ((0, 0), (0, 0), (0, count * window - features.shape[2])), mode="edge")
        rows = np.concatenate([np.stack(np.split(each, count, axis=1)) for each in padded])
        inputs = {name: np.repeat(array, count, axis=0) for name, array in request.inputs.items() if "decoder" in name}
        inputs["attention_mask"] = np.ones_like(rows[:, 0], np.int64)
        given = {**request.given, "return_dict_in_generate": True, "force_unique_generate_call": True}
        return replace(super().comparable(request), inputs={_FEATURES: rows, **inputs}, given=given)

    def run(self, model: Any, request: Request, keep_scores: bool = False) -> Generation:
        """Unlike other models, Whisper returns other tokens when asked for a dict, so that choice stays the user's."""
        wants_scores = keep_scores or (request.uses_beams and request.given.get("return_dict_in_generate"))
        output = self._call(model, request, return_segments=True, **({"output_scores": True} if wants_scores else {}))
        result = self._result(output, output["sequences"].tolist(), request, keep_scores)
        languages = {token: name[2:-2] for name, token in request.settings.get("lang_to_id", {}).items()}
        found = [
            languages[token] for prefix in getattr(model, "prefixes", []) for token in prefix if token in languages
        ]
        result = replace(result, language=found or None, reached_limit=find_cut_transcripts(output, request.settings))
        if "segments" in output and request.settings.get("return_timestamps"):
            result = replace(result, segments=[list(map(self._segment, row)) for row in output["segments"]])
        if result.token_timestamps is not None:
            rows = range(len(result.sequences))
            result = replace(result, alignments=[alignment_of(output, row, request, self.configs) for row in rows])
        return result

    @property
    def _window(self) -> int:
        return int(self.configs.model.max_source_positions * FRAMES_PER_POSITION)

    def _features(self, inputs: Any, rate: Any) -> dict[str, Any]:
        extractor = getattr(self._processor(), "feature_extractor", self._processor())
        audio = recordings(inputs, rate, extractor.sampling_rate, padded_to=extractor.n_samples)
        # By default the extractor cuts everything after the first window off, without a word.
        padding = "longest" if max(map(len, audio)) > extractor.n_samples else "max_length"
        return dict(
            extractor(
                audio,
                sampling_rate=extractor.sampling_rate,
                padding=padding,
                truncation=False,
                return_attention_mask=True,
                return_tensors="np",
            )
        )

    def _source_arrays(self, inputs: Any, tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The encoder takes no mask. Whisper's loop reads from it where each recording ends."""
        features, _ = checks.source(self.source, tensors[_FEATURES], None)
        if features.ndim != 3 or features.shape[1] != (bins := self.configs.model.num_mel_bins):
            raise Error(f"{_FEATURES} has the shape {features.shape}. It needs (batch, {bins}, frames).")
        if features.shape[2] < self._window:
            raise Error(f"{_FEATURES} has {features.shape[2]} frames. Pad it to {self._window}, as the processor does.")
        if "attention_mask" not in tensors:
            return {_FEATURES: features}
        mask = checks.attention_mask("attention_mask", tensors["attention_mask"], features[:, 0].shape)
        return {_FEATURES: features, "attention_mask": mask}

    def _check_length(self, width: int, longest: int, settings: Mapping[str, Any]) -> None:
        """Whisper holds `max_length` to its position table by itself."""
        if "max_new_tokens" in settings:
            super()._check_length(width, longest, settings)

    def _segment(self, segment: Mapping[str, Any]) -> Segment:
        tokenizer = self.configs.tokenizer
        text = "" if tokenizer is None else tokenizer.decode(segment["tokens"], skip_special_tokens=True)
        return Segment(float(segment["start"]), float(segment["end"]), text)


def _prompt_ids(given: Any) -> np.ndarray:
    ids = checks.as_array("prompt_ids", given)
    if ids.dtype.kind not in "iu":
        raise Error(f"prompt_ids must be token ids, not {given!r:.40}. Use s.processor.get_prompt_ids(text).")
    return ids
