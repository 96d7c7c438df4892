"""Draw a parity check's exhibit: the graph's task outputs, such as labels, masks or audio, beside PyTorch's."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from nbtools.data.metrics import magnitudes
from nbtools.render.plots.canvas import AS_TEXT, BLUE, GREEN, GREY, RED, format_path, format_text

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

    from nbtools.generation.result import Sound
    from nbtools.parity.forward.audio import AudioComparison
    from nbtools.parity.forward.embeddings import Similarities
    from nbtools.parity.forward.general import Labels, Ranking, Scores
    from nbtools.parity.forward.keypoints import Keypoints
    from nbtools.parity.forward.masks import Masks
    from nbtools.parity.forward.transcripts import Transcripts
    from nbtools.parity.measurements import Exhibit


_SIDES = ("PyTorch", "ONNX")
_MAX_TRANSCRIPTS = 8
_MAX_BARS = 16
_FEW_INPUTS = 4
_LABELS_OF_FEW = 3
_INCHES_PER_PAIR = 0.32
_MARGIN_INCHES = 1.1
_MAX_CELLS = 10
_MAX_SPECTROGRAMS = 2
_DYNAMIC_RANGE_DB = 70
_COLOURS = colormaps["tab10"]

Drawer = TypeVar("Drawer", bound=Callable[[Any, Any], None])
_drawers: dict[str, Callable[[Any, Any], None]] = {}


def _draws(class_name: str) -> Callable[[Drawer], Drawer]:
    """Register the function that draws an exhibit. The key is a class name, to avoid importing torch."""

    def register(drawer: Drawer) -> Drawer:
        _drawers[class_name] = drawer
        return drawer

    return register


def draw_exhibit(figure: SubFigure, exhibit: Exhibit) -> None:
    """Fill `figure` with the drawing for this kind of exhibit."""
    _drawers[type(exhibit).__name__](figure, exhibit)


@_draws("Transcripts")
def _draw_transcripts(figure: SubFigure, exhibit: Transcripts) -> None:
    differs = [expected != actual for expected, actual in zip(exhibit.expected, exhibit.actual, strict=True)]
    rows = _choose_rows(figure, differs, _MAX_TRANSCRIPTS, inches_per_row=1.3)
    grid = figure.subplots(len(rows), 2, width_ratios=(1, 3), squeeze=False)
    for row, (picture, words) in zip(rows, grid, strict=True):
        if exhibit.inputs:
            picture.set_title(format_path(exhibit.inputs[row], 24), fontsize=9, loc="left", **AS_TEXT)
        if (source := exhibit.sources[row]).ndim == 1:
            picture.plot(np.arange(len(source)) / (exhibit.sampling_rate or 1), source, color=GREY, linewidth=0.4)
            picture.set(yticks=[], xlabel="seconds" if exhibit.sampling_rate else "samples")
        else:
            _show_pixels(picture, source)
        texts = exhibit.expected[row], exhibit.actual[row]
        for side, text, height in zip(_SIDES, texts, (0.8, 0.15), strict=True):
            colour = RED if text != texts[0] else "black"
            lines = textwrap.fill(format_text(text, 128), 48) or "(nothing)"
            words.text(0.1, height, side, color=GREY, ha="right", va="center", fontsize=9)
            words.text(0.12, height, lines, color=colour, va="center", family="monospace", fontsize=9, **AS_TEXT)
        words.axis("off")


@_draws("Labels")
def _draw_labels(figure: SubFigure, exhibit: Labels) -> None:
    """Draw each input's top labels under its name. All share one scale, and more inputs make the figure taller."""
    differences = [np.abs(np.subtract(each.expected, each.actual)).max() for each in exhibit.rankings]
    shown = [exhibit.rankings[row] for row in _choose_rows(figure, differences, _MAX_BARS, inches_per_row=0)]
    count = _LABELS_OF_FEW if len(shown) <= _FEW_INPUTS else 1
    axes, place, bars = figure.subplots(), 0.0, {}
    for ranking in shown:
        name = _short_name(ranking.input, 56)
        axes.text(0.01, place + 0.1, name, fontsize=9, weight="bold", va="center", in_layout=False, **AS_TEXT)
        for index in sorted({*range(min(count, len(ranking.labels))), ranking.actual_top}):
            place += 1
            bars[place] = _name_label(ranking, index), ranking.expected[index], ranking.actual[index]
        place += 1
    _draw_paired_bars(axes, bars, "{:.3f}")
    where = ", at the token that differs most" * any(each.tokens for each in shown)
    axes.set(xlim=(0, 1.12), ylim=(place - 0.3, -0.5), xticks=np.linspace(0, 1, 5), xlabel=f"probability{where}")
    _grow_figure(figure, _INCHES_PER_PAIR * place)


