"""The spectrograms of what each side makes by itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.data.metrics import magnitudes
from nbtools.render.plots.canvas import GREY
from nbtools.render.plots.exhibits import SIDES, paints

if TYPE_CHECKING:
    from nbtools.generation.result import Sound
    from nbtools.parity.forward.audio import AudioComparison

_MOST_ROWS = 2
_DECIBELS = 70


@paints("AudioComparison")
def _performances(figure: Any, exhibit: AudioComparison) -> None:
    sides = [_pictures(sound) if sound else [] for sound in (exhibit.expected, exhibit.actual)]
    grid = figure.subplots(len(sides[0]), 2, squeeze=False, sharex=True, sharey=True)
    is_mel = exhibit.expected.spectrogram is not None
    for row, (name, theirs, _) in enumerate(sides[0]):
        low, high = np.nanmin(theirs), np.nanmax(theirs)
        for axes, pictures in zip(grid[row], sides, strict=True):
            if not pictures:
                axes.text(0.5, 0.5, "did not finish", color=GREY, ha="center", transform=axes.transAxes)
                continue
            _, values, (width, height) = pictures[row]
            scale = {"vmin": max(low, high - _DECIBELS), "vmax": high, "cmap": "magma"}
            axes.imshow(values.T, origin="lower", aspect="auto", extent=(0, width, 0, height), **scale)
        grid[row, 0].set_ylabel(f"{name}, {'mel bin' if is_mel else 'kHz'}", fontsize=9)
    grid[0, 0].set_xlim(0, max(width for pictures in sides for _, _, (width, _) in pictures))
    for top, bottom, side in zip(grid[0], grid[-1], SIDES, strict=True):
        top.set_title(side, fontsize=10)
        bottom.set_xlabel("frames" if is_mel else "seconds")
    if (count := len(exhibit.expected.sequences)) > (shown := len({name.split()[1] for name, _, _ in sides[0]})):
        figure.supxlabel(f"The first {shown} of {count} inputs", fontsize=9, color=GREY)


def _pictures(sound: Sound) -> list[tuple[str, np.ndarray, tuple[float, ...]]]:
    """Each with its name and its extent: the mel frames of speech, or the spectrum of each channel of music."""
    if sound.mels or not (rate := sound.sampling_rate):
        return [(f"row {row}", mel, mel.shape) for row, mel in enumerate(sound.mels[:_MOST_ROWS])]
    named = [
        (f"row {row}{side}", wave)
        for row, clip in enumerate(sound.clips)
        for side, wave in zip((" left", " right") if len(clip) == 2 else ("",), clip, strict=True)
    ]
    return [
        (name, 20 * np.log10(magnitudes(wave) + 1e-9), (len(wave) / rate, rate / 2000))
        for name, wave in named[:_MOST_ROWS]
    ]
