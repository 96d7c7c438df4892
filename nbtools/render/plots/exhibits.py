"""The thing itself beside PyTorch's: transcripts, labels, similarities, masks and keypoints."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from matplotlib import colormaps
from matplotlib.patches import Rectangle

from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREEN, GREY, RED, legible, tail

if TYPE_CHECKING:
    from nbtools.parity.forward.embeddings import Similarities
    from nbtools.parity.forward.general import Labels, Ranking, Scores
    from nbtools.parity.forward.keypoints import Keypoints
    from nbtools.parity.forward.masks import Masks
    from nbtools.parity.forward.transcripts import Transcripts
    from nbtools.parity.measurements import Exhibit

SIDES = ("PyTorch", "ONNX")
_MOST_TRANSCRIPTS = 8
_MOST_BARS = 16
_MARGIN_INCHES = 1.4
_MOST_CELLS = 10
_COLOURS = colormaps["tab10"]

Painter = TypeVar("Painter", bound=Callable[[Any, Any], None])
_painters: dict[str, Callable[[Any, Any], None]] = {}


def paints(class_name: str) -> Callable[[Painter], Painter]:
    """Register how an exhibit fills a figure. It goes by class name, since importing the classes imports torch."""

    def register(painter: Painter) -> Painter:
        _painters[class_name] = painter
        return painter

    return register


def draw_exhibit(figure: Any, exhibit: Exhibit) -> None:
    _painters[type(exhibit).__name__](figure, exhibit)


@paints("Transcripts")
def _transcripts(figure: Any, exhibit: Transcripts) -> None:
    differs = [theirs != ours for theirs, ours in zip(exhibit.expected, exhibit.actual, strict=True)]
    rows = _choose_rows(figure, differs, _MOST_TRANSCRIPTS, inches_per_row=1.2)
    grid = figure.subplots(len(rows), 2, width_ratios=(2, 3), squeeze=False)
    for row, (picture, words) in zip(rows, grid, strict=True):
        if exhibit.inputs:
            picture.set_title(tail(exhibit.inputs[row], 44), fontsize=9, loc="left", **AS_TEXT)
        if (source := exhibit.sources[row]).ndim == 1:
            picture.plot(np.arange(len(source)) / (exhibit.sampling_rate or 1), source, color=GREY, linewidth=0.4)
            picture.set(yticks=[], xlabel="seconds" if exhibit.sampling_rate else "samples")
        else:
            _show_pixels(picture, source)
        texts = exhibit.expected[row], exhibit.actual[row]
        for side, text, height in zip(SIDES, texts, (0.7, 0.3), strict=True):
            colour = RED if text != texts[0] else "black"
            lines = textwrap.fill(legible(text, 128), 66) or "(nothing)"
            words.text(0.1, height, side, color=GREY, ha="right", va="center", fontsize=9)
            words.text(0.12, height, lines, color=colour, va="center", family="monospace", fontsize=9.5, **AS_TEXT)
        words.axis("off")


@paints("Labels")
def _labels(figure: Any, exhibit: Labels) -> None:
    gaps = [np.abs(np.subtract(each.expected, each.actual)).max() for each in exhibit.rankings]
    shown = [exhibit.rankings[row] for row in _choose_rows(figure, gaps, _MOST_BARS, inches_per_row=0.45)]
    axes = _paired_bars(
        figure,
        [each.input for each in shown],
        [(each.expected[0], _bar_label(each, 0)) for each in shown],
        [(each.actual[each.actual_top], _bar_label(each, each.actual_top)) for each in shown],
    )
    where = ", at the token that differs most" * any(each.tokens for each in shown)
    axes.set(xlim=(0, 1.45), xticks=np.linspace(0, 1, 5), xlabel=f"probability of the top label{where}")


def _bar_label(ranking: Ranking, place: int) -> str:
    return legible(f"{ranking.token}/" * bool(ranking.tokens) + ranking.labels[place], 24)


@paints("Scores")
def _scores(figure: Any, exhibit: Scores) -> None:
    gaps = np.abs(np.subtract(exhibit.expected, exhibit.actual)).tolist()
    rows = _choose_rows(figure, gaps, _MOST_BARS, inches_per_row=0.45)
    sides = ([(side[row], f"{side[row]:.3g}") for row in rows] for side in (exhibit.expected, exhibit.actual))
    _paired_bars(figure, [exhibit.inputs[row] for row in rows], *sides).set(xlabel="score", xmargin=0.15)


def _paired_bars(figure: Any, inputs: Sequence[str], *sides: Sequence[tuple[float, str]]) -> Any:
    """For each input, a bar for PyTorch and one for the graph, each with a label at its end."""
    axes, places = figure.subplots(), np.arange(len(inputs))
    for side, bars, offset, colour in zip(SIDES, sides, (-0.2, 0.2), (GREY, BLUE), strict=True):
        lengths = np.nan_to_num([length for length, _ in bars], posinf=0, neginf=0)
        drawn = axes.barh(places + offset, lengths, 0.4, color=colour, label=side)
        axes.bar_label(drawn, [label for _, label in bars], padding=3, fontsize=8, **AS_TEXT)
    axes.set_yticks(places, [_short_name(name, 44) for name in inputs], fontsize=9, **AS_TEXT)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return axes


def _short_name(name: str, longest: int) -> str:
    """A text is known by its start, and a path by its end."""
    return tail(name, longest) if "/" in name and " " not in name else legible(name, longest)


def _choose_rows(figure: Any, differences: Sequence[float], most: int, inches_per_row: float) -> list[int]:
    """The rows to draw, in their order. Where not all fit, the figure says that it has those that differ most."""
    rows = sorted(np.argsort(-np.nan_to_num(np.array(differences, float), nan=np.inf), kind="stable")[:most].tolist())
    if len(rows) < len(differences):
        _caption(figure, f"The {len(rows)} of {len(differences)} inputs on which the two sides differ most")
    whole = figure.figure
    whole.set_figheight(max(whole.get_figheight(), _MARGIN_INCHES + inches_per_row * len(rows)))
    return rows


def _caption(figure: Any, text: str) -> None:
    figure.supxlabel(text, fontsize=9, color=GREY, **AS_TEXT)


def _name_the_one_shown(figure: Any, exhibit: Masks | Keypoints) -> None:
    others = f", where the two sides differ most of {len(exhibit.inputs)} inputs" * (len(exhibit.inputs) > 1)
    _caption(figure, _short_name(exhibit.inputs[exhibit.row], 60) + others)


@paints("Similarities")
def _similarities(figure: Any, exhibit: Similarities) -> None:
    rows, columns = (
        [_short_name(name, 34) for name in names[:_MOST_CELLS]] for names in (exhibit.rows, exhibit.columns)
    )
    is_square = exhibit.rows == exhibit.columns
    low, high = exhibit.expected.min(), exhibit.expected.max()
    for axes, side, values in _sides(figure, exhibit, sharey=True):
        shown = values[:_MOST_CELLS, :_MOST_CELLS]
        axes.imshow(shown, cmap="Blues", vmin=low, vmax=high + (high - low) * 0.7 + 1e-9, aspect="auto")
        for (row, column), value in np.ndenumerate(shown):
            axes.text(column, row, f"{value:.3f}", ha="center", va="center", fontsize=9 if len(columns) < 8 else 7)
        axes.set_title(side, fontsize=10)
        names, angle = (range(len(columns)), 0) if is_square else (columns, 90 * (sum(map(len, columns)) > 32))
        axes.set_xticks(range(len(columns)), names, fontsize=9, rotation=angle, **AS_TEXT)
        numbered = [f"{name}  {row}" for row, name in enumerate(rows)]
        axes.set_yticks(range(len(rows)), numbered if is_square else rows, fontsize=9, **AS_TEXT)
    count = max(exhibit.expected.shape)
    _caption(figure, legible(exhibit.title, 100) + f" (the first {_MOST_CELLS} of {count})" * (count > _MOST_CELLS))


@paints("Masks")
def _masks(figure: Any, exhibit: Masks) -> None:
    whole = (0, exhibit.side, exhibit.side, 0)
    _name_the_one_shown(figure, exhibit)
    for axes, side, masks in _sides(figure, exhibit):
        if exhibit.pixels is not None:
            _show_pixels(axes, exhibit.pixels)
        for prompt, mask in enumerate(masks):
            axes.imshow(mask[..., None] * np.array(_COLOURS(prompt % 10, 0.6)), extent=whole)
            if mask.any() and not mask.all():
                axes.contour(
                    mask, [0.5], colors="white", linewidths=1, extent=(0, exhibit.side, 0, exhibit.side), origin="lower"
                )
            axes.imshow((mask != exhibit.expected[prompt])[..., None] * np.array([1.0, 0, 0, 1]), extent=whole)
        for x, y, label in exhibit.points.reshape(-1, 3):
            if label in (0, 1):
                axes.scatter(x, y, 130, GREEN if label else RED, marker="*", edgecolors="white")
        for left, top, right, bottom in exhibit.boxes:
            axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor="white"))
        is_off = not np.array_equal(masks, exhibit.expected)
        axes.set(xlim=whole[:2], ylim=whole[2:], xticks=[], yticks=[])
        axes.set_title(side + ", with the differences in red" * is_off, fontsize=10)


@paints("Keypoints")
def _keypoints(figure: Any, exhibit: Keypoints) -> None:
    _name_the_one_shown(figure, exhibit)
    for axes, side, points in _sides(figure, exhibit):
        _show_pixels(axes, exhibit.pixels)
        for index, (point, theirs) in enumerate(zip(points, exhibit.expected, strict=True)):
            axes.plot(*np.stack([theirs, point]).T, color=RED)
            axes.scatter(*point, 110, [_COLOURS(index % 10)], edgecolors="white", zorder=3)
            axes.text(*point, str(index), color="white", fontsize=7, ha="center", va="center", zorder=4)
        axes.set_title(side, fontsize=10)


def _sides(figure: Any, exhibit: Any, **sharing: bool) -> Iterator[tuple[Any, str, np.ndarray]]:
    return zip(figure.subplots(1, 2, **sharing), SIDES, (exhibit.expected, exhibit.actual), strict=True)


def _show_pixels(axes: Any, pixels: np.ndarray) -> None:
    """What the model saw, stretched back from its normalised range."""
    picture = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    picture = picture.transpose(1, 2, 0) if len(picture) == 3 else picture[0]
    axes.imshow(picture, cmap="gray", extent=(0, picture.shape[1], picture.shape[0], 0))
    axes.set(xticks=[], yticks=[])
