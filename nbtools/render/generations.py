"""How the results of continuous batching read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.base.wording import counted
from nbtools.render.page import Page, Table, Text, describes

if TYPE_CHECKING:
    from nbtools.generation.generations import Generations

_MOST_ROWS = 50


@describes("Generations")
def _generations(results: Generations) -> Page:
    rows = [
        (str(index), str(stay.slot), f"{stay.start} to {stay.end}", (each.text or [str(each.sequences[0].tolist())])[0])
        for index, (each, stay) in enumerate(zip(results[:_MOST_ROWS], results.stays, strict=False))
    ]
    use = f"{counted(results.steps, 'step')} on {counted(results.slots, 'slot')}, which were {results.use:.0%} in use."
    rest = [Text(f"And {len(results) - _MOST_ROWS} more.", "quiet")] * (len(results) > _MOST_ROWS)
    table = Table(("Prompt", "Slot", "Steps", "Text"), rows)
    return Page(f"Generated for {counted(len(results), 'prompt')}", [Text(use), table, *rest])
