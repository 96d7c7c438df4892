"""The parity plot: error and KL for each token above the two generated texts, or the error of each output."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from nbtools.base.errors import Error
from nbtools.render.plots.canvas import (
    AS_TEXT,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Plot,
    draw_log_bars,
    format_text,
    format_token,
)
from nbtools.render.plots.exhibits import draw_exhibit

if TYPE_CHECKING:
    from nbtools.parity.measurements import Exhibit, OutputGap, Trace
    from nbtools.parity.result import Parity

# At 100 dpi the figure is 700 px wide, so its text can still be read in a narrow notebook.
_WIDTH = 7
_TITLE_LENGTH = 84
_INCHES_PER_TITLE_LINE = 0.18
_ERROR_INCHES = 1.6
_INCHES_PER_CHARACTER = 0.075
_MAX_TOKENS = 40
_LINE_LENGTH = 72
_LINE_LENGTH_BESIDE_PICTURE = 48
_MIN_ERROR = 1e-8
_MIN_KL = 1e-14


def plot_parity(parity: Parity, row: int | None) -> Plot:
    """Plot a parity check. For generated text, `row` picks the sequence; by default it is the most informative."""
    if row is not None and (not isinstance(row, int) or not 0 <= row < len(parity.traces)):
        raise Error(f"There is no row {row!r}: this parity has {len(parity.traces)} sequences, counted from 0.")
    figure = Plot(figsize=(_WIDTH, 6 if parity.traces else 3.4), layout="constrained")
    title = textwrap.wrap(" ".join(format_token(word, 40) for word in parity.verdict.split()), _TITLE_LENGTH)
    figure.suptitle("\n".join(title), color=GREEN if parity.ok else RED, fontsize=10, **AS_TEXT)
    if parity.traces:
        _draw_trace(figure, parity, parity.telling_row if row is None else row)
    elif parity.exhibit:
        _draw_exhibit_above_errors(figure, parity, parity.exhibit)
    elif parity.budget is not None and parity.kl is not None:
        _draw_budget(figure.subplots(), {"logits": parity.kl}, parity.budget, "mean KL (nats)")
    elif parity.budget is not None:
        distances = {output.name: 1 - output.cosine for output in parity.outputs}
        _draw_budget(figure.subplots(), distances, parity.budget, "1 - cosine")
    else:
        _draw_outputs(figure.subplots(), parity.outputs)
    figure.set_figheight(figure.get_figheight() + _INCHES_PER_TITLE_LINE * len(title))
    return figure


def _draw_exhibit_above_errors(figure: Plot, parity: Parity, exhibit: Exhibit) -> None:
    """Give the exhibit the whole width and the height that it asks for, and add the errors beneath it."""
    grid = figure.add_gridspec(2, 1)
    above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1]).subplots()
    draw_exhibit(above, exhibit)
    if parity.budget is None:
        _draw_outputs(below, parity.outputs)
    else:
        _draw_budget(below, {"mean": exhibit.harm}, parity.budget, exhibit.measure)
    upright = max((len(each.get_text()) for each in below.get_xticklabels() if each.get_rotation()), default=0)
    heights = figure.get_figheight(), _ERROR_INCHES + _INCHES_PER_CHARACTER * upright
    grid.set_height_ratios(heights)
    figure.set_figheight(sum(heights))


def _draw_trace(figure: Plot, parity: Parity, row: int) -> None:
    """Draw the logit error, or a lossy graph's mean KLs, above the KL at each position and the two texts."""
    trace = parity.traces[row]
    grid = figure.add_gridspec(3, 2, height_ratios=(3, 2, 2.4), width_ratios=(1, 4))
    error_axes, kl_axes = figure.add_subplot(grid[0, :]), figure.add_subplot(grid[1, :])
    text_axes = figure.add_subplot(grid[2, :] if trace.picture is None else grid[2, 1])
    if trace.picture is not None:
        picture_axes = figure.add_subplot(grid[2, 0], xticks=[], yticks=[])
        picture_axes.imshow(trace.picture)
    shown = _choose_positions(trace)
    colours = [GREY if position < trace.prompt_length else BLUE for position in shown]
    if parity.budget is None:
        colours = _mark_red(colours, ~(trace.errors[shown] <= trace.allowed))
        draw_log_bars(error_axes, shown, trace.errors[shown], colours, _MIN_ERROR, trace.allowed)
        error_axes.axhline(max(trace.allowed, _MIN_ERROR), color=ORANGE, linestyle="--", label="tolerance")
        _draw_legend(error_axes, colours, "above tolerance")
        error_axes.set(ylabel="largest logit error", xticks=[])
        draw_log_bars(kl_axes, shown, trace.kl[shown], colours, _MIN_KL, 0)
    else:
        _draw_means(error_axes, parity, parity.budget)
        # The budget is for the mean, so single positions of a good model exceed it too.
        colours = _mark_red(colours, (trace.kl[shown] > parity.budget) & (parity.finding == "damaged"))
        floor = _choose_floor(trace.kl[shown], parity.budget)
        draw_log_bars(kl_axes, shown, trace.kl[shown], colours, floor, parity.budget)
        kl_axes.axhline(max(parity.budget, floor), color=ORANGE, linestyle="--", label="budget for the mean")
        _draw_legend(kl_axes, colours, "above budget")
    kl_axes.set_xticks(
        shown, [format_token(trace.tokens[position]) for position in shown], rotation=90, fontsize=9, **AS_TEXT
    )
    span = "" if len(shown) == len(trace.tokens) else f" ({shown[0] + 1} to {shown[-1] + 1} of {len(trace.tokens)})"
    kl_axes.set(ylabel="KL (nats)", xlabel=f"after each token, teacher-forced on PyTorch's text{span}")
    _draw_texts(text_axes, trace)


