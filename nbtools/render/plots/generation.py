"""Plots of generation results: accepted draft tokens, token timestamps, and slot usage in continuous batching."""

from __future__ import annotations

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from nbtools.base.errors import Error
from nbtools.generation.result import Alignment, DraftTrace, Generation, Generations
from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREEN, GREY, ORANGE, Plot, format_token
from nbtools.render.results.generation import summarize_drafts

_MAX_LABELS = 60
_INCHES_PER_LABEL = 0.18
_CHARACTERS_ACROSS = 110
_MAX_LABELLED_SLOTS = 24
_MAX_PLOTTED_TOKENS = 1000
_LABEL: dict[str, Any] = {"color": "white", "size": 8, "ha": "center", "va": "center", **AS_TEXT}


def plot_generation(generation: Generation, row: int) -> Plot:
    """Plot one sequence's draft tokens or its token timestamps, whichever the result has."""
    rows = generation.drafts or generation.alignments
    if rows is None:
        raise Error(
            "Only token timestamps and draft tokens can be plotted. Generate with assistant_model= or "
            "prompt_lookup_num_tokens=, or from a speech model with return_token_timestamps=True."
        )
    if not isinstance(row, int) or not 0 <= row < len(rows):
        raise Error(f"There is no row {row!r}: this result has {len(rows)}, counted from 0.")
    chosen = rows[row]
    return _plot_draft_tokens(chosen) if isinstance(chosen, DraftTrace) else _plot_alignment(chosen)


def _plot_draft_tokens(trace: DraftTrace) -> Plot:
    """Lay the new tokens out as a text, each coloured by where it came from, above the length of each draft."""
    cells = _lay_out_tokens(trace)
    lines = cells[-1][1] + 1
    height = 0.45 * lines
    figure = Plot(figsize=(10, 2.5 + height), layout="constrained")
    text, lengths = figure.subplots(2, 1, height_ratios=(height, 1))
    for (left, line, width), token, draft, is_accepted in zip(
        cells, trace.tokens, trace.draft_tokens, trace.accepted, strict=False
    ):
        colour = GREEN if is_accepted else GREY if draft is None else ORANGE
        text.barh(line, width, 0.5, left, color=colour, edgecolor="white")
        text.text(left + width / 2, line, format_token(token), family="monospace", **_LABEL)
        if draft is not None and not is_accepted:
            style = {**_LABEL, "color": ORANGE, "family": "monospace"}
            text.text(left + width / 2, line - 0.45, format_token(draft), **style)
    text.set(xlim=(0, _CHARACTERS_ACROSS), ylim=(lines - 0.6, -0.7))
    text.set_axis_off()
    shown = f" The first {len(cells):,} are shown." if len(cells) < len(trace.tokens) else ""
    text.set_title(summarize_drafts([trace]) + shown, loc="left", size=10)
    kinds = {GREEN: "accepted draft token", ORANGE: "replaces the rejected draft token above it", GREY: "not drafted"}
    handles = [Patch(color=colour, label=label) for colour, label in kinds.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    lengths.bar(np.arange(len(trace.draft_lengths)) + 1, trace.draft_lengths, color=BLUE)
    lengths.set(xlabel="Pass of the model", ylabel="Draft length")
    lengths.spines[["top", "right"]].set_visible(False)
    for axis in (lengths.xaxis, lengths.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return figure


def _lay_out_tokens(trace: DraftTrace) -> list[tuple[int, int, int]]:
    """Return each token's left edge, line and width, in characters. A cell also fits the draft token above it."""
    cells, left, line = [], 0, 0
    for token, draft in zip(trace.tokens[:_MAX_PLOTTED_TOKENS], trace.draft_tokens, strict=False):
        width = 1 + max(len(format_token(token)), len(format_token(draft or "")))
        if left + width > _CHARACTERS_ACROSS:
            left, line = 0, line + 1
        cells.append((left, line, width))
        left += width
    return cells


def _plot_alignment(alignment: Alignment) -> Plot:
    """Plot each token's timestamp over its cross-attention, below the spectrogram."""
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
