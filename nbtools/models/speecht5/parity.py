"""Parity for SpeechT5: PyTorch and the graphs run under the same dropout mask."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from nbtools.base.wording import format_count
from nbtools.conversion.options import Options
from nbtools.data.inputs import Arrays
from nbtools.generation.result import Sound
from nbtools.models.speecht5.forward import decode_frames, run_postnet, run_vocoder
from nbtools.models.speecht5.generation import STOP_RULE, build_request, build_result, refine_frames, synthesize
from nbtools.models.speecht5.prenet import patch_dropout
from nbtools.models.speecht5.vocoder import attach_vocoder
from nbtools.parity.forward.audio import MAX_DECODED_FRAMES, AudioCase, relative_error, spectral_error
from nbtools.patching import apply_patches
from nbtools.runtime.decoder import Decoder, encode
from nbtools.runtime.engine import Engine

# Long enough to use the cache, and an end for a model that does not stop by itself.
_RATIOS = {"minlenratio": 1, "maxlenratio": 8}


class SpeechCase(AudioCase):
    """Compares the spectrogram, the stop logits and the waveform."""

    _frames: np.ndarray | None = None
    """The target's frames before the postnet."""

    def prepare(self, inputs: Any, given: dict[str, Any]) -> Arrays:
        assert self.spec.audio is not None
        self._audio = self.spec.audio
        self._vocoder = given.pop("vocoder", None)
        config, rng = self.configs.model, np.random.default_rng(self.variant)
        if given.get("speaker_embeddings") is None:
            given["speaker_embeddings"] = rng.standard_normal((1, config.speaker_embedding_dim))
        if given.get("prenet_mask") is None:
            shape = config.speech_decoder_prenet_layers, config.max_speech_positions, config.speech_decoder_prenet_units
            given["prenet_mask"] = rng.binomial(1, self._audio.keep_rate, shape)
        request = build_request(self.spec, self.configs, inputs, {**given, "return_output_lengths": True})
        if not given.keys() & STOP_RULE.keys():
            max_ratio = config.max_speech_positions * config.reduction_factor / request.inputs["input_ids"].shape[1]
            ratios = {name: min(ratio, max_ratio) for name, ratio in _RATIOS.items()}
            request = replace(request, rule={**request.rule, **ratios})
        self._request = request
        return request.inputs

    @cached_property
    def model(self) -> Any:
        """The PyTorch model, with the vocoder that was passed, or its own, or the one that the export downloaded."""
        model = self._fetch()
        vocoder = getattr(model, "vocoder", None) if self._vocoder is None else self._vocoder
        if vocoder is not None:
            return attach_vocoder(model, vocoder, Options())
        if self._audio.vocoder_id:
            return attach_vocoder(model, self._audio.vocoder_id, Options(revision=self._audio.vocoder_revision))
        return model

    def generate_with_reference(self) -> Sound:
        chunks: list[Any] = []
        hook = self.model.speech_decoder_postnet.feat_out.register_forward_hook(lambda *call: chunks.append(call[-1]))
        with hook, self._fix_dropout():
            mels, lengths = self.model.generate_speech(
                **self._tensors, **self._request.rule, return_output_lengths=True
            )
        self._frames = torch.stack(chunks, dim=1).reshape(mels.shape).numpy()
        return build_result(
            self._request, mels.numpy(), lengths, self._run_reference_vocoder(mels.numpy()), self._audio.sampling_rate
        )

    def generate_with_graphs(self, engine: Engine) -> Sound:
        speech, frames = synthesize(engine, self._request)
        self._frames = frames if self._frames is None else self._frames
        return speech

    def force_reference(self, target: Sound) -> Arrays:
        inputs, heads = self._tensors, self.model.speech_decoder_postnet
        with self._fix_dropout():
            fed = {"input_values": inputs.pop("input_ids"), "decoder_input_values": self._tensor(self._forced_frames)}
            states = self.model.speecht5(**fed, **inputs, use_cache=False, return_dict=True).last_hidden_state
        frames = heads.feat_out(states).view(len(states), -1, self._forced_frames.shape[-1]).numpy()
        mels = refine_frames(
            frames, target.spectrogram_lengths or [], lambda part: heads.postnet(torch.tensor(part)).numpy()
        )
        return _name_outputs(mels, heads.prob_out(states).numpy(), self._run_reference_vocoder(target.spectrogram))

    def force_graphs(self, engine: Engine, target: Sound) -> Arrays:
        assert target.spectrogram is not None and target.spectrogram_lengths is not None
        inputs, fed, mask = self._request.inputs, self._forced_frames, self._request.mask
        assert mask is not None
        decoder = Decoder(engine, encode(engine, inputs["input_ids"], inputs["attention_mask"]))
        steps = [
            decode_frames(decoder, fed[:, positions], inputs["speaker_embeddings"], mask)
            for positions in self.split_into_passes(fed.shape[1])
        ]
        frames, stops = (np.concatenate([step[name] for step in steps], axis=1) for name in ("frames", "stop_logits"))
        mels = refine_frames(frames, target.spectrogram_lengths, partial(run_postnet, engine))
        return _name_outputs(mels, stops, run_vocoder(engine, target.spectrogram))

    def draw_target(self, steps: int, rng: np.random.Generator, token: int | None) -> Sound:
        config, rows = self._request.config, len(self.feeds[0]["input_ids"])
        speakers = rng.standard_normal((rows, config.speaker_embedding_dim), np.float32)
        self._request = replace(self._request, inputs={**self.feeds[0], "speaker_embeddings": speakers})
        self._frames = rng.standard_normal((rows, steps * config.reduction_factor, config.num_mel_bins), np.float32)
        lengths, decoded = [self._frames.shape[1]] * rows, self._frames[:, :MAX_DECODED_FRAMES]
        return build_result(self._request, decoded, lengths, None, None)

    def summarize(self, expected: Sound, actual: Sound) -> str:
        same = np.equal(expected.spectrogram_lengths or [], actual.spectrogram_lengths or [])
        texts = format_count(len(same), "text")
        summary = f"Under one dropout mask, the speech ends at the same frame for {same.sum()} of {texts}."
        if expected.audio is None and actual.audio is not None:
            summary += " The reference has no vocoder, so the waveform was not compared: pass vocoder=."
        return summary

    def measure_error(self, expected: Arrays, actual: Arrays) -> tuple[str, float]:
        measures = {"spectrogram": relative_error, "stop_logits": relative_error, "waveform": spectral_error}
        shared = expected.keys() & actual.keys()
        return "relative error", max(measures[name](expected[name], actual[name]) for name in shared)

    @property
    def _tensors(self) -> dict[str, Any]:
        return {name: self._tensor(array) for name, array in self._request.inputs.items()}

    @property
    def _forced_frames(self) -> np.ndarray:
        """The input of each step under teacher forcing: silence, and then the last frame of the step before."""
        assert self._frames is not None
        per_step = self._request.config.reduction_factor
        return np.pad(self._frames[:, per_step - 1 : -1 : per_step], ((0, 0), (1, 0), (0, 0)))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        """Convert `array` to the model's type, which is float64 while its own rounding error is measured."""
        return torch.tensor(array, dtype=self.model.dtype if array.dtype.kind == "f" else None)

    def _fix_dropout(self) -> Any:
        return apply_patches([patch_dropout(self.model, torch.tensor(self._request.mask))])

    def _run_reference_vocoder(self, spectrogram: Any) -> np.ndarray | None:
        has_vocoder = self._audio.sampling_rate and hasattr(self.model, "vocoder")
        return self.model.vocoder(self._tensor(spectrogram)).numpy() if has_vocoder else None


def _name_outputs(spectrogram: np.ndarray, stop_logits: np.ndarray, waveform: np.ndarray | None) -> Arrays:
    named = {"spectrogram": spectrogram, "stop_logits": stop_logits.reshape(len(stop_logits), -1)}
    return named if waveform is None else {**named, "waveform": waveform}
