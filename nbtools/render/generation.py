"""How generated text reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbtools.base.wording import format_count
from nbtools.render.exhibits import shorten_input
from nbtools.render.page import Block, Page, Table, Text, describes

if TYPE_CHECKING:
    from nbtools.generation.result import Generation, Generations

_MOST_ROWS = 50
_MORE_TOKENS = "For the rest, allow more new tokens (max_new_tokens)."


@describes("Generation")
def describe_generation(generation: Generation, inputs: Sequence[str] = ()) -> Page:
    """With several `inputs`, each stands beside the rows that were generated from it."""
    columns = {"Text": _texts(generation)}
    if generation.sequences_scores is not None:
        columns = {"Score": [f"{score:.4f}" for score in generation.sequences_scores], **columns}
    if generation.language and len(generation.language) == len(generation.sequences):
        columns = {"Language": generation.language, **columns}
    if len(inputs) > 1:
        copies = len(generation.sequences) // len(inputs)
        columns = {"Input": [shorten_input(each) for each in inputs for _ in range(copies)], **columns}
    cut = generation.reached_limit or []
    if any(cut) and len(cut) > 1:
        columns = {"Row": [str(row) for row in range(len(cut))], **columns}
    header = list(columns) if len(columns) > 1 else [""]
    blocks: list[Block] = [Table(header, list(zip(*columns.values(), strict=True)))]
    blocks += warn_of_limit(cut, "text", "the token limit", _MORE_TOKENS)
    for segments in generation.segments or []:
        rows = [(f"{each.start:.2f} s", f"{each.end:.2f} s", each.text) for each in segments]
        blocks.append(Table(("From", "To", "Segment"), rows))
    return Page(f"Generated {format_count(len(generation.sequences), 'sequence')}", blocks)


@describes("Generations")
def _generations(results: Generations) -> Page:
    rows = [
        (str(index), str(stay.slot), f"{stay.start} to {stay.end}", _texts(each)[0])
        for index, (each, stay) in enumerate(zip(results[:_MOST_ROWS], results.stays, strict=False))
    ]
    use = f"{format_count(results.steps, 'step')} on {format_count(results.slots, 'slot')}, which were {results.use:.0%} in use."
    rest = [Text(f"And {len(results) - _MOST_ROWS} more.", "quiet")] * (len(results) > _MOST_ROWS)
    table = Table(("Prompt", "Slot", "Steps", "Text"), rows)
    cut = warn_of_limit([any(each.reached_limit or []) for each in results], "text", "the token limit", _MORE_TOKENS)
    return Page(f"Generated for {format_count(len(results), 'prompt')}", [Text(use), table, *rest, *cut])


def warn_of_limit(reached: Sequence[bool], noun: str, limit: str, advice: str) -> list[Block]:
    """A warning that names the rows that were cut, if any were."""
    rows = [str(row) for row, is_cut in enumerate(reached) if is_cut]
    if not rows:
        return []
    if len(rows) == len(reached):
        subject = f"The {noun}" if len(rows) == 1 else f"Every {noun}"
    else:
        more = f" and {len(rows) - _MOST_ROWS} more" * (len(rows) > _MOST_ROWS)
        subject = f"The {noun} in row{'s' * (len(rows) > 1)} {', '.join(rows[:_MOST_ROWS])}{more}"
    return [Text(f"{subject} was cut off at {limit}. {advice}", "warning")]


def _texts(generation: Generation) -> list[str]:
    """A model with no tokenizer shows its ids."""
    return generation.text or [str(row.tolist()) for row in generation.sequences]
