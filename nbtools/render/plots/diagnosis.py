"""Error against depth for a located fault; the ranking and the curve for a blame."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.wording import format_count
from nbtools.parity.sensitivity.repair import BEFORE, HIGHER
from nbtools.render.diagnosis import named
from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREY, ORANGE, RED, Plot, legible, log_bars, tail

if TYPE_CHECKING:
    from nbtools.parity.locate.location import Location
    from nbtools.parity.sensitivity.blame import Blame, Point

_WIDTH = 11
_SMALLEST_ERROR = 1e-8
_MOST_LABELS = 40
_MOST_BARS = 15


def location_figure(location: Location) -> Plot:
    figure = Plot(figsize=(_WIDTH, 4.8), layout="constrained")
    axes, depths = figure.subplots(), location.depths
    title = f"The fault is in {legible(named(location.module), 90)}"
    figure.suptitle(title, color=RED, fontsize=11, **AS_TEXT)
    if not depths:
        axes.axis("off")
        return figure
    first = next((at for at, depth in enumerate(depths) if depth is location.first), len(depths))
    colours = [
        RED if at == first else BLUE if each.error <= location.allowed else GREY for at, each in enumerate(depths)
    ]
    errors = np.array([max(depth.error, 2 * _SMALLEST_ERROR) for depth in depths])
    log_bars(axes, np.arange(len(depths)), errors, colours, _SMALLEST_ERROR, location.allowed)
    axes.axhline(location.allowed, color=ORANGE, linestyle="--", label="most that rounding explains")
    for colour, label in ((BLUE, "matches PyTorch"), (RED, "first to depart"), (GREY, "after that")):
        if colour in colours:
            axes.plot([], [], "s", color=colour, label=label)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=9)
    stride = -(-len(depths) // _MOST_LABELS)
    places = range(first % stride, len(depths), stride)
    axes.set_xticks(
        places, [tail(depths[at].module or "(top)", 30) for at in places], rotation=90, fontsize=8, **AS_TEXT
    )
    for at, tick in zip(places, axes.get_xticklabels(), strict=True):
        if at == first:
            tick.set(color=RED, fontweight="bold")
    axes.set_ylabel("relative error of the output")
    return figure


def blame_figure(blame: Blame) -> Plot:
    figure = Plot(figsize=(_WIDTH, 4.4), layout="constrained")
    title = f"{legible(blame.surgery.name, 60)}: {blame.measure} {blame.kl:.2g} over {format_count(blame.count, blame.unit)}"
    figure.suptitle(title, fontsize=11, **AS_TEXT)
    ranking_axes, curve_axes = figure.subplots(1, 2)
    _draw_ranking(ranking_axes, blame)
    _draw_curve(curve_axes, blame)
    for axes in (ranking_axes, curve_axes):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_ranking(axes: Any, blame: Blame) -> None:
    shown = blame.ranking[:_MOST_BARS]
    harms = np.array([share.kl for share in shown])
    longest = 1.1 * (harms[np.isfinite(harms)].max(initial=0) or 1)
    bars = axes.barh(range(len(shown)), harms.clip(max=longest), color=[RED, *[BLUE] * (len(shown) - 1)])
    axes.bar_label(bars, [f"{harm:.2g}" for harm in harms], padding=3, fontsize=8)
    axes.set_yticks(range(len(shown)), [tail(share.module or "(top)", 40) for share in shown], fontsize=9, **AS_TEXT)
    axes.set(xlim=(0, 1.1 * longest), ylim=(len(shown) - 0.4, -0.6), xlabel=f"{blame.measure} with this module alone")
    axes.set_title(f"The worst {len(shown)} of {format_count(len(blame.ranking), 'module')}", loc="left", fontsize=10)


def _draw_curve(axes: Any, blame: Blame) -> None:
    full = blame.curve[-1].nbytes
    scale, unit = (1e6, "MB") if full >= 1e6 else (1e3, "kB")
    points = [point for point in blame.curve if 0 < point.kl < np.inf]
    axes.plot([point.nbytes / scale for point in points], [point.kl for point in points], "o-", color=BLUE)
    axes.axvline(full / scale, color=GREY, linestyle="--")
    axes.text(full / scale, 0.98, "before the step ", transform=axes.get_xaxis_transform(), **_UPRIGHT)
    labelled = np.inf
    for point in points:
        # Points that lie close would print over each other.
        if point.kl < labelled / 1.6:
            place, labelled = (point.nbytes / scale, point.kl), point.kl
            axes.annotate(_spared(point), place, (7, 3), textcoords="offset points", fontsize=8, **AS_TEXT)
    axes.set(
        yscale="log" if points else "linear", xlim=(0, 1.1 * max(each.nbytes for each in blame.curve) / scale or 1)
    )
    axes.set(xlabel=f"weights ({unit})", ylabel=blame.measure)
    axes.set_title("Sparing the modules that are cheapest for their harm", loc="left", fontsize=10)


_UPRIGHT = {"rotation": 90, "ha": "right", "va": "top", "fontsize": 8, "color": GREY}


def _spared(point: Point) -> str:
    counts = ((len(point.mixture.named(form)), word) for form, word in ((HIGHER, "finer"), (BEFORE, "excluded")))
    return ", ".join(f"{count} {word}" for count, word in counts if count) or "the step"
