"""A benchmark and a profile as bars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbtools.base.wording import format_bytes
from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREY, Plot, legible, tail
from nbtools.render.timing import duration, rate
from nbtools.session.benchmark import PYTORCH

if TYPE_CHECKING:
    from nbtools.session.benchmark import Benchmark
    from nbtools.session.profile import Profile

_WIDTH = 11
_MOST_BARS = 12
_LONGEST_LABEL = 48


def benchmark_figure(benchmark: Benchmark) -> Plot:
    rows = benchmark.rows
    panels: dict[str, tuple[list[Any], Callable[[Any], str]]] = {
        "latency (less is better)": ([row.latency for row in rows], duration)
    }
    if any(row.prompt_time for row in rows):
        panels = {
            "prompt time (less is better)": ([row.prompt_time for row in rows], duration),
            "tokens per second (more is better)": ([row.tokens_per_second for row in rows], rate),
        }
    panels["size"] = [row.size for row in rows], format_bytes
    figure = _figure(benchmark.work, len(rows))
    colours = [GREY if row.name == PYTORCH else BLUE for row in rows]
    for axes, (title, (values, label)) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        _bars(axes, title, [row.name for row in rows], values, label, colours)
    return figure


def profile_figure(profile: Profile) -> Plot:
    panels = {"by module": profile.by_module, "by operator": profile.by_operator}
    figure = _figure(profile.work, min(_MOST_BARS, max(map(len, panels.values()))))
    for axes, (title, seconds) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        names, values = list(seconds), list(seconds.values())
        if len(names) > _MOST_BARS:
            last = _MOST_BARS - 1
            names, values = [*names[:last], f"{len(names) - last} others"], [*values[:last], sum(values[last:])]
        _bars(axes, title, names, values, lambda each: f"{each / (profile.seconds or 1):.0%}", [BLUE] * len(names))
    return figure


def _figure(title: str, bars: int) -> Plot:
    figure = Plot(figsize=(_WIDTH, 1.1 + 0.33 * bars), layout="constrained")
    figure.suptitle(legible(title, 135), fontsize=10.5, **AS_TEXT)
    return figure


def _bars(
    axes: Any,
    title: str,
    names: Sequence[str],
    values: Sequence[float | None],
    label: Callable[[Any], str],
    colours: Sequence[str],
) -> None:
    places = range(len(names))
    bars = axes.barh(places, [value or 0 for value in values], color=colours)
    axes.bar_label(bars, ["not timed" if value is None else label(value) for value in values], padding=3, fontsize=9)
    axes.set_yticks(places, [tail(name, _LONGEST_LABEL) for name in names], fontsize=9, **AS_TEXT)
    axes.set(xticks=[], xlim=(0, 1.25 * max(value or 0 for value in values) or 1), ylim=(len(names) - 0.4, -0.6))
    axes.set_title(title, fontsize=10, loc="left")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
