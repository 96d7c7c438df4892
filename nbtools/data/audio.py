"""Load audio from files, arrays or dicts, as mono float32 at the model's sampling rate."""

from __future__ import annotations

import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile
import soxr

from nbtools.base.errors import Error, explain_errors
from nbtools.base.memory import check_memory
from nbtools.base.wording import format_count
from nbtools.data.inputs import as_array

_RATE_LIMITS = (1000, 768_000)
_MAX_CHANNELS = 8
# Decoders and filters overshoot a little. Far beyond that, the samples are integers that were never scaled.
_MAX_AMPLITUDE = 16
# A processor pads the batch, and holds its frames and their spectra all at once.
_BYTES_PER_SAMPLE = 40
# FFmpeg also reads playlists, and would then open the files and addresses that they name.
_CONTAINERS = "mov,matroska,aac,amr,asf,caf,ogg,mp3"


def load_recordings(inputs: Any, rate: Any, wanted_rate: int, padded_to: int = 0) -> list[np.ndarray]:
    """Load one recording or a list of them, resampled to `wanted_rate`.

    `rate` is the sampling rate of bare arrays. Without it they are taken to have the model's own, as in transformers.
    `padded_to` is the length that the processor will pad to, for the memory check.
    """
    if isinstance(inputs, tuple) and len(inputs) == 2 and sum(isinstance(each, Real) for each in inputs) == 1:
        raise Error("This is a recording with its rate. Pass the samples alone, and the rate as sampling_rate=.")
    is_batch = isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], Real))
    if is_batch and not inputs:
        raise Error("The list of recordings is empty. Give at least one.")
    waveforms = [_load_recording(each, rate, wanted_rate) for each in (inputs if is_batch else [inputs])]
    longest = max(padded_to, *map(len, waveforms))
    action = f"Preparing {format_count(len(waveforms), 'recording')} of {longest / wanted_rate:,.0f} seconds"
    check_memory(_BYTES_PER_SAMPLE * len(waveforms) * longest, action, "Pass fewer at a time, or cut them up.")
    return waveforms


def _load_recording(given: Any, stated_rate: Any, wanted_rate: int) -> np.ndarray:
    samples, own_rate = _read_samples(given)
    if None not in (own_rate, stated_rate) and own_rate != stated_rate:
        raise Error(f"The recording is at {own_rate} Hz, and sampling_rate= says {stated_rate}. Leave that out.")
    rate = next(each for each in (own_rate, stated_rate, wanted_rate) if each is not None)
    if not isinstance(rate, Real) or not _RATE_LIMITS[0] <= float(rate) <= _RATE_LIMITS[1]:
        raise Error(f"sampling_rate must be in Hz, such as 44100, not {rate!r}.")
    mono = _mix_to_mono(_scale_samples(as_array("The audio", samples)))
    return mono if rate == wanted_rate else soxr.resample(mono, float(rate), wanted_rate)


def _read_samples(given: Any) -> tuple[Any, Any]:
    """Return the samples of a file, dict or array, and their sampling rate if it is known."""
    if isinstance(given, str | os.PathLike):
        advice = "This model takes audio: an array, or the path of a WAV, FLAC, OGG, MP3, M4A or WebM file."
        with (
            explain_errors(f"{os.fspath(given)!r} cannot be read as audio", advice),
            Path(given).expanduser().open("rb") as file,
        ):
            return decode_audio(file)
    if isinstance(given, Mapping):
        if "sampling_rate" not in given or not given.keys() & {"array", "raw"}:
            raise Error(f"A recording as a dict needs 'array' and 'sampling_rate'; this has {list(given)}.")
        return given.get("array", given.get("raw")), given["sampling_rate"]
    return given, None


def decode_audio(file: BinaryIO, max_seconds: float | None = None) -> tuple[np.ndarray, int]:
    """Decode a file, or only its start, to float32 samples and their rate. Raises the decoder's own errors."""
    try:
        sound = soundfile.SoundFile(file)
    except soundfile.LibsndfileError:
        file.seek(0)
        return _decode_with_ffmpeg(file, max_seconds)
    with sound:
        frames = -1 if max_seconds is None else int(max_seconds * sound.samplerate)
        return sound.read(frames, "float32"), sound.samplerate


def _decode_with_ffmpeg(file: BinaryIO, max_seconds: float | None) -> tuple[np.ndarray, int]:
    """Decode what phones and browsers record, and libsndfile does not read: AAC in M4A, Opus in WebM and the like."""
    import av

    pieces, count = [np.zeros(0, np.float32)], 0
    try:
        with av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.audio:
                raise ValueError("It has no audio track")
            stream = container.streams.audio[0]
            rate, to_float = stream.rate, av.AudioResampler("fltp", rate=stream.rate)
            for frame in (each for decoded in container.decode(stream) for each in to_float.resample(decoded)):
                pieces.append(frame.to_ndarray().mean(axis=0))
                if (count := count + frame.samples) >= (max_seconds or np.inf) * rate:
                    break
    except av.FFmpegError as error:
        raise ValueError("It is damaged, or in no known audio format") from error
    return np.concatenate(pieces), rate


def _scale_samples(samples: np.ndarray) -> np.ndarray:
    """Scale integer PCM to float32 between -1 and 1, and refuse what is not audio."""
    if samples.dtype.kind not in "iuf" or samples.ndim == 0:
        raise Error(
            "A recording is an array of samples, a path, or {'array': ..., 'sampling_rate': ...}. "
            "Give the rate of a bare array as sampling_rate=."
        )
    if samples.size == 0:
        raise Error("The recording is empty. Give it some samples.")
    if samples.dtype.kind != "f" and samples.itemsize <= 4:
        full_scale = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / full_scale - (samples.dtype.kind == "u")
    if not np.abs(samples).max() <= _MAX_AMPLITUDE:
        raise Error(f"The samples reach {np.abs(samples).max():g}. Scale them to lie between -1 and 1, with no NaN.")
    return samples.astype(np.float32)


def _mix_to_mono(samples: np.ndarray) -> np.ndarray:
    if samples.ndim == 1 or samples.shape[:-1] == (1,):
        return samples.ravel()
    if samples.ndim == 2 and samples.shape[1] <= _MAX_CHANNELS:
        return samples.mean(axis=1)
    raise Error(
        f"Audio of shape {samples.shape} could be stereo channels or a batch. Give channels as (samples, channels), "
        "several recordings as a list, and what the processor made as input_features=."
    )
