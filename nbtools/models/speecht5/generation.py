"""SpeechT5's loop: frames until each row's stop rule is met, then the postnet and the vocoder."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error, unknown_name_error
from nbtools.base.wording import format_count
from nbtools.bundle.specs import ForwardSpec
from nbtools.data.inputs import Arrays, as_array
from nbtools.generation.configs import Configs
from nbtools.generation.result import Sound
from nbtools.generation.text_to_audio import merge_inputs, take_text
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward_pass import validate_inputs
from nbtools.runtime.sound import POSTNET, VOCODER, Steps, check_positions, encode, facts_of, prenet_mask, run_part

STOP_RULE = {"threshold": 0.5, "minlenratio": 0.0, "maxlenratio": 20.0}
_REFUSED = {
    "vocoder": "the vocoder is one of the graphs. Pass it to nb.export",
    "output_cross_attentions": "the graph has no such output. Leave it out",
}
_KNOWN = (*STOP_RULE, *_REFUSED, "speaker_embeddings", "prenet_mask", "return_output_lengths")


@dataclass(frozen=True)
class SpeechRequest:
    inputs: Arrays
    """The ids, their mask, and a speaker for each row."""
    rule: Mapping[str, float]
    config: Any
    mask: np.ndarray | None
    """The prenet's, for each step. Without one, every step draws its own."""
    keeps_batch_axis: bool

    def steps_at(self, ratio: str) -> int:
        """A ratio is in frames for each token of the padded text."""
        return int(min(self.inputs["input_ids"].shape[1] * self.rule[ratio] / self.config.reduction_factor, 2**62))

    def is_finished(self, stop_logits: np.ndarray) -> np.ndarray:
        """Which rows the model itself would end here."""
        with np.errstate(over="ignore"):
            return np.asarray((1 / (1 + np.exp(-stop_logits))).sum(axis=-1) >= self.rule["threshold"])

    def stops(self, step: int, stop_logits: np.ndarray) -> np.ndarray:
        """Which rows meet the rule at `step`, counted from 1."""
        is_sure = self.is_finished(stop_logits)
        return np.asarray((is_sure | (step >= self.steps_at("maxlenratio"))) & (step >= self.steps_at("minlenratio")))


def generate(engine: Engine, configs: Configs, inputs: Any, keywords: Mapping[str, Any]) -> Sound:
    request = speech_request(facts_of(engine)[0], configs, inputs, keywords)
    with progress.task("Generating"):
        return speak(engine, request)[0]


def speech_request(spec: ForwardSpec, configs: Configs, inputs: Any, keywords: Mapping[str, Any]) -> SpeechRequest:
    inputs, given = merge_inputs(inputs, {name: value for name, value in keywords.items() if value is not None})
    text = take_text(spec, configs, inputs, given)
    if stray := [name for name in given if name not in _KNOWN]:
        raise unknown_name_error("SpeechT5 setting", stray[0], _KNOWN)
    if refused := [name for name in _REFUSED if given.get(name, False) is not False]:
        raise Error(f"The setting {refused[0]} is not supported: {_REFUSED[refused[0]]}.")
    rule = {name: given.get(name, usual) for name, usual in STOP_RULE.items()}
    for name, value in rule.items():
        if (
            not isinstance(value, Real)
            or math.isnan(value)
            or (name != "threshold" and not 0 <= float(value) < math.inf)
        ):
            raise Error(f"{name} must be a number{'' if name == 'threshold' else ' of 0 or more'}, not {value!r}.")
    ids = text["input_ids"]
    speakers = _speakers(spec, given.get("speaker_embeddings"), len(ids))
    arrays = validate_inputs(
        spec, {"attention_mask": ids != configs.model.pad_token_id, **text, "speaker_embeddings": speakers}
    )
    mask = (
        validate_inputs(spec, {"prenet_mask": given["prenet_mask"]})["prenet_mask"] if "prenet_mask" in given else None
    )
    return SpeechRequest(arrays, rule, configs.model, mask, len(ids) > 1 or bool(given.get("return_output_lengths")))


