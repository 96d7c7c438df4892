"""The plot of an evaluation. It shows figures only, and none of the user's data."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from nbtools.base.wording import format_bytes
from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREY, RED, Plot, format_text
from nbtools.render.results.evaluation import capitalize, format_value, summarize_evaluation

if TYPE_CHECKING:
    from nbtools.evaluation.estimates import Estimate, Interval
    from nbtools.evaluation.result import Evaluation

_WIDTH = 11


def plot_evaluation(evaluation: Evaluation) -> Plot:
    """Plot each metric, the difference in the first that both sides have, and the latency."""
    figure = Plot(figsize=(_WIDTH, 3.9), layout="constrained")
    figure.suptitle(textwrap.fill(format_text(summarize_evaluation(evaluation), 400), 135), fontsize=10.5, **AS_TEXT)
    estimates = list(evaluation.estimates.values())
    paired = [each for each in estimates if each.outcome][:1]
    panels = iter(figure.subplots(1, len(estimates) + len(paired) + 1, squeeze=False)[0])
    other = textwrap.fill(evaluation.reference_name, 10)
    for estimate in estimates:
        _draw_metric(next(panels), estimate, other)
        if paired and estimate is paired[0]:
            _draw_difference(next(panels), estimate, evaluation.reference_name)
    _draw_latency(next(panels), evaluation)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8.5)
    return figure


def _draw_point(axes: Axes, x: int, value: float, interval: Interval | None, colour: str, label: str) -> None:
    if not np.isfinite(value):
        axes.text(x, 0.5, "not finite", color=RED, ha="center", transform=axes.get_xaxis_transform())
        return
    if interval:
        axes.plot([x, x], interval, "_-", color=colour, markersize=10)
    axes.plot([x], [value], "o", color=colour)
    axes.annotate(label, (x, value), (6, 0), textcoords="offset points", va="center", fontsize=8.5)


def _draw_metric(axes: Axes, estimate: Estimate, other: str) -> None:
    sides = [("ONNX", estimate.value, estimate.interval, BLUE)]
    if estimate.outcome:
        sides.insert(0, (other, estimate.reference_value, estimate.reference_interval, GREY))
    else:
        axes.axhline(estimate.reference_value, color=GREY, linestyle="--", linewidth=1)
    for x, (_, value, interval, colour) in enumerate(sides):
        _draw_point(axes, x, value, interval, colour, format_value(estimate, value))
    axes.set_xticks(range(len(sides)), [side[0] for side in sides])
    axes.set_xlim(-0.4, len(sides) - 0.1)
    better = "more" if estimate.metric.is_higher_better else "less"
    axes.set_title(f"{capitalize(estimate.metric.title)}\n({better} is better)", fontsize=9.5)
    _format_axis(axes, estimate)


def _draw_difference(axes: Axes, estimate: Estimate, other: str) -> None:
    axes.axhline(0, color=GREY, linestyle="--", linewidth=1)
    colour = RED if estimate.outcome == "worse" else BLUE
    _draw_point(axes, 0, estimate.difference, estimate.difference_interval, colour, str(estimate.outcome))
    axes.set_xticks([0], [textwrap.fill(f"ONNX minus {other}", 14)])
    axes.set_xlim(-0.4, 0.9)
    axes.set_title("Difference\n(95% interval)", fontsize=9.5)
    _format_axis(axes, estimate)


def _format_axis(axes: Axes, estimate: Estimate) -> None:
    if estimate.metric.is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-4, 5))


def _draw_latency(axes: Axes, evaluation: Evaluation) -> None:
    positions = np.arange(len(evaluation.latency))
    for shift, latency, colour, name, size in (
        (-0.2, evaluation.reference_latency, GREY, evaluation.reference_name, evaluation.reference_size),
        (0.2, evaluation.latency, BLUE, "ONNX", evaluation.size),
    ):
        label = textwrap.fill(f"{name}, {format_bytes(size)}", 22)
        axes.bar(positions + shift, [1000 * each for each in latency.values()], 0.4, color=colour, label=label)
    axes.set_xticks(positions, list(evaluation.latency))
    axes.margins(y=0.4)
    axes.set_title(f"Latency in ms\n(one {evaluation.latency_unit})", fontsize=9.5)
    axes.legend(loc="upper left", frameon=False, fontsize=8)
