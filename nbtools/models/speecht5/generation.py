"""SpeechT5's generation loop: frames until each row's stop rule is met, then the postnet and the vocoder."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from nbtools.models.speecht5.forward import decode_frames, draw_prenet_mask, run_postnet, run_vocoder
from nbtools.runtime.audio import check_positions, get_audio_spec
from nbtools.runtime.decoder import Decoder, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward_pass import validate_inputs

STOP_RULE = {"threshold": 0.5, "minlenratio": 0.0, "maxlenratio": 20.0}
_REFUSED = {
    "vocoder": "the vocoder is one of the graphs. Pass it to nb.export",
    "output_cross_attentions": "the graph has no such output. Leave it out",
}
_KNOWN = (*STOP_RULE, *_REFUSED, "speaker_embeddings", "prenet_mask", "return_output_lengths")


@dataclass(frozen=True)
class SpeechRequest:
    """The validated arguments of one call of `generate`."""

    inputs: Arrays
    """The token ids, their mask, and a speaker embedding for each row."""
    rule: Mapping[str, float]
    """The settings in `STOP_RULE`."""
    config: Any
    mask: np.ndarray | None
    """The prenet's dropout mask for all steps. Without one, every step draws its own."""
    keeps_batch_axis: bool

    def count_steps(self, ratio: str) -> int:
        """Convert the setting `ratio`, in frames per token of the padded text, to a number of decode steps."""
        return int(min(self.inputs["input_ids"].shape[1] * self.rule[ratio] / self.config.reduction_factor, 2**62))

    def is_finished(self, stop_logits: np.ndarray) -> np.ndarray:
        """Find the rows whose stop probability has reached the threshold."""
        with np.errstate(over="ignore"):
            return np.asarray((1 / (1 + np.exp(-stop_logits))).sum(axis=-1) >= self.rule["threshold"])

    def should_stop(self, step: int, stop_logits: np.ndarray) -> np.ndarray:
        """Find the rows that stop at `step`, counted from 1: by their stop probability, or at the length limit."""
        is_finished = self.is_finished(stop_logits)
        return np.asarray(
            (is_finished | (step >= self.count_steps("maxlenratio"))) & (step >= self.count_steps("minlenratio"))
        )


def generate(engine: Engine, configs: Configs, inputs: Any, keywords: Mapping[str, Any]) -> Sound:
    """Generate speech, with the arguments of the PyTorch model's `generate`."""
    request = build_request(engine.bundle.forward_spec, configs, inputs, keywords)
    with progress.task("Generating"):
        return synthesize(engine, request)[0]


def build_request(spec: ForwardSpec, configs: Configs, inputs: Any, keywords: Mapping[str, Any]) -> SpeechRequest:
    """Validate the arguments of `generate`, and tokenize any text."""
    inputs, given = merge_inputs(inputs, {name: value for name, value in keywords.items() if value is not None})
    text = take_text(spec, configs, inputs, given)
    if stray := [name for name in given if name not in _KNOWN]:
        raise unknown_name_error("SpeechT5 setting", stray[0], _KNOWN)
    if refused := [name for name in _REFUSED if given.get(name, False) is not False]:
        raise Error(f"The setting {refused[0]} is not supported: {_REFUSED[refused[0]]}.")
    rule = {name: given.get(name, default) for name, default in STOP_RULE.items()}
    for name, value in rule.items():
        if (
            not isinstance(value, Real)
            or math.isnan(value)
            or (name != "threshold" and not 0 <= float(value) < math.inf)
        ):
            raise Error(f"{name} must be a number{'' if name == 'threshold' else ' of 0 or more'}, not {value!r}.")
    ids = text["input_ids"]
    speakers = _read_speakers(spec, given.get("speaker_embeddings"), len(ids))
    arrays = validate_inputs(
        spec, {"attention_mask": ids != configs.model.pad_token_id, **text, "speaker_embeddings": speakers}
    )
    mask = (
        validate_inputs(spec, {"prenet_mask": given["prenet_mask"]})["prenet_mask"] if "prenet_mask" in given else None
    )
    return SpeechRequest(arrays, rule, configs.model, mask, len(ids) > 1 or bool(given.get("return_output_lengths")))


