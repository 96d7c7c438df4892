"""Continuous batching over time: which prompt held each slot at each step."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING, Any

from matplotlib.ticker import MaxNLocator

from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREEN, ORANGE, Plot, visible

if TYPE_CHECKING:
    from nbtools.generation.result import Generations

_CHARACTERS_ACROSS = 110
_MOST_LABELLED_SLOTS = 24
_LABEL: dict[str, Any] = {"color": "white", "size": 8, "ha": "center", "va": "center", **AS_TEXT}


def slots_figure(results: Generations) -> Plot:
    figure = Plot(figsize=(9, 1.3 + 0.35 * min(results.slots, _MOST_LABELLED_SLOTS)), layout="constrained")
    axes, steps = figure.subplots(), max(1, results.steps)
    colours = [cycle((BLUE, GREEN)) for _ in range(results.slots)]
    for index, stay in sorted(enumerate(results.stays), key=lambda pair: pair[1].start):
        length = stay.end - stay.start
        if not length:
            axes.plot(stay.start, stay.slot, "D", color=ORANGE, clip_on=False, label="ended with its prompt's pass")
            continue
        axes.barh(stay.slot, length, left=stay.start, color=next(colours[stay.slot]), edgecolor="white")
        room = _CHARACTERS_ACROSS * length // steps - len(str(index)) - 2
        if room >= -1 and results.slots <= _MOST_LABELLED_SLOTS:
            label = f"{index} {visible(stay.label, room)}" if stay.label and room > 3 else str(index)
            axes.text(stay.start + length / 2, stay.slot, label, **_LABEL)
    axes.set(xlabel="Step of the decoder", ylabel="Slot", xlim=(0, steps), ylim=(results.slots - 0.5, -0.5))
    axes.set_title(f"The slots were {results.use:.0%} in use", loc="left")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if axes.lines:
        axes.legend(handles=axes.lines[:1], loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)
    return figure
