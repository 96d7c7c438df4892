"""How generated text reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.base.wording import counted
from nbtools.render.page import Block, Page, Table, Text, describes

if TYPE_CHECKING:
    from nbtools.generation.generations import Generations
    from nbtools.generation.result import Generation

_MOST_ROWS = 50


@describes("Generation")
def _generation(generation: Generation) -> Page:
    columns = {"Text": _texts(generation)}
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


@describes("Generations")
def _generations(results: Generations) -> Page:
    rows = [
        (str(index), str(stay.slot), f"{stay.start} to {stay.end}", _texts(each)[0])
        for index, (each, stay) in enumerate(zip(results[:_MOST_ROWS], results.stays, strict=False))
    ]
    use = f"{counted(results.steps, 'step')} on {counted(results.slots, 'slot')}, which were {results.use:.0%} in use."
    rest = [Text(f"And {len(results) - _MOST_ROWS} more.", "quiet")] * (len(results) > _MOST_ROWS)
    table = Table(("Prompt", "Slot", "Steps", "Text"), rows)
    return Page(f"Generated for {counted(len(results), 'prompt')}", [Text(use), table, *rest])


def _texts(generation: Generation) -> list[str]:
    """A model with no tokenizer shows its ids."""
    return generation.text or [str(row.tolist()) for row in generation.sequences]
