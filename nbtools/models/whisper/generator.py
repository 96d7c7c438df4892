"""Run Whisper's own `generate` on the graphs, with its language detection, timestamps and 30-second windows."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.compat.transformers_generation import SpeechGenerationHooks
from nbtools.data import inputs as checks
from nbtools.data.audio import load_recordings
from nbtools.data.generation_settings import FLAG, NUMBER, GenerationSetting, ValueRule, define_settings, number_rule
from nbtools.generation.adapter import Seq2SeqAdapter, to_numpy
from nbtools.generation.request import Request
from nbtools.generation.result import Generation, Segment
from nbtools.generation.seq2seq import Seq2SeqGenerator
from nbtools.models.whisper.alignment import FRAMES_PER_POSITION, build_alignment
from nbtools.surgery.in_graph.loop import calling
from nbtools.surgery.in_graph.search_op import running

_FEATURES = "input_features"
_LANGUAGE_DETECTORS = {"generation_loop": calling.detect_language, "generation_op": running.detect_language}

_ARGUMENTS = inspect.signature(WhisperGenerationMixin.generate).parameters.keys() - {"self", "kwargs"}
_SETTINGS = (
    *map(GenerationSetting, sorted(_ARGUMENTS)),
    # A list of temperatures is tried in turn, for a window that fails one of the thresholds.
    GenerationSetting("temperature", number_rule(lambda value: value >= 0, "a number of 0 or more").or_list()),
    GenerationSetting(
        "language", ValueRule(lambda value: isinstance(value, str), "a name or code such as 'de'").or_list()
    ),
    GenerationSetting(
        "task", ValueRule(lambda value: str(value) in ("transcribe", "translate"), "'transcribe' or 'translate'")
    ),
    GenerationSetting("prompt_ids", holds_token_ids=True),
    *define_settings("return_timestamps return_token_timestamps condition_on_prev_tokens", FLAG),
    *define_settings("logprob_threshold no_speech_threshold compression_ratio_threshold", NUMBER),
)


class WhisperAdapter(SpeechGenerationHooks, WhisperGenerationMixin, Seq2SeqAdapter):
    """An encoder-decoder adapter with Whisper's `generate`, which calls the ordinary one for each window."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Whisper's loop reads the strides of the encoder's convolutions, and sets an attention flag.
        strides = {"conv1": SimpleNamespace(stride=(1,)), "conv2": SimpleNamespace(stride=(FRAMES_PER_POSITION,))}
        self.model = SimpleNamespace(encoder=SimpleNamespace(**strides), config=SimpleNamespace())

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
        """Count positions from the mask as Whisper does, since it pads a batch's earlier text on the left."""
        if (mask := kwargs.get("decoder_attention_mask")) is not None:
            kwargs["decoder_position_ids"] = torch.from_numpy(checks.compute_position_ids(mask.numpy()))
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def detect_language(self, input_features: torch.Tensor, generation_config: GenerationConfig, **kwargs: Any) -> Any:
        """Detect each recording's language token. A single file does so itself, as it will once it is saved."""
        if self.single_file is None or (search := self.single_file.bundle.search) is None:
            return super().detect_language(input_features, generation_config=generation_config, **kwargs)
        detect = _LANGUAGE_DETECTORS[search.step.surgery]
        return detect(self.single_file, input_features.numpy(), generation_config.decoder_start_token_id)


