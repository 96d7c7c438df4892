"""Plots of a located fault (error by module) and of a blame (sensitivity ranking and Pareto front)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter

from nbtools.base.wording import format_bytes, format_count
from nbtools.parity.sensitivity.repair import BEFORE, HIGHER
from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREY, ORANGE, RED, Plot, draw_log_bars, format_path, format_text
from nbtools.render.results.diagnosis import label_location

if TYPE_CHECKING:
    from nbtools.parity.locate.location import Location
    from nbtools.parity.sensitivity.blame import Blame, Point
    from nbtools.parity.sensitivity.budget_search import Search

_WIDTH = 11
_MIN_ERROR = 1e-8
_MAX_LABELS = 40
_MAX_BARS = 15
_VERTICAL_LABEL: dict[str, Any] = {"rotation": 90, "ha": "right", "va": "top", "fontsize": 8, "color": GREY}


def plot_location(location: Location) -> Plot:
    """Plot each module's error in execution order, with the first mismatch in red."""
    figure = Plot(figsize=(_WIDTH, 4.8), layout="constrained")
    axes, depths = figure.subplots(), location.depths
    title = f"The fault is in {format_text(label_location(location), 90)}"
    figure.suptitle(title, color=RED, fontsize=11, **AS_TEXT)
    if not depths:
        axes.axis("off")
        return figure
    first = next((index for index, depth in enumerate(depths) if depth is location.first), len(depths))
    colours = [
        RED if index == first else BLUE if each.error <= location.allowed else GREY for index, each in enumerate(depths)
    ]
    errors = np.array([max(depth.error, 2 * _MIN_ERROR) for depth in depths])
    draw_log_bars(axes, np.arange(len(depths)), errors, colours, _MIN_ERROR, location.allowed)
    axes.axhline(location.allowed, color=ORANGE, linestyle="--", label="tolerance")
    for colour, label in ((BLUE, f"matches {location.reference}"), (RED, "first mismatch"), (GREY, "later mismatches")):
        if colour in colours:
            axes.plot([], [], "s", color=colour, label=label)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=9)
    stride = -(-len(depths) // _MAX_LABELS)
    places = range(first % stride, len(depths), stride)
    axes.set_xticks(
        places,
        [format_path(depths[index].node or depths[index].module or "(top)", 30) for index in places],
        rotation=90,
        fontsize=8,
        **AS_TEXT,
    )
    for index, tick in zip(places, axes.get_xticklabels(), strict=True):
        if index == first:
            tick.set(color=RED, fontweight="bold")
    axes.set_ylabel("relative error of the output")
    return figure


def plot_blame(blame: Blame) -> Plot:
    """Plot the most sensitive modules beside the Pareto front of error against size."""
    figure = Plot(figsize=(_WIDTH, 4.4), layout="constrained")
    count = format_count(blame.count, blame.unit)
    title = f"{format_text(blame.surgery.name, 60)}: {blame.measure} {blame.kl:.2g} over {count}"
    figure.suptitle(title, fontsize=11, **AS_TEXT)
    ranking_axes, curve_axes = figure.subplots(1, 2)
    _draw_ranking(ranking_axes, blame)
    _draw_pareto_front(curve_axes, blame)
    for axes in (ranking_axes, curve_axes):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_search(search: Search) -> Plot:
    """Plot the curve of error against size, with the budget and the chosen point."""
    figure = Plot(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    scale, unit = _choose_size_unit(search.nbytes_before)
    points = [point for point in search.curve if 0 < point.kl < np.inf and point.nbytes < search.nbytes_before]
    sizes = [point.nbytes / scale for point in points]
    axes.plot(sizes, [point.kl for point in points], "o-", color=BLUE, markersize=4, label="measured")
    label = f"chosen: {format_bytes(search.nbytes)}, {search.measure} {search.kl:.2g}"
    axes.plot(search.nbytes / scale, search.kl, "*", color=RED, markersize=16, label=label)
    if search.max_kl:
        axes.axhline(search.max_kl, color=ORANGE, linestyle="--", label=f"budget: {search.max_kl:g}")
    if search.max_bytes:
        label = f"budget: {format_bytes(search.max_bytes)}"
        axes.axvline(min(search.max_bytes, search.nbytes_before) / scale, color=ORANGE, linestyle=":", label=label)
    axes.set(xscale="log", yscale="log" if points else "linear", ylabel=f"{search.measure} on held-out data")
    axes.set_xlabel(f"weights ({unit}); before the step, {format_bytes(search.nbytes_before)}")
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter(), major_locator=MaxNLocator(7))
    axes.set_title("Quality against size", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    return figure


def _choose_size_unit(nbytes: int) -> tuple[float, str]:
    return (1e6, "MB") if nbytes >= 1e6 else (1e3, "kB")


def _draw_ranking(axes: Axes, blame: Blame) -> None:
    shown = blame.ranking[:_MAX_BARS]
    errors = np.array([entry.kl for entry in shown])
    longest = 1.1 * (errors[np.isfinite(errors)].max(initial=0) or 1)
    bars = axes.barh(range(len(shown)), errors.clip(max=longest), color=[RED, *[BLUE] * (len(shown) - 1)])
    axes.bar_label(bars, [f"{error:.2g}" for error in errors], padding=3, fontsize=8)
    axes.set_yticks(
        range(len(shown)), [format_path(entry.module or "(top)", 40) for entry in shown], fontsize=9, **AS_TEXT
    )
    axes.set(xlim=(0, 1.1 * longest), ylim=(len(shown) - 0.4, -0.6), xlabel=f"{blame.measure} with this module alone")
    axes.set_title(
        f"The {len(shown)} most sensitive of {format_count(len(blame.ranking), 'module')}", loc="left", fontsize=10
    )


def _draw_pareto_front(axes: Axes, blame: Blame) -> None:
    full = blame.curve[-1].nbytes
    scale, unit = _choose_size_unit(full)
    points = [point for point in blame.curve if 0 < point.kl < np.inf]
    axes.plot([point.nbytes / scale for point in points], [point.kl for point in points], "o-", color=BLUE)
    axes.axvline(full / scale, color=GREY, linestyle="--")
    axes.text(full / scale, 0.98, "before the step ", transform=axes.get_xaxis_transform(), **_VERTICAL_LABEL)
    last_labelled_kl = np.inf
    for point in points:
        # Skip the labels that would overlap.
        if point.kl < last_labelled_kl / 1.6:
            last_labelled_kl = point.kl
            place = (point.nbytes / scale, point.kl)
            axes.annotate(_label_point(point), place, (7, 3), textcoords="offset points", fontsize=8, **AS_TEXT)
    axes.set(
        yscale="log" if points else "linear", xlim=(0, 1.1 * max(each.nbytes for each in blame.curve) / scale or 1)
    )
    axes.set(xlabel=f"weights ({unit})", ylabel=blame.measure)
    axes.set_title("Pareto front: keeping sensitive modules at higher precision", loc="left", fontsize=10)


def _label_point(point: Point) -> str:
    """Say how many modules a point of the Pareto front keeps at higher precision, or excludes from the step."""
    counts = ((len(point.mixture.named(form)), word) for form, word in ((HIGHER, "more precise"), (BEFORE, "excluded")))
    return ", ".join(f"{count} {word}" for count, word in counts if count) or "the step"