def _read_speakers(spec: ForwardSpec, given: Any, rows: int) -> np.ndarray:
    if given is None:
        width = spec.inputs["speaker_embeddings"].shape[1]
        raise Error(f"SpeechT5 needs a voice. Pass speaker_embeddings=: an x-vector of (1, {width}), or one per text.")
    speakers = np.atleast_2d(as_array("speaker_embeddings", given))
    return speakers.repeat(rows, axis=0) if len(speakers) == 1 else speakers


def synthesize(engine: Engine, request: SpeechRequest) -> tuple[Sound, np.ndarray]:
    """Run decode steps until every row has stopped. Return the speech, and the frames before the postnet."""
    check_positions(
        engine.bundle.forward_spec, request.count_steps("minlenratio"), "Lower minlenratio, or shorten the text."
    )
    decoder = Decoder(engine, encode(engine, request.inputs["input_ids"], request.inputs["attention_mask"]))
    rows = len(request.inputs["input_ids"])
    chunks = [np.zeros((rows, 1, request.config.num_mel_bins), np.float32)]
    last_steps = np.zeros(rows, int)
    reached_limit = np.zeros(rows, bool)
    for step in itertools.count(1):
        outputs = _run_step(engine, decoder, request, chunks[-1][:, -1:])
        chunks.append(outputs["frames"])
        stop_logits = outputs["stop_logits"][:, 0]
        stopping = (last_steps == 0) & request.should_stop(step, stop_logits)
        last_steps[stopping] = step
        reached_limit |= stopping & ~request.is_finished(stop_logits)
        if last_steps.all():
            break
    frames = np.concatenate(chunks[1:], axis=1)
    lengths = (last_steps * request.config.reduction_factor).tolist()
    spectrogram = refine_frames(frames, lengths, partial(run_postnet, engine))
    rate = get_audio_spec(engine.bundle).sampling_rate
    speech = build_result(request, spectrogram, lengths, run_vocoder(engine, spectrogram), rate)
    return replace(speech, reached_limit=reached_limit.tolist()), frames


def _run_step(engine: Engine, decoder: Decoder, request: SpeechRequest, previous: np.ndarray) -> Arrays:
    """Compute the frames that follow the frame `previous`, and their stop logits."""
    position, mask = decoder.length, request.mask
    progress.report(f"step {position + 1}")
    check_positions(engine.bundle.forward_spec, position + 1, "The speech had not ended by then. Lower maxlenratio.")
    if mask is None:
        # transformers draws for the earlier frames again, so a seed gives the same speech only if this does too.
        mask = draw_prenet_mask(engine.bundle, position + 1)
    elif position >= mask.shape[1]:
        raise Error(f"prenet_mask covers {format_count(position, 'step')}, and the speech goes on. Make it longer.")
    return decode_frames(decoder, previous, request.inputs["speaker_embeddings"], mask)


def refine_frames(
    frames: np.ndarray, lengths: Sequence[int], postnet: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Run the postnet on each row up to its length, and pad with zeros. It looks ahead, so it must see no more."""
    spectrogram = np.zeros_like(frames)
    for length in set(lengths):
        rows = np.equal(lengths, length)
        spectrogram[rows, :length] = postnet(frames[:, :length])[rows]
    return spectrogram


def build_result(
    request: SpeechRequest, spectrogram: np.ndarray, lengths: list[int], waveform: np.ndarray | None, rate: int | None
) -> Sound:
    """Assemble the result. As in transformers, a single text gets no batch axis unless lengths were asked for."""
    rows = slice(None) if request.keeps_batch_axis else 0
    return Sound(
        sequences=np.zeros((len(lengths), 0), np.int64),
        audio=None if waveform is None else waveform[rows],
        sampling_rate=rate,
        audio_lengths=None if waveform is None else [waveform.shape[1] // max(lengths) * each for each in lengths],
        spectrogram=spectrogram[rows],
        spectrogram_lengths=lengths,
    )
