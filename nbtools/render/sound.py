"""Speech and music, with a player for each clip."""

from __future__ import annotations

import wave
from collections.abc import Sequence
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from nbtools.base.wording import format_count
from nbtools.render.exhibits import shorten_input
from nbtools.render.generation import warn_of_limit
from nbtools.render.page import Audio, Block, Page, Text, describes

if TYPE_CHECKING:
    from nbtools.generation.result import Sound
    from nbtools.parity.forward.audio import AudioComparison

_MOST_PLAYERS = 8
_LOUDEST = np.iinfo(np.int16).max


@describes("Sound")
def describe_sound(sound: Sound, inputs: Sequence[str] = ()) -> Page:
    rows = len(sound.sequences)
    setting = "max_new_tokens" if sound.spectrogram is None else "maxlenratio"
    cut = warn_of_limit(sound.reached_limit or [], "sound", "the length limit", f"For more, raise {setting}.")
    if sound.audio is None:
        advice = "There is no audio, since this model was exported without vocoder=. The frames are in .spectrogram."
        return Page(f"Generated {format_count(rows, 'spectrogram')}", [Text(advice, "warning"), *cut])
    blocks: list[Block] = list(_players(sound, _names(sound, inputs)))
    if rows > _MOST_PLAYERS:
        blocks.append(Text(f"The other {rows - _MOST_PLAYERS} are in .audio.", "quiet"))
    return Page(f"Generated {format_count(rows, 'clip')}", [*blocks, *cut])


@describes("AudioComparison")
def _performances(exhibit: AudioComparison) -> Page:
    names = _names(exhibit.expected, exhibit.inputs)
    sides = [
        _players(sound, [f"{name}, {side}" for name in names])
        for side, sound in (("PyTorch", exhibit.expected), ("ONNX", exhibit.actual))
    ]
    blocks: list[Block] = [side[row] for row in range(_MOST_PLAYERS) for side in sides if row < len(side)]
    if blocks and len(names) > _MOST_PLAYERS:
        blocks.append(Text(f"The first {_MOST_PLAYERS} of {len(names)} inputs are shown.", "quiet"))
    return Page("", blocks)


def _names(sound: Sound, inputs: Sequence[str]) -> list[str]:
    rows = [f"Row {row}" for row in range(len(sound.sequences))]
    return [f"{row} ({shorten_input(text)})" for row, text in zip(rows, inputs, strict=True)] if inputs else rows


def _players(sound: Sound | None, labels: Sequence[str]) -> list[Audio]:
    if sound is None or (rate := sound.sampling_rate) is None:
        return []
    return [
        Audio(_wav(clip, rate), f"{label}: {clip.shape[1] / rate:.2f} s at {rate} Hz{', stereo' * (len(clip) == 2)}")
        for label, clip in zip(labels, sound.clips[:_MOST_PLAYERS], strict=False)
    ]


def _wav(clip: np.ndarray, rate: int) -> bytes:
    """A clip that exceeds full scale is turned down, not clipped."""
    finite, file = np.nan_to_num(clip, posinf=0, neginf=0), BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(clip), 2, rate, 0, "NONE", ""))
        writer.writeframes((finite.T / np.abs(finite).max(initial=1) * _LOUDEST).astype("<i2").tobytes())
    return file.getvalue()