def _mark_red(colours: list[str], is_over: np.ndarray) -> list[str]:
    return [RED if over else colour for colour, over in zip(colours, is_over, strict=True)]


def _draw_legend(axes: Axes, colours: list[str], red_label: str) -> None:
    for colour, label in ((GREY, "prefill"), (BLUE, "decode step"), (RED, red_label)):
        if colour in colours:
            axes.plot([], [], "s", color=colour, label=label)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=9)


def _choose_floor(errors: np.ndarray, budget: float) -> float:
    """Start a log scale low enough for the budget and for most of the bars."""
    return max(_MIN_KL, min(budget or np.inf, float(np.median(np.nan_to_num(errors, nan=1, posinf=1)))) / 100)


def _draw_means(axes: Axes, parity: Parity, budget: float) -> None:
    """Draw the mean KL over all positions, which the verdict is on, and then that of each sequence."""
    means = {"all": parity.kl or 0.0}
    means |= {f"row {row}": float(trace.kl.mean()) for row, trace in enumerate(parity.traces)}
    means |= {f"text {number}": float(passage.kl.mean()) for number, passage in enumerate(parity.passages, 1)}
    _draw_budget(axes, means, budget, "mean KL (nats)", may_be_red=parity.finding == "damaged")


def _draw_budget(axes: Axes, errors: Mapping[str, float], budget: float, measure: str, may_be_red: bool = True) -> None:
    names = list(errors)[:_MAX_TOKENS]
    positions, values = (
        np.arange(len(names)),
        np.nan_to_num([errors[name] for name in names], nan=np.inf, posinf=np.inf),
    )
    floor = _choose_floor(values, budget)
    draw_log_bars(
        axes, positions, values, _mark_red([BLUE] * len(names), (values > budget) & may_be_red), floor, budget
    )
    axes.axhline(max(budget, floor), color=ORANGE, linestyle="--", label=f"budget {budget:g}")
    _label_bars(axes, [format_text(name, 28) for name in names])
    axes.set_ylabel(measure)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=9)


def _label_bars(axes: Axes, labels: Sequence[str]) -> None:
    """Name each bar, upright if the names would overlap. A single bar does not fill the width."""
    is_upright = len(labels) * max(map(len, labels)) > _LINE_LENGTH
    axes.set_xticks(range(len(labels)), labels, rotation=90 * is_upright, fontsize=9, **AS_TEXT)
    if len(labels) == 1:
        axes.set_xlim(-2, 2)


def _choose_positions(trace: Trace) -> np.ndarray:
    """Choose as many positions as can be labelled: around the divergence, a fault, or else the first new token."""
    centre = trace.prompt_length if trace.errors.max() <= trace.allowed else int(trace.errors.argmax())
    centre = trace.prompt_length + trace.divergence.index if trace.divergence else centre
    start = max(0, min(centre - _MAX_TOKENS // 2, len(trace.tokens) - _MAX_TOKENS))
    return np.arange(start, min(start + _MAX_TOKENS, len(trace.tokens)))


def _draw_texts(axes: Axes, trace: Trace) -> None:
    """Draw both texts token by token in aligned columns, on at most two lines around the divergence."""
    divergence = trace.divergence
    count = max(len(trace.expected_text), len(trace.actual_text))
    columns = [
        [format_token(text[index]) if index < len(text) else "" for text in (trace.expected_text, trace.actual_text)]
        for index in range(count)
    ]
    start = max(0, divergence.index - 4) if divergence and divergence.index > 8 else 0
    x, line = 0, 0
    line_length = _LINE_LENGTH if trace.picture is None else _LINE_LENGTH_BESIDE_PICTURE
    for index in range(start, count):
        width = max(map(len, columns[index])) + 1
        x, line = (0, line + 1) if x + width > line_length else (x, line)
        if line == 2:
            break
        is_first = divergence is not None and index == divergence.index
        box = {"facecolor": "#fde3e3", "edgecolor": RED, "pad": 1.5} if is_first else None
        for side, token in enumerate(columns[index]):
            y = 2.5 * line + side
            if x == 0:
                axes.text(-1.5, y, ("PyTorch", "ONNX")[side], ha="right", fontsize=9, color=GREY)
            colour = RED if divergence and index >= divergence.index else "black"
            axes.text(x, y, token, family="monospace", fontsize=9.5, color=colour, bbox=box, **AS_TEXT)
        x += width
    caption = f"Without teacher forcing, both generate the same {count} tokens"
    if divergence:
        caption = (
            f"Without teacher forcing, they diverge at new token {divergence.index + 1};\n"
            f"the margin between the top two candidates was {divergence.margin:.2g}"
        )
    axes.set_title(caption, loc="left", fontsize=10)
    axes.set(xlim=(0, line_length), ylim=(3.9, -0.9))
    axes.axis("off")


def _draw_outputs(axes: Axes, outputs: Sequence[OutputGap]) -> None:
    """Draw each output's error against its tolerance."""
    shown = sorted(outputs, key=lambda output: -output.error / (output.allowed or 1))[:_MAX_TOKENS]
    positions, allowed = np.arange(len(shown)), np.array([output.allowed for output in shown])
    colours = [BLUE if output.error <= output.allowed else RED for output in shown]
    draw_log_bars(axes, positions, np.array([output.error for output in shown]), colours, _MIN_ERROR, allowed.max())
    axes.hlines(allowed, positions - 0.45, positions + 0.45, ORANGE, "dashed", label="tolerance")
    _label_bars(axes, [format_token(output.name, 28) for output in shown])
    axes.set_ylabel("largest error")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=9)
