"""A diff as a story: its totals, one line for each entry, and what was only counted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.diff import Change, Diff, Group
from nbtools.graph.diff.story import fold
from nbtools.render.page import Block, Fold, Page, Table, Text, describes

# Two unrelated models differ everywhere. The rest of their entries is counted, and stays in `Diff.groups`.
_MOST_ENTRIES = 60
_MOST_ROWS = 48


@describes("Diff")
def diff_page(diff: Diff) -> Page:
    if not diff:
        # Sharing an array between parts changes the bytes, and no graph.
        weights = _before_and_after(format_bytes(diff.bytes_before), format_bytes(diff.bytes_after))
        return Page(f"No differences: {format_count(diff.nodes_after, 'node')}, {weights} of weights")
    several_parts = max(len(diff.before), len(diff.after)) > 1
    entries = [_entry(group, several_parts) for group in diff.groups]
    return Page(_totals(diff), [*_at_most(entries), *_unlisted(diff.unlisted, several_parts)])


def _totals(diff: Diff) -> str:
    nodes = _before_and_after(f"{diff.nodes_before:,}", f"{diff.nodes_after:,}")
    weights = _before_and_after(format_bytes(diff.bytes_before), format_bytes(diff.bytes_after))
    return f"Nodes: {nodes}. Weights: {weights}."


def _before_and_after(before: str, after: str) -> str:
    return before if before == after else f"{before} -> {after}"


def _entry(group: Group, several_parts: bool) -> Block:
    line = f"{group.part}: {group}" if several_parts and group.changes[0].kind != "part" else str(group)
    if group.count == 1 and not group.changes[0].details:
        return Text(line)
    rows = [
        (Group([change]).place, "\n".join(change.details) or change.summary) for change in group.changes[:_MOST_ROWS]
    ]
    rest = [Text(f"and {group.count - len(rows):,} more", "quiet")] if group.count > len(rows) else []
    return Fold(line, [Table(("", ""), rows), *rest])


def _at_most(entries: Sequence[Block]) -> Sequence[Block]:
    if len(entries) <= _MOST_ENTRIES:
        return entries
    rest = entries[_MOST_ENTRIES:]
    return [*entries[:_MOST_ENTRIES], Fold(f"and {len(rest):,} more, all of them in .groups", rest)]


def _unlisted(changes: Sequence[Change], several_parts: bool) -> Iterator[Block]:
    if plumbing := [change for change in changes if change.kind == "plumbing"]:
        counts = {
            "removed": sum(len(change.removed) for change in plumbing),
            "added": sum(len(change.added) for change in plumbing),
            "rewired": len({node for change in plumbing for node, _ in change.changed}),
        }
        words = ", ".join(f"{format_count(count, 'node')} {verb}" for verb, count in counts.items() if count)
        yield Fold(f"Shape plumbing: {words}", _at_most([_entry(group, several_parts) for group in fold(plumbing)]))
    if notes := dict.fromkeys(change.summary for change in changes if change.kind == "note"):
        yield Text(f"Also: {'; '.join(notes)}", "quiet")