def _name_label(ranking: Ranking, index: int) -> str:
    return format_text(f"{format_text(ranking.token, 12)}/" * bool(ranking.tokens) + ranking.labels[index], 26)


@_draws("Scores")
def _draw_scores(figure: SubFigure, exhibit: Scores) -> None:
    differences = np.abs(np.subtract(exhibit.expected, exhibit.actual)).tolist()
    rows, axes = _choose_rows(figure, differences, _MAX_BARS, _INCHES_PER_PAIR), figure.subplots()
    bars = [(_short_name(exhibit.inputs[row], 34), exhibit.expected[row], exhibit.actual[row]) for row in rows]
    _draw_paired_bars(axes, dict(enumerate(bars)), "{:.3g}")
    axes.set(xlabel="score", xmargin=0.15)


def _draw_paired_bars(axes: Axes, bars: Mapping[float, tuple[str, float, float]], number_format: str) -> None:
    """Draw a name, PyTorch's bar and the graph's bar at each place, from the top down."""
    names, *sides = zip(*bars.values(), strict=True)
    places = np.array(list(bars))
    for side, values, offset, colour in zip(_SIDES, sides, (-0.22, 0.22), (GREY, BLUE), strict=True):
        drawn = axes.barh(places + offset, np.nan_to_num(values, posinf=0, neginf=0), 0.44, color=colour, label=side)
        axes.bar_label(drawn, list(map(number_format.format, values)), padding=3, fontsize=9)
    axes.set_yticks(places, names, fontsize=9, **AS_TEXT)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)


def _short_name(name: str, max_length: int) -> str:
    """Shorten an input's name. A path keeps its end, and a text both ends, since two may differ only at one."""
    if "/" in name and " " not in name:
        return format_path(name, max_length)
    shown, end = format_text(name, sys.maxsize), max_length // 3
    return shown if len(shown) <= max_length else f"{shown[: max_length - end - 1]}…{shown[-end:]}"


def _choose_rows(figure: SubFigure, differences: Sequence[float], max_rows: int, inches_per_row: float) -> list[int]:
    """Choose the rows that differ most, in input order. Resize the figure for them, and say if any are left out."""
    rows = sorted(
        np.argsort(-np.nan_to_num(np.array(differences, float), nan=np.inf), kind="stable")[:max_rows].tolist()
    )
    if len(rows) < len(differences):
        _add_caption(figure, f"The {len(rows)} of {len(differences)} inputs on which the two sides differ most")
    _grow_figure(figure, inches_per_row * len(rows))
    return rows


def _grow_figure(figure: SubFigure, inches: float) -> None:
    """Make the whole figure tall enough for that many inches of content."""
    whole = figure.figure
    whole.set_figheight(max(whole.get_figheight(), _MARGIN_INCHES + inches))


def _add_caption(figure: SubFigure, text: str) -> None:
    figure.supxlabel(textwrap.fill(text, 100), fontsize=9, color=GREY, **AS_TEXT)


def _caption_shown_input(figure: SubFigure, exhibit: Masks | Keypoints) -> None:
    others = f", where the two sides differ most of {len(exhibit.inputs)} inputs" * (len(exhibit.inputs) > 1)
    _add_caption(figure, _short_name(exhibit.inputs[exhibit.row], 60) + others)


@_draws("Similarities")
def _draw_similarities(figure: SubFigure, exhibit: Similarities) -> None:
    rows, columns = (
        [_short_name(name, 26) for name in names[:_MAX_CELLS]] for names in (exhibit.rows, exhibit.columns)
    )
    is_square = exhibit.rows == exhibit.columns
    low, high = exhibit.expected.min(), exhibit.expected.max()
    is_stacked, is_upright = len(columns) > _FEW_INPUTS, not is_square and sum(map(len, columns)) > 24
    _grow_figure(figure, (1 + is_stacked) * (0.3 * len(rows) + 0.3) + 1.6 * is_upright)
    for axes, side, values in _split_sides(figure, exhibit, is_stacked, sharex=True, sharey=True):
        shown = values[:_MAX_CELLS, :_MAX_CELLS]
        axes.imshow(shown, cmap="Blues", vmin=low, vmax=high + (high - low) * 0.7 + 1e-9, aspect="auto")
        for (row, column), value in np.ndenumerate(shown):
            axes.text(column, row, f"{value:.3f}", ha="center", va="center", fontsize=9)
        axes.set_title(side, fontsize=10)
        names = [str(column) for column in range(len(columns))] if is_square else columns
        axes.set_xticks(range(len(columns)), names, fontsize=9, rotation=90 * is_upright, **AS_TEXT)
        numbered = [f"{name}  {row}" for row, name in enumerate(rows)]
        axes.set_yticks(range(len(rows)), numbered if is_square else rows, fontsize=9, **AS_TEXT)
    count = max(exhibit.expected.shape)
    _add_caption(
        figure, format_text(exhibit.title, 100) + f" (the first {_MAX_CELLS} of {count})" * (count > _MAX_CELLS)
    )


