"""Speech and music, with a player for each clip."""

from __future__ import annotations

import wave
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from nbtools.base.wording import counted
from nbtools.render.generation import warn_of_limit
from nbtools.render.page import Audio, Block, Page, Text, describes

if TYPE_CHECKING:
    from nbtools.generation.result import Sound
    from nbtools.parity.tasks.sound import Performances

_MOST_PLAYERS = 8
_LOUDEST = np.iinfo(np.int16).max


@describes("Sound")
def _sound(sound: Sound) -> Page:
    rows = len(sound.sequences)
    setting = "max_new_tokens" if sound.spectrogram is None else "maxlenratio"
    cut = warn_of_limit(sound.reached_limit or [], "sound", "the length limit", f"For more, raise {setting}.")
    if sound.audio is None:
        advice = "There is no audio, since this model was exported without vocoder=. The frames are in .spectrogram."
        return Page(f"Generated {counted(rows, 'spectrogram')}", [Text(advice, "warning"), *cut])
    blocks: list[Block] = list(_players(sound, "Row {}"))
    if rows > _MOST_PLAYERS:
        blocks.append(Text(f"The other {rows - _MOST_PLAYERS} are in .audio.", "quiet"))
    return Page(f"Generated {counted(rows, 'clip')}", [*blocks, *cut])


@describes("Performances")
def _performances(exhibit: Performances) -> Page:
    sides = [_players(exhibit.expected, "Row {}, PyTorch"), _players(exhibit.actual, "Row {}, ONNX")]
    return Page("", [side[row] for row in range(_MOST_PLAYERS) for side in sides if row < len(side)])


def _players(sound: Sound | None, label: str) -> list[Audio]:
    if sound is None or (rate := sound.sampling_rate) is None:
        return []
    return [
        Audio(
            _wav(clip, rate),
            f"{label.format(row)}: {clip.shape[1] / rate:.2f} s at {rate} Hz{', stereo' * (len(clip) == 2)}",
        )
        for row, clip in enumerate(sound.clips[:_MOST_PLAYERS])
    ]


def _wav(clip: np.ndarray, rate: int) -> bytes:
    """A clip that exceeds full scale is turned down, not clipped."""
    finite, file = np.nan_to_num(clip, posinf=0, neginf=0), BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(clip), 2, rate, 0, "NONE", ""))
        writer.writeframes((finite.T / np.abs(finite).max(initial=1) * _LOUDEST).astype("<i2").tobytes())
    return file.getvalue()
