"""The page of an inspection: what was run, its inputs and outputs, and the steps of a generation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.base.wording import format_count
from nbtools.render.page import Block, Collapsible, Page, Table, Text, describes

if TYPE_CHECKING:
    from nbtools.graph.numbers.results import StepSummary, ValueSummary
    from nbtools.session.inspection import Inspection

_MAX_ROWS = 12
_MAX_TOKENS = 12


@describes("Inspection")
def _describe_inspection(inspection: Inspection) -> Page:
    summaries = inspection.list_interface()
    blocks = _tabulate(("Value", "Type", "Range", "Not finite"), list(map(_describe_value, summaries)), "value")
    if any(each.nans for each in summaries):
        blocks.append(Text("There are NaNs. locate() names the node where they arise.", "warning"))
    if len(steps := inspection.steps) > 1:
        rows = [(str(number), *_describe_step(each.step)) for number, each in enumerate(steps)]
        blocks += _tabulate(("steps[i]", "Step", "New tokens", "KV cache"), rows, "step")
    advice = f"It has {format_count(len(inspection), 'value')}. Index it by name for an array, or click through view()."
    return Page(f"Inspection: {inspection.source}", [*blocks, Text(advice, "quiet")])


def _describe_value(summary: ValueSummary) -> tuple[str, ...]:
    kind = summary.dtype if summary.shape is None else f"{summary.dtype}{list(summary.shape)}"
    digits = ".0f" if "int" in summary.dtype else ".4g"
    span = f"{summary.min:{digits}} to {summary.max:{digits}}" if summary.histogram else summary.preview[:60]
    counts = ((summary.nans, "NaN"), (summary.infinities, "infinite"))
    return summary.name, kind, span, ", ".join(f"{count:,} {word}" for count, word in counts if count)


def _describe_step(step: StepSummary) -> tuple[str, ...]:
    new = step.tokens[len(step.tokens) - step.new_tokens :]
    tokens = "... " * (len(new) > _MAX_TOKENS) + " ".join(map(repr, new[-_MAX_TOKENS:]))
    lengths = (f"{each:,}" for each in (step.cache_length, step.cache_capacity) if each is not None)
    return step.label, tokens, " of ".join(lengths)


def _tabulate(header: tuple[str, ...], rows: list[tuple[str, ...]], noun: str) -> list[Block]:
    filled = [index for index in range(len(header)) if any(row[index] for row in rows)]
    titles, cells = [header[index] for index in filled], [[row[index] for index in filled] for row in rows]
    more = Collapsible(format_count(len(rows) - _MAX_ROWS, f"more {noun}"), [Table(titles, cells[_MAX_ROWS:])])
    return [Table(titles, cells[:_MAX_ROWS]), *[more] * (len(rows) > _MAX_ROWS)]
