"""How the chapters of a report read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.render.page import Page, Text, describe, describes, plot_picture

if TYPE_CHECKING:
    from nbtools.session.report import ChapterTitle, ParityChapter, StepChapter


@describes("ChapterTitle")
def _title(title: ChapterTitle) -> Page:
    return Page(title.text)


@describes("ParityChapter")
def _parity(chapter: ParityChapter) -> Page:
    if chapter.parity is None:
        return Page("Parity", [Text(f"Parity was not measured. {chapter.obstacle}", "warning")])
    return Page("Parity", [*describe(chapter.parity).blocks, plot_picture(chapter.parity.plot())])


@describes("StepChapter")
def _step(chapter: StepChapter) -> Page:
    """The panes that follow tell the diff, so it is left out here unless there are none."""
    page, diff = describe(chapter.step), chapter.step.diff
    blocks = [block for block in page.blocks if not diff or block != describe(diff)]
    return Page(f"Step {chapter.number}. {page.title}", blocks)