def _speakers(spec: ForwardSpec, given: Any, rows: int) -> np.ndarray:
    if given is None:
        width = spec.inputs["speaker_embeddings"].shape[1]
        raise Error(f"SpeechT5 needs a voice. Pass speaker_embeddings=: an x-vector of (1, {width}), or one per text.")
    speakers = np.atleast_2d(as_array("speaker_embeddings", given))
    return speakers.repeat(rows, axis=0) if len(speakers) == 1 else speakers


class Speaker:
    """One batch on its way through the decoder."""

    def __init__(self, engine: Engine, request: SpeechRequest) -> None:
        self._engine, self._request = engine, request
        self._steps = Steps(engine, encode(engine, request.inputs["input_ids"], request.inputs["attention_mask"])[0])

    def step(self, previous: np.ndarray) -> Arrays:
        """The frames that follow the frame `previous`, and their stop logits."""
        position, mask = self._steps.length, self._request.mask
        progress.report(f"step {position + 1}")
        check_positions(self._steps.spec, position + 1, "The speech had not ended by then. Lower maxlenratio.")
        if mask is None:
            # transformers draws for the earlier frames again, so a seed gives the same speech only if this does too.
            mask = prenet_mask(self._engine, position + 1)
        elif position >= mask.shape[1]:
            raise Error(f"prenet_mask covers {format_count(position, 'step')}, and the speech goes on. Make it longer.")
        return self._steps.step(
            1,
            decoder_input_values=previous,
            speaker_embeddings=self._request.inputs["speaker_embeddings"],
            prenet_mask=mask[:, position : position + 1],
            decoder_position_ids=np.array([position]),
        )


def speak(engine: Engine, request: SpeechRequest) -> tuple[Sound, np.ndarray]:
    """The speech, and the frames before the postnet."""
    check_positions(facts_of(engine)[0], request.steps_at("minlenratio"), "Lower minlenratio, or shorten the text.")
    speaker, rows = Speaker(engine, request), len(request.inputs["input_ids"])
    made, ends = [np.zeros((rows, 1, request.config.num_mel_bins), np.float32)], np.zeros(rows, int)
    cut = np.zeros(rows, bool)
    for step in itertools.count(1):
        results = speaker.step(made[-1][:, -1:])
        made.append(results["frames"])
        stopping = (ends == 0) & request.stops(step, results["stop_logits"][:, 0])
        ends[stopping] = step
        cut |= stopping & ~request.is_finished(results["stop_logits"][:, 0])
        if ends.all():
            break
    frames, lengths = np.concatenate(made[1:], axis=1), (ends * request.config.reduction_factor).tolist()
    spectrogram = refined(frames, lengths, lambda part: run_part(engine, POSTNET, frames=part)["spectrogram"])
    waveform = run_part(engine, VOCODER, spectrogram=spectrogram)["waveform"] if VOCODER in engine.bundle else None
    speech = as_speech(request, spectrogram, lengths, waveform, facts_of(engine)[1].sampling_rate)
    return replace(speech, reached_limit=cut.tolist()), frames


def refined(frames: np.ndarray, lengths: Sequence[int], postnet: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The postnet looks ahead, so it must not see what a row made after its end. That is padded with zeros."""
    spectrogram = np.zeros_like(frames)
    for length in set(lengths):
        rows = np.equal(lengths, length)
        spectrogram[rows, :length] = postnet(frames[:, :length])[rows]
    return spectrogram


def as_speech(
    request: SpeechRequest, spectrogram: np.ndarray, lengths: list[int], waveform: np.ndarray | None, rate: int | None
) -> Sound:
    rows = slice(None) if request.keeps_batch_axis else 0
    return Sound(
        sequences=np.zeros((len(lengths), 0), np.int64),
        audio=None if waveform is None else waveform[rows],
        sampling_rate=rate,
        audio_lengths=None if waveform is None else [waveform.shape[1] // max(lengths) * each for each in lengths],
        spectrogram=spectrogram[rows],
        spectrogram_lengths=lengths,
    )
