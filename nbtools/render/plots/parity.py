"""The parity plot: error and KL for each token, and the two texts aligned beneath."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREEN, GREY, ORANGE, RED, Plot, log_bars, visible
from nbtools.render.plots.exhibits import draw_exhibit

if TYPE_CHECKING:
    from nbtools.parity.measurements import OutputGap, Trace
    from nbtools.parity.result import Parity

_WIDTH = 11
_MOST_TOKENS = 56
_SMALLEST_ERROR = 1e-8
_SMALLEST_KL = 1e-14


def parity_figure(parity: Parity, row: int | None) -> Plot:
    if row is not None and (not isinstance(row, int) or not 0 <= row < len(parity.traces)):
        raise Error(f"There is no row {row!r}: this parity has {len(parity.traces)} sequences, counted from 0.")
    figure = Plot(figsize=(_WIDTH, 6.4 if parity.traces else 4.8 if parity.exhibit else 3.6), layout="constrained")
    title = textwrap.fill(" ".join(visible(word, 40) for word in parity.verdict.split()), 135)
    figure.suptitle(title, color=GREEN if parity.ok else RED, fontsize=10.5, **AS_TEXT)
    if parity.traces:
        _draw_trace(figure, parity.traces[parity.telling_row if row is None else row])
    elif parity.exhibit:
        grid = figure.add_gridspec(1, 2, width_ratios=(3.4, 1))
        left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        draw_exhibit(left, parity.exhibit)
        _draw_outputs(right.subplots(), parity.outputs, room=1)
    else:
        _draw_outputs(figure.subplots(), parity.outputs, room=4)
    return figure


def _draw_trace(figure: Plot, trace: Trace) -> None:
    error_axes, kl_axes, text_axes = figure.subplots(3, 1, height_ratios=(3, 2, 2.4))
    shown = _window(trace)
    colours = [GREY if place < trace.prompt_length else BLUE for place in shown]
    beyond = [colour if trace.errors[at] <= trace.allowed else RED for at, colour in zip(shown, colours, strict=True)]
    log_bars(error_axes, shown, trace.errors[shown], beyond, _SMALLEST_ERROR, trace.allowed)
    error_axes.axhline(
        max(trace.allowed, _SMALLEST_ERROR), color=ORANGE, linestyle="--", label="most that rounding explains"
    )
    for colour, label in ((GREY, "prompt, in one pass"), (BLUE, "cached step"), (RED, "beyond rounding")):
        if colour in beyond:
            error_axes.plot([], [], "s", color=colour, label=label)
    error_axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=9)
    error_axes.set(ylabel="largest logit error", xticks=[])
    log_bars(kl_axes, shown, trace.kl[shown], beyond, _SMALLEST_KL, 0)
    kl_axes.set_xticks(shown, [visible(trace.tokens[place]) for place in shown], rotation=90, fontsize=9, **AS_TEXT)
    part = "" if len(shown) == len(trace.tokens) else f" ({shown[0] + 1} to {shown[-1] + 1} of {len(trace.tokens)})"
    kl_axes.set(ylabel="KL (nats)", xlabel=f"after each token, with both models fed PyTorch's text{part}")
    _draw_texts(text_axes, trace)


def _window(trace: Trace) -> np.ndarray:
    """As many positions as can be labelled, around the divergence or else the largest error."""
    centre = trace.prompt_length + trace.divergence.index if trace.divergence else int(trace.errors.argmax())
    start = max(0, min(centre - _MOST_TOKENS // 2, len(trace.tokens) - _MOST_TOKENS))
    return np.arange(start, min(start + _MOST_TOKENS, len(trace.tokens)))


def _draw_texts(axes: Any, trace: Trace) -> None:
    """Each new token in a column of its own, wrapped into at most two lines around the divergence."""
    divergence = trace.divergence
    count = max(len(trace.expected_text), len(trace.actual_text))
    columns = [
        [visible(text[at]) if at < len(text) else "" for text in (trace.expected_text, trace.actual_text)]
        for at in range(count)
    ]
    start = max(0, divergence.index - 8) if divergence and divergence.index > 12 else 0
    x, line, room = 0, 0, 112
    for at in range(start, count):
        width = max(map(len, columns[at])) + 1
        x, line = (0, line + 1) if x + width > room else (x, line)
        if line == 2:
            break
        is_first = divergence is not None and at == divergence.index
        box = {"facecolor": "#fde3e3", "edgecolor": RED, "pad": 1.5} if is_first else None
        for side, token in enumerate(columns[at]):
            y = 2.5 * line + side
            if x == 0:
                axes.text(-1.5, y, ("PyTorch", "ONNX")[side], ha="right", fontsize=9, color=GREY)
            colour = RED if divergence and at >= divergence.index else "black"
            axes.text(x, y, token, family="monospace", fontsize=9.5, color=colour, bbox=box, **AS_TEXT)
        x += width
    caption = f"Running freely, both write the same {count} tokens"
    if divergence:
        caption = (
            f"Running freely, they part at new token {divergence.index + 1}; "
            f"the margin between the top two candidates was {divergence.margin:.2g}"
        )
    axes.set_title(caption, loc="left", fontsize=10)
    axes.set(xlim=(0, room), ylim=(3.9, -0.9))
    axes.axis("off")


def _draw_outputs(axes: Any, gaps: Sequence[OutputGap], room: int) -> None:
    """`room` is how many names fit side by side."""
    shown = sorted(gaps, key=lambda gap: -gap.error / (gap.allowed or 1))[:_MOST_TOKENS]
    places, allowed = np.arange(len(shown)), np.array([gap.allowed for gap in shown])
    colours = [BLUE if gap.error <= gap.allowed else RED for gap in shown]
    log_bars(axes, places, np.array([gap.error for gap in shown]), colours, _SMALLEST_ERROR, allowed.max())
    axes.hlines(allowed, places - 0.45, places + 0.45, ORANGE, "dashed", label="most that rounding explains")
    axes.set_xticks(places, [visible(gap.name, 28) for gap in shown], rotation=90 * (len(shown) > room), **AS_TEXT)
    axes.set_ylabel("largest error")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, fontsize=8)
