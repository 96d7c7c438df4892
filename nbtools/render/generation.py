"""How generated text reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.base.wording import counted
from nbtools.render.page import Block, Page, Table, describes

if TYPE_CHECKING:
    from nbtools.generation.result import Generation


@describes("Generation")
def _generation(generation: Generation) -> Page:
    columns = {"Text": generation.text or [str(row.tolist()) for row in generation.sequences]}
    if generation.sequences_scores is not None:
        columns = {"Score": [f"{score:.4f}" for score in generation.sequences_scores], **columns}
    if generation.language and len(generation.language) == len(generation.sequences):
        columns = {"Language": generation.language, **columns}
    header = list(columns) if len(columns) > 1 else [""]
    blocks: list[Block] = [Table(header, list(zip(*columns.values(), strict=True)))]
    for segments in generation.segments or []:
        rows = [(f"{each.start:.2f} s", f"{each.end:.2f} s", each.text) for each in segments]
        blocks.append(Table(("From", "To", "Segment"), rows))
    return Page(f"Generated {counted(len(generation.sequences), 'sequence')}", blocks)
