"""SpeechT5 on both sides, under one and the same dropout mask."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from nbtools.base.wording import format_count
from nbtools.conversion.options import Options
from nbtools.data.inputs import Arrays
from nbtools.generation.result import Sound
from nbtools.models.speecht5.generation import STOP_RULE, as_speech, refined, speak, speech_request
from nbtools.models.speecht5.prenet import injected_mask
from nbtools.models.speecht5.vocoder import with_vocoder
from nbtools.parity.forward.audio import MOST_FRAMES_PLAYED, AudioCase, relative_error, spectral_error
from nbtools.patching import apply_patches
from nbtools.runtime.engine import Engine
from nbtools.runtime.sound import POSTNET, VOCODER, Steps, encode, run_part

# Long enough to use the cache, and an end for a model that does not stop by itself.
_RATIOS = {"minlenratio": 1, "maxlenratio": 8}


class SpeechCase(AudioCase):
    _frames: np.ndarray | None = None
    """Those of the script, before the postnet."""

    def prepare(self, inputs: Any, given: dict[str, Any]) -> Arrays:
        assert self.spec.audio is not None
        self._sound, self._vocoder = self.spec.audio, given.pop("vocoder", None)
        config, random = self.configs.model, np.random.default_rng(self.variant)
        if given.get("speaker_embeddings") is None:
            given["speaker_embeddings"] = random.standard_normal((1, config.speaker_embedding_dim))
        if given.get("prenet_mask") is None:
            shape = config.speech_decoder_prenet_layers, config.max_speech_positions, config.speech_decoder_prenet_units
            given["prenet_mask"] = random.binomial(1, self._sound.keep_rate, shape)
        request = speech_request(self.spec, self.configs, inputs, {**given, "return_output_lengths": True})
        if not given.keys() & STOP_RULE.keys():
            room = config.max_speech_positions * config.reduction_factor / request.inputs["input_ids"].shape[1]
            ratios = {name: min(ratio, room) for name, ratio in _RATIOS.items()}
            request = replace(request, rule={**request.rule, **ratios})
        self._request = request
        return request.inputs

    @cached_property
    def model(self) -> Any:
        """With the vocoder that was passed, or its own, or the one that the export fetched from the hub."""
        model = self._fetch()
        vocoder = getattr(model, "vocoder", None) if self._vocoder is None else self._vocoder
        if vocoder is not None:
            return with_vocoder(model, vocoder, Options())
        if self._sound.vocoder_id:
            return with_vocoder(model, self._sound.vocoder_id, Options(revision=self._sound.vocoder_revision))
        return model

    def reference_performs(self) -> Sound:
        made: list[Any] = []
        noting = self.model.speech_decoder_postnet.feat_out.register_forward_hook(lambda *call: made.append(call[-1]))
        with noting, self._masked():
            mels, lengths = self.model.generate_speech(
                **self._tensors, **self._request.rule, return_output_lengths=True
            )
        self._frames = torch.stack(made, dim=1).reshape(mels.shape).numpy()
        return as_speech(self._request, mels.numpy(), lengths, self._voiced(mels.numpy()), self._sound.sampling_rate)

    def graph_performs(self, engine: Engine) -> Sound:
        speech, frames = speak(engine, self._request)
        self._frames = frames if self._frames is None else self._frames
        return speech

    def reference_follows(self, script: Sound) -> Arrays:
        inputs, heads = self._tensors, self.model.speech_decoder_postnet
        with self._masked():
            fed = {"input_values": inputs.pop("input_ids"), "decoder_input_values": self._tensor(self._fed)}
            states = self.model.speecht5(**fed, **inputs, use_cache=False, return_dict=True).last_hidden_state
        frames = heads.feat_out(states).view(len(states), -1, self._fed.shape[-1]).numpy()
        mels = refined(frames, script.spectrogram_lengths or [], lambda part: heads.postnet(torch.tensor(part)).numpy())
        return _outputs(mels, heads.prob_out(states).numpy(), self._voiced(script.spectrogram))

    def graph_follows(self, engine: Engine, script: Sound) -> Arrays:
        assert script.spectrogram is not None and script.spectrogram_lengths is not None
        inputs, fed, mask = self._request.inputs, self._fed, self._request.mask
        assert mask is not None
        decoder = Steps(engine, encode(engine, inputs["input_ids"], inputs["attention_mask"])[0])
        steps = [
            decoder.step(
                positions.stop - positions.start,
                decoder_input_values=fed[:, positions],
                speaker_embeddings=inputs["speaker_embeddings"],
                prenet_mask=mask[:, positions],
                decoder_position_ids=np.arange(positions.start, positions.stop),
            )
            for positions in self.split_into_passes(fed.shape[1])
        ]
        frames, stops = (np.concatenate([step[name] for step in steps], axis=1) for name in ("frames", "stop_logits"))
        mels = refined(
            frames, script.spectrogram_lengths, lambda part: run_part(engine, POSTNET, frames=part)["spectrogram"]
        )
        is_voiced = VOCODER in engine.bundle
        return _outputs(
            mels, stops, run_part(engine, VOCODER, spectrogram=script.spectrogram)["waveform"] if is_voiced else None
        )

    def draw_script(self, steps: int, random: np.random.Generator, token: int | None) -> Sound:
        config, rows = self._request.config, len(self.feeds[0]["input_ids"])
        speakers = random.standard_normal((rows, config.speaker_embedding_dim), np.float32)
        self._request = replace(self._request, inputs={**self.feeds[0], "speaker_embeddings": speakers})
        self._frames = random.standard_normal((rows, steps * config.reduction_factor, config.num_mel_bins), np.float32)
        lengths, played = [self._frames.shape[1]] * rows, self._frames[:, :MOST_FRAMES_PLAYED]
        return as_speech(self._request, played, lengths, None, None)

    def told(self, expected: Sound, actual: Sound) -> str:
        same = np.equal(expected.spectrogram_lengths or [], actual.spectrogram_lengths or [])
        texts = format_count(len(same), "text")
        told = f"Under one dropout mask, the speech ends at the same frame for {same.sum()} of {texts}."
        if expected.audio is None and actual.audio is not None:
            told += " The reference has no vocoder, so the waveform was not compared: pass vocoder=."
        return told

    def harm(self, expected: Arrays, actual: Arrays) -> tuple[str, float]:
        measures = {"spectrogram": relative_error, "stop_logits": relative_error, "waveform": spectral_error}
        shared = expected.keys() & actual.keys()
        return "relative error", max(measures[name](expected[name], actual[name]) for name in shared)

    @property
    def _tensors(self) -> dict[str, Any]:
        return {name: self._tensor(array) for name, array in self._request.inputs.items()}

    @property
    def _fed(self) -> np.ndarray:
        """What each step of the script read: silence, and then the last frame of the step before."""
        assert self._frames is not None
        per_step = self._request.config.reduction_factor
        return np.pad(self._frames[:, per_step - 1 : -1 : per_step], ((0, 0), (1, 0), (0, 0)))

    def _tensor(self, array: np.ndarray) -> Any:
        """The model is in float64 while its own rounding is measured."""
        return torch.tensor(array, dtype=self.model.dtype if array.dtype.kind == "f" else None)

    def _masked(self) -> Any:
        return apply_patches([injected_mask(self.model, torch.tensor(self._request.mask))])

    def _voiced(self, spectrogram: Any) -> np.ndarray | None:
        is_voiced = self._sound.sampling_rate and hasattr(self.model, "vocoder")
        return self.model.vocoder(self._tensor(spectrogram)).numpy() if is_voiced else None


def _outputs(spectrogram: np.ndarray, stop_logits: np.ndarray, waveform: np.ndarray | None) -> Arrays:
    named = {"spectrogram": spectrogram, "stop_logits": stop_logits.reshape(len(stop_logits), -1)}
    return named if waveform is None else {**named, "waveform": waveform}
