"""How the two sides' results read, task by task. What only a picture can show is left to the plot."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.render.page import Page, Table, describes

if TYPE_CHECKING:
    from nbtools.parity.measurements import Exhibit
    from nbtools.parity.tasks.general import Labels
    from nbtools.parity.tasks.transcripts import Transcripts


@describes("Exhibit")
def _exhibit(exhibit: Exhibit) -> Page:
    return Page("")


@describes("Transcripts")
def _transcripts(exhibit: Transcripts) -> Page:
    rows = [(str(row), *both) for row, both in enumerate(zip(exhibit.expected, exhibit.actual, strict=True))]
    return Page("", [Table(("Row", "PyTorch", "ONNX"), rows)])


@describes("Labels")
def _labels(exhibit: Labels) -> Page:
    rows = [(each.labels[0], f"{each.expected[0]:.4f}", f"{each.actual[0]:.4f}") for each in exhibit.rankings]
    return Page("", [Table(("Top label", "PyTorch", "ONNX"), rows)])