@_draws("Masks")
def _draw_masks(figure: SubFigure, exhibit: Masks) -> None:
    whole = (0, exhibit.side, exhibit.side, 0)
    _caption_shown_input(figure, exhibit)
    for axes, side, masks in _split_sides(figure, exhibit):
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


@_draws("Keypoints")
def _draw_keypoints(figure: SubFigure, exhibit: Keypoints) -> None:
    _caption_shown_input(figure, exhibit)
    for axes, side, points in _split_sides(figure, exhibit):
        _show_pixels(axes, exhibit.pixels)
        for index, (point, expected) in enumerate(zip(points, exhibit.expected, strict=True)):
            axes.plot(*np.stack([expected, point]).T, color=RED)
            x, y = point
            axes.scatter(x, y, 110, [_COLOURS(index % 10)], edgecolors="white", zorder=3)
            axes.text(x, y, str(index), color="white", fontsize=7, ha="center", va="center", zorder=4)
        axes.set_title(side, fontsize=10)


def _split_sides(
    figure: SubFigure, exhibit: Any, is_stacked: bool = False, **shared: Any
) -> Iterator[tuple[Axes, str, np.ndarray]]:
    """Split the figure in two, and yield the axes, name and values of PyTorch's side and of the graph's."""
    halves = figure.subplots(2, 1, **shared) if is_stacked else figure.subplots(1, 2, **shared)
    return zip(halves, _SIDES, (exhibit.expected, exhibit.actual), strict=True)


def _show_pixels(axes: Axes, pixels: np.ndarray) -> None:
    """Show the model's input image, rescaled from its normalised range."""
    picture = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    picture = picture.transpose(1, 2, 0) if len(picture) == 3 else picture[0]
    axes.imshow(picture, cmap="gray", extent=(0, picture.shape[1], picture.shape[0], 0))
    axes.set(xticks=[], yticks=[])


@_draws("AudioComparison")
def _draw_spectrograms(figure: SubFigure, exhibit: AudioComparison) -> None:
    sides = [_compute_spectrograms(result) if result else [] for result in (exhibit.expected, exhibit.actual)]
    grid = figure.subplots(len(sides[0]), 2, squeeze=False, sharex=True, sharey=True)
    is_mel = exhibit.expected.spectrogram is not None
    for row, (name, expected, _) in enumerate(sides[0]):
        low, high = np.nanmin(expected), np.nanmax(expected)
        for axes, pictures in zip(grid[row], sides, strict=True):
            if not pictures:
                axes.text(0.5, 0.5, "did not finish", color=GREY, ha="center", transform=axes.transAxes)
                continue
            _, values, (width, height) = pictures[row]
            scale = {"vmin": max(low, high - _DYNAMIC_RANGE_DB), "vmax": high, "cmap": "magma"}
            axes.imshow(values.T, origin="lower", aspect="auto", extent=(0, width, 0, height), **scale)
        grid[row, 0].set_ylabel(f"{name}, {'mel bin' if is_mel else 'kHz'}", fontsize=9)
    grid[0, 0].set_xlim(0, max(width for pictures in sides for _, _, (width, _) in pictures))
    for top, bottom, side in zip(grid[0], grid[-1], _SIDES, strict=True):
        top.set_title(side, fontsize=10)
        bottom.set_xlabel("frames" if is_mel else "seconds")
    if (count := len(exhibit.expected.sequences)) > (shown := len({name.split()[1] for name, _, _ in sides[0]})):
        figure.supxlabel(f"The first {shown} of {count} inputs", fontsize=9, color=GREY)


def _compute_spectrograms(result: Sound) -> list[tuple[str, np.ndarray, tuple[float, ...]]]:
    """Return the name, values and extent of each spectrogram: the model's mel frames, or one for each channel."""
    if result.mels or not (rate := result.sampling_rate):
        return [(f"row {row}", mel, mel.shape) for row, mel in enumerate(result.mels[:_MAX_SPECTROGRAMS])]
    named = [
        (f"row {row}{side}", wave)
        for row, clip in enumerate(result.clips)
        for side, wave in zip((" left", " right") if len(clip) == 2 else ("",), clip, strict=True)
    ]
    return [
        (name, 20 * np.log10(magnitudes(wave) + 1e-9), (len(wave) / rate, rate / 2000))
        for name, wave in named[:_MAX_SPECTROGRAMS]
    ]
