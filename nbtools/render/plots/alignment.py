"""Whisper's tokens against the audio: when each was spoken, over where the decoder looked."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtools.base.errors import Error
from nbtools.render.plots.canvas import AS_TEXT, ORANGE, Plot, visible

if TYPE_CHECKING:
    from nbtools.generation.result import Generation

_MOST_LABELS = 60
_INCHES_PER_LABEL = 0.18


def alignment_figure(generation: Generation, row: int) -> Plot:
    if generation.alignments is None:
        raise Error("Only Whisper's token timestamps can be plotted. Generate with return_token_timestamps=True.")
    if not isinstance(row, int) or not 0 <= row < len(generation.alignments):
        raise Error(f"There is no row {row!r}: this result has {len(generation.alignments)}, counted from 0.")
    alignment = generation.alignments[row]
    count, (bins, frames) = len(alignment.tokens), alignment.spectrogram.shape
    seconds, labelled = frames * alignment.seconds_per_frame, np.arange(0, count, 1 + count // _MOST_LABELS)
    height = max(2, _INCHES_PER_LABEL * len(labelled))
    figure = Plot(figsize=(11, 2.4 + height), layout="constrained")
    sound, tokens = figure.subplots(2, 1, sharex=True, height_ratios=(1.5, height))
    sound.imshow(alignment.spectrogram, origin="lower", aspect="auto", extent=(0, seconds, 0, bins), cmap="magma")
    sound.vlines(alignment.times, 0, bins, "white", linewidth=0.5, alpha=0.7)
    sound.set(ylabel="mel band", yticks=[], title="When each token was spoken")
    if alignment.attention is not None:
        strongest = alignment.attention.max(axis=1, keepdims=True).clip(min=1e-9)
        tokens.imshow(
            alignment.attention / strongest, aspect="auto", extent=(0, seconds, count - 0.5, -0.5), cmap="Blues"
        )
        tokens.plot([], [], "s", color="#2171b5", label="cross-attention of the alignment heads")
    tokens.plot(alignment.times, np.arange(count), "o", color=ORANGE, markersize=4, label="token timestamp")
    tokens.set_yticks(labelled, [visible(alignment.tokens[index]) for index in labelled], fontsize=9, **AS_TEXT)
    tokens.set(xlabel="seconds", xlim=(0, seconds), ylim=(max(count, 1) - 0.5, -0.5))
    tokens.legend(loc="upper right", fontsize=9)
    return figure