class WhisperGenerator(Seq2SeqGenerator):
    """Adds audio input, Whisper's own settings, and its languages, segments and timestamps to the result."""

    adapter_class = WhisperAdapter
    own_settings = _SETTINGS
    # Without it, Whisper may move through one window in many small strides, each a search of its own.
    comparison_settings = MappingProxyType({"force_unique_generate_call": True})
    # Asking PyTorch's Whisper for these switches the user's model to eager attention for good.
    dropped_in_parity = ("return_token_timestamps",)
    # The start, language, task and no-timestamps tokens.
    max_prefix_length = 4
    continuous_batching_obstacle = "Whisper's loop over languages and windows"

    def request(self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
        given = dict(keywords)
        if given.get("return_token_timestamps") and not bundle.named(bundle.decoder, Role.CROSS_ATTENTION):
            raise Error(
                "Token timestamps are read from the cross-attention, which this graph does not output. "
                "Apply S.output_cross_attention() first."
            )
        rate = given.pop("sampling_rate", None)
        if inputs is not None and not (isinstance(inputs, Mapping) and _FEATURES in inputs):
            inputs = self._extract_features(inputs, rate)
        elif rate is not None:
            raise Error(f"sampling_rate= goes with audio, and {_FEATURES} are made already. Leave it out.")
        if given.get("prompt_ids") is not None:
            given["prompt_ids"] = torch.tensor(_validate_prompt_ids(given["prompt_ids"]))
        request = super().request(bundle, inputs, given)
        if request.inputs[_FEATURES].shape[2] <= self._window or "return_timestamps" in given:
            return request
        # Timestamps are how Whisper finds the start of its next window, and saved configs often switch them off.
        timed = {"return_timestamps": True}
        return replace(request, given={**request.given, **timed}, settings={**request.settings, **timed})

    def comparable(self, request: Request) -> Request:
        """Make each 30-second window a row of its own, decoded in one search and returned with its prefix."""
        features = request.inputs[_FEATURES]
        window = self._window
        count = -(-features.shape[2] // window)
        padded = np.pad(features, ((0, 0), (0, 0), (0, count * window - features.shape[2])), mode="edge")
        rows = np.concatenate([np.stack(np.split(each, count, axis=1)) for each in padded])
        inputs = {name: np.repeat(array, count, axis=0) for name, array in request.inputs.items() if "decoder" in name}
        inputs["attention_mask"] = np.ones_like(rows[:, 0], np.int64)
        given = {**request.given, "return_dict_in_generate": True, **self.comparison_settings}
        return replace(super().comparable(request), inputs={_FEATURES: rows, **inputs}, given=given)

    def prepare_in_graph_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Switch timestamps off with `False`, since for `None` Whisper would fall back on its generation config."""
        return {**keywords, "return_timestamps": False} if "return_timestamps" in keywords else keywords

    def validate_in_graph_request(self, request: Request) -> None:
        if (frames := request.inputs[_FEATURES].shape[2]) > self._window:
            raise Error(
                f"A single file reads one window of {self._window:,} frames, and this input has {frames:,}. Audio "
                "over 30 seconds needs return_timestamps, which acts between the steps of the search. Cut it into "
                "pieces, or undo the step that made the single file."
            )

    def run(self, model: PreTrainedModel, request: Request, keep_scores: bool = False) -> Generation:
        """Run `request`, leaving `return_dict_in_generate` to the user, since it changes which tokens are returned."""
        needs_scores = keep_scores or (request.uses_beams and request.given.get("return_dict_in_generate"))
        overrides = {"output_scores": True} if needs_scores else {}
        output = self._call_generate(model, request, return_segments=True, **overrides)
        languages = {token: name[2:-2] for name, token in request.settings.get("lang_to_id", {}).items()}
        prefix_tokens = [token for prefix in getattr(model, "prefix_tokens", []) for token in prefix]
        result = replace(
            self._build_result(output, output["sequences"].tolist(), request, keep_scores),
            language=[languages[token] for token in prefix_tokens if token in languages] or None,
            token_timestamps=to_numpy(output.get("token_timestamps")),
            reached_limit=_find_cut_transcripts(output, request),
        )
        if "segments" in output and request.settings.get("return_timestamps"):
            result = replace(result, segments=[list(map(self._build_segment, row)) for row in output["segments"]])
        if result.token_timestamps is not None:
            rows = range(len(result.sequences))
            result = replace(result, alignments=[build_alignment(output, row, request, self.configs) for row in rows])
        return result

    @property
    def _window(self) -> int:
        """The number of mel frames that the encoder reads at once."""
        return int(self.configs.model.max_source_positions * FRAMES_PER_POSITION)

    def _extract_features(self, inputs: Any, rate: Any) -> dict[str, Any]:
        extractor = getattr(self._require_processor(), "feature_extractor", self._require_processor())
        audio = load_recordings(inputs, rate, extractor.sampling_rate, padded_to=extractor.n_samples)
        # By default the extractor silently cuts off everything after the first window.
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

    def _prepare_encoder_inputs(self, inputs: Any, tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Validate the features and their mask, from which Whisper's loop reads where each recording ends."""
        features, _ = checks.validate_encoder_input(self.encoder_input, tensors[_FEATURES], None)
        if features.ndim != 3 or features.shape[1] != (bins := self.configs.model.num_mel_bins):
            raise Error(f"{_FEATURES} has the shape {features.shape}. It needs (batch, {bins}, frames).")
        if features.shape[2] < self._window:
            raise Error(f"{_FEATURES} has {features.shape[2]} frames. Pad it to {self._window}, as the processor does.")
        if "attention_mask" not in tensors:
            return {_FEATURES: features}
        mask = checks.validate_attention_mask("attention_mask", tensors["attention_mask"], features[:, 0].shape)
        return {_FEATURES: features, "attention_mask": mask}

    def _check_length(self, width: int, longest: int, settings: Mapping[str, Any]) -> None:
        """Check only `max_new_tokens`, since Whisper itself limits `max_length` to its position table."""
        if "max_new_tokens" in settings:
            super()._check_length(width, longest, settings)

    def _build_segment(self, segment: Mapping[str, Any]) -> Segment:
        tokenizer = self.configs.tokenizer
        text = "" if tokenizer is None else tokenizer.decode(segment["tokens"], skip_special_tokens=True)
        return Segment(float(segment["start"]), float(segment["end"]), text)


def _validate_prompt_ids(given: Any) -> np.ndarray:
    ids = checks.as_array("prompt_ids", given)
    if ids.dtype.kind not in "iu":
        raise Error(f"prompt_ids must be token ids, not {given!r:.40}. Use s.processor.get_prompt_ids(text).")
    return ids


def _find_cut_transcripts(output: Mapping[str, Any], request: Request) -> list[bool]:
    """Tell for each recording whether one of its windows lost words at the token limit."""
    if "segments" not in output:
        return [_is_window_cut(row, request) for row in output["sequences"].tolist()]
    return [any(_is_segment_cut(segment, request) for segment in row) for row in output["segments"]]


def _is_window_cut(tokens: Sequence[int], request: Request) -> bool:
    # The tokens include the window's prompt, whose length Whisper does not report.
    is_padded = tokens[-1] == request.settings.get("pad_token_id")
    return not is_padded and request.has_reached_limit(tokens, prompt_width=0)


def _is_segment_cut(segment: Mapping[str, Any], request: Request) -> bool:
    if "result" not in segment:
        return False
    result = segment["result"]
    tokens = (result["sequences"] if isinstance(result, Mapping) else result).tolist()
    # After a pair of timestamps, Whisper drops the unfinished segment and decodes it again, so nothing is lost.
    ends_in_pair = min(tokens[-2:]) > request.settings.get("no_timestamps_token_id", np.inf)
    return segment["idxs"][1] == len(tokens) and not ends_in_pair and _is_window_cut(tokens, request)
