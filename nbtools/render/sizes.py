"""The size account: the total, the largest weights, and the copies."""

from __future__ import annotations

from collections.abc import Iterator

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.analysis.sizes import Duplicate, SizeAccount, Weight
from nbtools.render.page import Block, Page, Table, Text, describes

_MOST_DUPLICATES = 10
_MOST_COPIES = 3


@describes("SizeAccount")
def sizes_page(account: SizeAccount) -> Page:
    if not account.total_bytes:
        return Page("No weights")
    title = f"{format_bytes(account.total_bytes)} of weights in {format_count(len(account.weights), 'tensor')}"
    return Page(title, [*_breakdowns(account), _largest(account), *_duplicates(account)])


def _breakdowns(account: SizeAccount) -> Iterator[Block]:
    for heading, totals in (("By part", account.bytes_by_part), ("By type", account.bytes_by_dtype)):
        if len(totals) > 1:
            yield Text(f"{heading}: {', '.join(f'{name} {format_bytes(size)}' for name, size in totals.items())}")


def _largest(account: SizeAccount) -> Table:
    total, several_parts = account.total_bytes, len(account.bytes_by_part) > 1
    rows = [
        (
            _name(weight, several_parts),
            weight.module,
            weight.type,
            format_bytes(weight.nbytes),
            f"{weight.nbytes / total:.1%}",
        )
        for weight in account.largest
    ]
    return Table(("Largest", "Module", "Type", "Size", "Share"), rows)


def _duplicates(account: SizeAccount) -> Iterator[Block]:
    if not account.duplicates:
        yield Text("No weight is stored twice.", "quiet")
        return
    share = account.wasted_bytes / account.total_bytes
    yield Text(
        f"Duplicated weights take {format_bytes(account.wasted_bytes)} ({share:.1%}).",
        "warning" if share > 0.01 else "plain",
    )
    several_parts = len(account.bytes_by_part) > 1
    rows = [
        (
            _name(duplicate.copies[0], several_parts),
            _copies(duplicate, several_parts),
            format_bytes(duplicate.wasted_bytes),
        )
        for duplicate in account.duplicates[:_MOST_DUPLICATES]
    ]
    yield Table(("Weight", "Also stored as", "Extra"), rows)
    if rest := len(account.duplicates) - len(rows):
        yield Text(f"and {rest:,} more, all of them in .duplicates", "quiet")


def _copies(duplicate: Duplicate, several_parts: bool) -> str:
    names = [
        _name(weight, several_parts) + (" (transposed)" if weight in duplicate.transposed else "")
        for weight in duplicate.copies[1 : 1 + _MOST_COPIES]
    ]
    rest = len(duplicate.copies) - 1 - len(names)
    return ", ".join(names) + (f" and {rest:,} more" if rest else "")


def _name(weight: Weight, several_parts: bool) -> str:
    return f"{weight.part}: {weight.name}" if several_parts else weight.name
