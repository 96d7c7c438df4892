"""Plots of generation results: token timestamps against the audio, and slot usage in continuous batching."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from nbtools.base.errors import Error
from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREEN, ORANGE, Plot, format_token

if TYPE_CHECKING:
    from nbtools.generation.result import Generation, Generations


_MAX_LABELS = 60
_INCHES_PER_LABEL = 0.18
_CHARACTERS_ACROSS = 110
_MAX_LABELLED_SLOTS = 24
_LABEL: dict[str, Any] = {"color": "white", "size": 8, "ha": "center", "va": "center", **AS_TEXT}


def plot_alignment(generation: Generation, row: int) -> Plot:
    """Plot each token's timestamp over its cross-attention, below the spectrogram."""
    if generation.alignments is None:
        raise Error(
            "Only token timestamps can be plotted. Generate from a speech model with return_token_timestamps=True."
        )
    if not isinstance(row, int) or not 0 <= row < len(generation.alignments):
        raise Error(f"There is no row {row!r}: this result has {len(generation.alignments)}, counted from 0.")
    alignment = generation.alignments[row]
    count = len(alignment.tokens)
    bins, frames = alignment.spectrogram.shape
    seconds = frames * alignment.seconds_per_frame
    labelled = np.arange(0, count, 1 + count // _MAX_LABELS)
    height = max(2, _INCHES_PER_LABEL * len(labelled))
    figure = Plot(figsize=(11, 2.4 + height), layout="constrained")
    audio, tokens = figure.subplots(2, 1, sharex=True, height_ratios=(1.5, height))
    audio.imshow(alignment.spectrogram, origin="lower", aspect="auto", extent=(0, seconds, 0, bins), cmap="magma")
    audio.vlines(alignment.times, 0, bins, "white", linewidth=0.5, alpha=0.7)
    audio.set(ylabel="mel band", yticks=[], title="When each token was spoken")
    if alignment.attention is not None:
        strongest = alignment.attention.max(axis=1, keepdims=True).clip(min=1e-9)
        tokens.imshow(
            alignment.attention / strongest, aspect="auto", extent=(0, seconds, count - 0.5, -0.5), cmap="Blues"
        )
        tokens.plot([], [], "s", color="#2171b5", label="cross-attention of the alignment heads")
    tokens.plot(alignment.times, np.arange(count), "o", color=ORANGE, markersize=4, label="token timestamp")
    tokens.set_yticks(labelled, [format_token(alignment.tokens[index]) for index in labelled], fontsize=9, **AS_TEXT)
    tokens.set(xlabel="seconds", xlim=(0, seconds), ylim=(max(count, 1) - 0.5, -0.5))
    tokens.legend(loc="upper right", fontsize=9)
    return figure


def plot_slots(results: Generations) -> Plot:
    """Plot which prompt occupied each slot at each decode step."""
    figure = Plot(figsize=(9, 1.3 + 0.35 * min(results.slots, _MAX_LABELLED_SLOTS)), layout="constrained")
    axes = figure.subplots()
    steps = max(1, results.steps)
    colours = [cycle((BLUE, GREEN)) for _ in range(results.slots)]
    for index, stay in sorted(enumerate(results.stays), key=lambda pair: pair[1].start):
        length = stay.end - stay.start
        if not length:
            axes.plot(stay.start, stay.slot, "D", color=ORANGE, clip_on=False, label="finished at prefill")
            continue
        axes.barh(stay.slot, length, left=stay.start, color=next(colours[stay.slot]), edgecolor="white")
        max_length = _CHARACTERS_ACROSS * length // steps - len(str(index)) - 2
        if max_length >= -1 and results.slots <= _MAX_LABELLED_SLOTS:
            label = f"{index} {format_token(stay.label, max_length)}" if stay.label and max_length > 3 else str(index)
            axes.text(stay.start + length / 2, stay.slot, label, **_LABEL)
    axes.set(xlabel="Decode step", ylabel="Slot", xlim=(0, steps), ylim=(results.slots - 0.5, -0.5))
    axes.set_title(f"The slots were {results.use:.0%} in use", loc="left")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if axes.lines:
        axes.legend(handles=axes.lines[:1], loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)
    return figure
