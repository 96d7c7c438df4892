"""The page of a prediction: each answer beside its input, and then the outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from nbtools.base.wording import format_count
from nbtools.graph.numbers.statistics import summarize_array
from nbtools.render.page import Block, Cell, Collapsible, Page, Picture, Table, Text, describes
from nbtools.render.previews import encode_thumbnail
from nbtools.render.results.generation import shorten_input

if TYPE_CHECKING:
    from nbtools.tasks.prediction import Answer, Prediction

_MAX_ROWS = 100
_MAX_SCORES = 30
_MAX_PRINTED_VALUES = 64
_PLAIN_SIZE, _MARKED_SIZE = (96, 96), (192, 192)
_BOX_COLOUR = "#ff3b30"
_OVERLAY_OPACITY = 0.6


@describes("Prediction")
def _describe_prediction(prediction: Prediction) -> Page:
    blocks: list[Block] = [Text(prediction.note, "warning")] if prediction.note else []
    rows = [_describe_output(name, value) for name, value in prediction.outputs.items()]
    outputs = Table(("Output", "Type", "Values"), rows)
    if not (answers := prediction.answers):
        return Page(format_count(len(rows), "output"), [*blocks, outputs])
    has_scores, has_pictures = any(each.scores for each in answers), answers[0].picture is not None
    header = [
        *[""] * has_pictures,
        "Input",
        f"Answer, with its {_lower(prediction.measure)}" if has_scores else "Answer",
    ]
    cells: list[list[Cell]] = [
        [*([_draw_picture(each)] if has_pictures else []), shorten_input(each.input), _format_answer(each)]
        for each in answers[:_MAX_ROWS]
    ]
    blocks.append(Table(header, cells))
    if len(answers) > _MAX_ROWS:
        blocks.append(Text(f"The first {_MAX_ROWS} of {len(answers):,} inputs are shown.", "quiet"))
    return Page(format_count(len(answers), "answer"), [*blocks, Collapsible("The outputs", [outputs])])


def _lower(measure: str) -> str:
    return measure[:1].lower() + measure[1:]


def _format_answer(answer: Answer) -> list[str]:
    """Write the text, and a line for each score. A detection has the number of its box."""
    lines = [
        f"{number}. " * bool(answer.boxes) + f"{shorten_input(label)} ({score:.4f})"
        for number, (label, score) in enumerate(answer.scores[:_MAX_SCORES], 1)
    ]
    more = len(answer.scores) - _MAX_SCORES
    return list(filter(None, [answer.text, *lines, f"and {more:,} more" * (more > 0)])) or ["(nothing)"]


def _describe_output(name: str, value: object) -> tuple[str, str, Cell]:
    """Print a small array whole, and of a large one the first values and the range."""
    summary = summarize_array(name, value)
    kind = summary.dtype if summary.shape is None else f"{summary.dtype} {list(summary.shape)}"
    if isinstance(value, np.ndarray) and value.size <= _MAX_PRINTED_VALUES and value.dtype.kind in "biuf":
        return name, kind, np.array2string(value, precision=6, separator=", ").splitlines()
    facts = [] if np.isnan(summary.min) else [f"from {summary.min:.4g} to {summary.max:.4g}"]
    facts += [f"{count:,} {what}" for count, what in ((summary.nans, "NaN"), (summary.infinities, "infinite")) if count]
    return name, kind, list(filter(None, (summary.preview, ", ".join(facts))))


def _draw_picture(answer: Answer) -> Picture:
    """Draw the input image with the answer's overlay and boxes."""
    assert answer.picture is not None
    image = Image.fromarray(answer.picture)
    size = _MARKED_SIZE if answer.boxes or answer.overlay is not None else _PLAIN_SIZE
    image = ImageOps.contain(image, size)
    if answer.overlay is not None and answer.overlay.ndim == 2:
        image = Image.blend(
            image, _colour(answer.overlay).resize(image.size, Image.Resampling.NEAREST), _OVERLAY_OPACITY
        )
    pen = ImageDraw.Draw(image)
    for number, box in enumerate(answer.boxes[:_MAX_SCORES], 1):
        left, top, right, bottom = np.nan_to_num(box).clip(0, 1) * np.tile(np.subtract(image.size, 1), 2)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=_BOX_COLOUR, width=2)
        pen.text((left + 3, top + 1), str(number), "white", stroke_width=1, stroke_fill="black")
    return Picture(encode_thumbnail(image, size), "image/jpeg", shorten_input(answer.input))


def _colour(overlay: np.ndarray) -> Image.Image:
    """Give each class a colour of its own, and run from dark to bright over any other values."""
    from matplotlib import colormaps  # It takes a second to import.

    if overlay.dtype.kind in "iu":
        colours = colormaps["tab20"](np.unique(overlay, return_inverse=True)[1].reshape(overlay.shape) % 20, bytes=True)
    else:
        values = np.nan_to_num(overlay.astype(np.float64), posinf=0, neginf=0)
        colours = colormaps["viridis"]((values - values.min()) / (np.ptp(values) or 1), bytes=True)
    return Image.fromarray(colours[..., :3])
