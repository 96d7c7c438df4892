"""Bar charts of a benchmark and a profile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes

from nbtools.base.wording import format_bytes
from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREY, Plot, format_path, format_text
from nbtools.render.results.timing import format_duration, format_rate
from nbtools.session.benchmark import PYTORCH

if TYPE_CHECKING:
    from nbtools.session.benchmark import Benchmark
    from nbtools.session.profile import Profile

_WIDTH = 11
_MAX_BARS = 12
_MAX_LABEL_LENGTH = 48


def plot_benchmark(benchmark: Benchmark) -> Plot:
    """Plot the speed and the size of each benchmarked model."""
    rows = benchmark.rows
    panels: dict[str, tuple[list[Any], Callable[[Any], str]]] = {
        "latency (less is better)": ([row.latency for row in rows], format_duration)
    }
    if any(row.prompt_time for row in rows):
        panels = {
            "prompt time (less is better)": ([row.prompt_time for row in rows], format_duration),
            "tokens per second (more is better)": ([row.tokens_per_second for row in rows], format_rate),
        }
    panels["size"] = [row.size for row in rows], format_bytes
    figure = _create_figure(benchmark.work, len(rows))
    colours = [GREY if row.name == PYTORCH else BLUE for row in rows]
    for axes, (title, (values, label)) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        _draw_bars(axes, title, [row.name for row in rows], values, label, colours)
    return figure


def plot_profile(profile: Profile) -> Plot:
    """Plot the fraction of the time spent in each module and in each operator."""
    panels = {"by module": profile.by_module, "by operator": profile.by_operator}
    figure = _create_figure(profile.work, min(_MAX_BARS, max(map(len, panels.values()))))
    for axes, (title, seconds) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        names, values = list(seconds), list(seconds.values())
        if len(names) > _MAX_BARS:
            last = _MAX_BARS - 1
            names, values = [*names[:last], f"{len(names) - last} others"], [*values[:last], sum(values[last:])]
        _draw_bars(axes, title, names, values, lambda each: f"{each / (profile.seconds or 1):.0%}", [BLUE] * len(names))
    return figure


def _create_figure(title: str, bars: int) -> Plot:
    figure = Plot(figsize=(_WIDTH, 1.1 + 0.33 * bars), layout="constrained")
    figure.suptitle(format_text(title, 135), fontsize=10.5, **AS_TEXT)
    return figure


def _draw_bars(
    axes: Axes,
    title: str,
    names: Sequence[str],
    values: Sequence[float | None],
    label: Callable[[Any], str],
    colours: Sequence[str],
) -> None:
    positions = range(len(names))
    bars = axes.barh(positions, [value or 0 for value in values], color=colours)
    axes.bar_label(bars, ["not timed" if value is None else label(value) for value in values], padding=3, fontsize=9)
    axes.set_yticks(positions, [format_path(name, _MAX_LABEL_LENGTH) for name in names], fontsize=9, **AS_TEXT)
    axes.set(xticks=[], xlim=(0, 1.25 * max(value or 0 for value in values) or 1), ylim=(len(names) - 0.4, -0.6))
    axes.set_title(title, fontsize=10, loc="left")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
