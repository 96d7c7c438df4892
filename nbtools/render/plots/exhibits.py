"""The thing itself beside PyTorch's: transcripts, labels, similarities, masks and keypoints."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from matplotlib import colormaps
from matplotlib.patches import Rectangle

from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREEN, GREY, RED, legible

if TYPE_CHECKING:
    from nbtools.parity.measurements import Exhibit
    from nbtools.parity.tasks.embeddings import Similarities
    from nbtools.parity.tasks.general import Labels
    from nbtools.parity.tasks.keypoints import Keypoints
    from nbtools.parity.tasks.masks import Masks
    from nbtools.parity.tasks.transcripts import Transcripts

SIDES = ("PyTorch", "ONNX")
_MOST_ROWS = 4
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
    rows = sorted(range(len(exhibit.expected)), key=lambda row: exhibit.expected[row] == exhibit.actual[row])
    grid = figure.subplots(len(rows[:_MOST_ROWS]), 2, width_ratios=(2, 3), squeeze=False)
    for row, (picture, words) in zip(rows, grid, strict=False):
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
    (grid,) = figure.subplots(1, len(exhibit.rankings), squeeze=False)
    for axes, ranking in zip(grid, exhibit.rankings, strict=True):
        places = np.arange(len(ranking.labels))
        axes.barh(places - 0.2, ranking.expected, 0.4, color=GREY, label=SIDES[0])
        axes.barh(places + 0.2, ranking.actual, 0.4, color=BLUE, label=SIDES[1])
        axes.set_yticks(places, [legible(label, 18) for label in ranking.labels], fontsize=9, **AS_TEXT)
        axes.set_xlabel("probability")
        axes.invert_yaxis()
    grid[0].legend(frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)


@paints("Similarities")
def _similarities(figure: Any, exhibit: Similarities) -> None:
    rows, columns = ([legible(name, 34) for name in names[:_MOST_CELLS]] for names in (exhibit.rows, exhibit.columns))
    is_square = exhibit.rows == exhibit.columns
    low, high = exhibit.expected.min(), exhibit.expected.max()
    for axes, side, values in _sides(figure, exhibit, sharey=True):
        shown = values[:_MOST_CELLS, :_MOST_CELLS]
        axes.imshow(shown, cmap="Blues", vmin=low, vmax=high + (high - low) * 0.7 + 1e-9, aspect="auto")
        for (row, column), value in np.ndenumerate(shown):
            axes.text(column, row, f"{value:.3f}", ha="center", va="center", fontsize=9 if len(columns) < 8 else 7)
        axes.set_title(side, fontsize=10)
        axes.set_xticks(range(len(columns)), range(len(columns)) if is_square else columns, fontsize=9, **AS_TEXT)
        numbered = [f"{name}  {row}" for row, name in enumerate(rows)]
        axes.set_yticks(range(len(rows)), numbered if is_square else rows, fontsize=9, **AS_TEXT)
    figure.supxlabel(legible(exhibit.title, 100), fontsize=9, color=GREY, **AS_TEXT)


@paints("Masks")
def _masks(figure: Any, exhibit: Masks) -> None:
    whole = (0, exhibit.side, exhibit.side, 0)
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
                axes.scatter(x, y, 130, GREEN if label else RED, "*", edgecolors="white")
        for left, top, right, bottom in exhibit.boxes:
            axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor="white"))
        is_off = not np.array_equal(masks, exhibit.expected)
        axes.set(xlim=whole[:2], ylim=whole[2:], xticks=[], yticks=[])
        axes.set_title(side + ", with the differences in red" * is_off, fontsize=10)


@paints("Keypoints")
def _keypoints(figure: Any, exhibit: Keypoints) -> None:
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
