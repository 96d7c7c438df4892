"""How the two sides' results read, task by task: each beside its input, in order. Pictures are left to the plot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbtools.base.wording import format_count
from nbtools.render.page import Page, Table, Text, describes

if TYPE_CHECKING:
    from nbtools.parity.forward.embeddings import Similarities
    from nbtools.parity.forward.general import Labels, Ranking, Scores
    from nbtools.parity.forward.keypoints import Keypoints
    from nbtools.parity.forward.masks import Masks
    from nbtools.parity.forward.transcripts import Transcripts
    from nbtools.parity.measurements import Exhibit

_MOST_ROWS = 100
_MOST_TOKENS = 64
_LONGEST_INPUT = 100


def shorten_input(text: str) -> str:
    """Without its middle, since paths and texts alike may differ only at their end."""
    half = _LONGEST_INPUT // 2
    return text if len(text) <= _LONGEST_INPUT else f"{text[:half]} … {text[3 - half :]}"


def _by_input(header: Sequence[str], inputs: Sequence[str], cells: Sequence[Sequence[str]]) -> Page:
    names = inputs or [f"input {row}" for row in range(len(cells))]
    rows = [(shorten_input(name), *each) for name, each in zip(names, cells, strict=True)]
    rest = [Text(f"The first {_MOST_ROWS} of {format_count(len(rows), 'input')} are shown.", "quiet")]
    return Page("", [Table(("Input", *header), rows[:_MOST_ROWS]), *rest * (len(rows) > _MOST_ROWS)])


@describes("Exhibit")
def _exhibit(exhibit: Exhibit) -> Page:
    return Page("")


@describes("Transcripts")
def _transcripts(exhibit: Transcripts) -> Page:
    return _by_input(("PyTorch", "ONNX"), exhibit.inputs, list(zip(exhibit.expected, exhibit.actual, strict=True)))


@describes("Labels")
def _labels(exhibit: Labels) -> Page:
    cells = [_token_labels(each) if each.tokens else _top_labels(each) for each in exhibit.rankings]
    return _by_input(("PyTorch", "ONNX"), [each.input for each in exhibit.rankings], cells)


def _top_labels(ranking: Ranking) -> tuple[str, str]:
    top = ranking.actual_top
    return f"{ranking.labels[0]} ({ranking.expected[0]:.4f})", f"{ranking.labels[top]} ({ranking.actual[top]:.4f})"


def _token_labels(ranking: Ranking) -> tuple[str, str]:
    """All of PyTorch's labels, and those of the graph that differ."""
    changed = [f"{each.token}/{each.actual}" for each in ranking.tokens if each.actual != each.expected]
    theirs = _listed([f"{each.token}/{each.expected}" for each in ranking.tokens])
    return theirs, f"the same, except {_listed(changed)}" if changed else "the same"


def _listed(tokens: Sequence[str]) -> str:
    return " ".join(tokens[:_MOST_TOKENS]) + f" and {len(tokens) - _MOST_TOKENS} more" * (len(tokens) > _MOST_TOKENS)


@describes("Scores")
def _scores(exhibit: Scores) -> Page:
    cells = [(f"{theirs:.4f}", f"{ours:.4f}") for theirs, ours in zip(exhibit.expected, exhibit.actual, strict=True)]
    return _by_input(("PyTorch", "ONNX"), exhibit.inputs, cells)


@describes("Similarities")
def _similarities(exhibit: Similarities) -> Page:
    """For each column, the row that suits it best: an image's text, or an input's nearest neighbour."""
    is_square = exhibit.rows == exhibit.columns
    if is_square and len(exhibit.rows) < 2:
        return Page("")

    def best(values: np.ndarray, column: int) -> str:
        row = int(np.where(is_square & (np.arange(len(values)) == column), -np.inf, values[:, column]).argmax())
        return f"{shorten_input(exhibit.rows[row])} ({values[row, column]:.4f})"

    cells = [(best(exhibit.expected, column), best(exhibit.actual, column)) for column in range(len(exhibit.columns))]
    found = "Nearest input (cosine)" if is_square else "Best text (probability)"
    return _by_input((f"{found}, PyTorch", "ONNX"), exhibit.columns, cells)


@describes("Masks")
def _masks(exhibit: Masks) -> Page:
    return _by_input(("Mean IoU with PyTorch's masks",), exhibit.inputs, [[f"{each:.4f}"] for each in exhibit.overlaps])


@describes("Keypoints")
def _keypoints(exhibit: Keypoints) -> Page:
    cells = [(f"{(moved == 0).sum()} of {len(moved)}", f"{moved.max():.0f}") for moved in exhibit.distances]
    return _by_input(("Keypoints in PyTorch's place", "Farthest off, in pixels"), exhibit.inputs, cells)
