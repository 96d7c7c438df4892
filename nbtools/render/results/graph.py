"""Pages about graphs: a diff, the sizes of the weights, a view without Netron, and a node's details."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.analysis.sizes import Duplicate, SizeAccount, WeightSize
from nbtools.graph.diff import Change, Diff, Group
from nbtools.graph.diff.story import group_changes
from nbtools.graph.view import Comparison, NodeDetails, View, Viewer
from nbtools.graph.view import details as node_details
from nbtools.graph.view.folding import FoldedModule
from nbtools.graph.view.scene import Scene
from nbtools.graph.view.shading import tabulate_overlay
from nbtools.render.page import Block, Collapsible, Page, Picture, Table, Text, describe, describes
from nbtools.render.results.sketch import sketch

# Two unrelated models differ everywhere. Entries past this limit are collapsed, and remain in `Diff.groups`.
_MAX_ENTRIES = 60
_MAX_CHANGES = 48
_MAX_DUPLICATES = 10
_MAX_COPIES = 3
_MAX_OPERATORS = 8
_MAX_READERS = 5
_MAX_OVERLAY_ROWS = 10


@describes("Diff")
def _describe_diff(diff: Diff) -> Page:
    """Show a diff's totals, a line for each group of changes, and a summary of the minor changes."""
    if not diff:
        # Sharing a weight between graphs changes the total size without changing any graph.
        weights = _format_change(format_bytes(diff.bytes_before), format_bytes(diff.bytes_after))
        return Page(f"No differences: {format_count(diff.nodes_after, 'node')}, {weights} of weights")
    several_graphs = max(len(diff.before), len(diff.after)) > 1
    entries = [_describe_group(group, several_graphs) for group in diff.groups]
    return Page(
        _format_totals(diff), [*_collapse_overflow(entries), *_describe_minor_changes(diff.unlisted, several_graphs)]
    )


def _format_totals(diff: Diff) -> str:
    nodes = _format_change(f"{diff.nodes_before:,}", f"{diff.nodes_after:,}")
    weights = _format_change(format_bytes(diff.bytes_before), format_bytes(diff.bytes_after))
    return f"Nodes: {nodes}. Weights: {weights}."


def _format_change(before: str, after: str) -> str:
    return before if before == after else f"{before} -> {after}"


def _describe_group(group: Group, several_graphs: bool) -> Block:
    """Show a group of like changes as one line, which expands to its instances."""
    line = f"{group.part}: {group}" if several_graphs and group.changes[0].kind != "part" else str(group)
    if group.count == 1 and not group.changes[0].details:
        return Text(line)
    rows = [
        (Group([change]).place, "\n".join(change.details) or change.summary) for change in group.changes[:_MAX_CHANGES]
    ]
    rest = [Text(f"and {group.count - len(rows):,} more", "quiet")] if group.count > len(rows) else []
    return Collapsible(line, [Table(("", ""), rows), *rest])


def _collapse_overflow(entries: Sequence[Block]) -> Sequence[Block]:
    if len(entries) <= _MAX_ENTRIES:
        return entries
    rest = entries[_MAX_ENTRIES:]
    return [*entries[:_MAX_ENTRIES], Collapsible(f"and {len(rest):,} more, all of them in .groups", rest)]


def _describe_minor_changes(changes: Sequence[Change], several_graphs: bool) -> Iterator[Block]:
    """Summarize the changes that have no entry of their own: shape computations and notes."""
    if plumbing := [change for change in changes if change.kind == "plumbing"]:
        counts = {
            "removed": sum(len(change.removed) for change in plumbing),
            "added": sum(len(change.added) for change in plumbing),
            "rewired": len({node for change in plumbing for node, _ in change.changed}),
        }
        words = ", ".join(f"{format_count(count, 'node')} {verb}" for verb, count in counts.items() if count)
        yield Collapsible(
            f"Shape plumbing: {words}",
            _collapse_overflow([_describe_group(group, several_graphs) for group in group_changes(plumbing)]),
        )
    if notes := dict.fromkeys(change.summary for change in changes if change.kind == "note"):
        yield Text(f"Also: {'; '.join(notes)}", "quiet")


@describes("SizeAccount")
def _describe_sizes(account: SizeAccount) -> Page:
    """Show the total size of the weights, the largest ones, and the duplicates."""
    if not account.total_bytes:
        return Page("No weights")
    title = f"{format_bytes(account.total_bytes)} of weights in {format_count(len(account.weights), 'tensor')}"
    return Page(title, [*_describe_breakdowns(account), _tabulate_largest(account), *_describe_duplicates(account)])


def _describe_breakdowns(account: SizeAccount) -> Iterator[Block]:
    for heading, totals in (("By graph", account.bytes_by_part), ("By type", account.bytes_by_dtype)):
        if len(totals) > 1:
            yield Text(f"{heading}: {', '.join(f'{name} {format_bytes(size)}' for name, size in totals.items())}")


def _tabulate_largest(account: SizeAccount) -> Table:
    total, several_graphs = account.total_bytes, len(account.bytes_by_part) > 1
    rows = [
        (
            _weight_label(weight, several_graphs),
            weight.module,
            weight.type,
            format_bytes(weight.nbytes),
            f"{weight.nbytes / total:.1%}",
        )
        for weight in account.largest
    ]
    return Table(("Largest", "Module", "Type", "Size", "Share"), rows)


def _describe_duplicates(account: SizeAccount) -> Iterator[Block]:
    if not account.duplicates:
        yield Text("No weight is stored twice.", "quiet")
        return
    fraction = account.wasted_bytes / account.total_bytes
    yield Text(
        f"Duplicated weights take {format_bytes(account.wasted_bytes)} ({fraction:.1%}).",
        "warning" if fraction > 0.01 else "plain",
    )
    several_graphs = len(account.bytes_by_part) > 1
    rows = [
        (
            _weight_label(duplicate.copies[0], several_graphs),
            _format_copies(duplicate, several_graphs),
            format_bytes(duplicate.wasted_bytes),
        )
        for duplicate in account.duplicates[:_MAX_DUPLICATES]
    ]
    yield Table(("Weight", "Also stored as", "Extra"), rows)
    if rest := len(account.duplicates) - len(rows):
        yield Text(f"and {rest:,} more, all of them in .duplicates", "quiet")


def _format_copies(duplicate: Duplicate, several_graphs: bool) -> str:
    names = [
        _weight_label(weight, several_graphs) + (" (transposed)" if weight in duplicate.transposed else "")
        for weight in duplicate.copies[1 : 1 + _MAX_COPIES]
    ]
    rest = len(duplicate.copies) - 1 - len(names)
    return ", ".join(names) + (f" and {rest:,} more" if rest else "")


def _weight_label(weight: WeightSize, several_graphs: bool) -> str:
    return f"{weight.part}: {weight.name}" if several_graphs else weight.name


@describes("View")
def _describe_view(view: View) -> Page:
    scene = view.scene(view.spot, 0)
    assert scene is not None
    title = " / ".join(link.label for link in view.trail(view.spot, 0))
    blocks = [*_summarize_scene(scene), _sketch_viewer(view), *_describe_overlay(view)]
    return Page(f"{title}: {format_count(len(scene.nodes), 'node')}", blocks)


def _describe_overlay(view: View) -> Iterator[Block]:
    if (overlay := view.overlay) is not None:
        rows = tabulate_overlay(view.sides[0], overlay)[:_MAX_OVERLAY_ROWS]
        yield Table(("Module or node", overlay.title), [(row.name, overlay.format_number(row.number)) for row in rows])


@describes("Comparison")
def _describe_comparison(comparison: Comparison) -> Page:
    diff_page = describe(comparison.diff)
    return Page(diff_page.title, [*diff_page.blocks, _sketch_viewer(comparison)])


def _summarize_scene(scene: Scene) -> Iterator[Block]:
    operators = Counter(node.op_type for node in scene.nodes)
    listed = [f"{count:,} {operator}" for operator, count in operators.most_common(_MAX_OPERATORS)]
    if len(operators) > _MAX_OPERATORS:
        listed.append(format_count(len(operators) - _MAX_OPERATORS, "other operator"))
    yield Text(", ".join(listed))
    if folds := [box.content.name for box in scene.boxes if isinstance(box.content, FoldedModule)]:
        yield Text(f"Folded: {', '.join(folds[:3])}{f' and {len(folds) - 3} more' if folds[3:] else ''}", "quiet")


def _sketch_viewer(viewer: Viewer) -> Picture:
    panes = [(side.label, viewer.scene(viewer.spot, pane)) for pane, side in enumerate(viewer.sides)]
    description = "The graph before and after the change" if len(panes) > 1 else "The graph"
    return Picture(sketch(panes).encode(), "image/svg+xml", description)


@describes("NodeDetails")
def _describe_node(details: NodeDetails) -> Page:
    contents = f"{format_count(len(details.nodes), 'node')}, {format_bytes(details.weight_bytes)} of weights"
    fields = {
        "Name": details.name,
        "Module": details.module + (f" ({details.module_class})" if details.module_class else ""),
        "Source": details.source,
        "Created by": details.step,
        "Contains": contents if details.node is None and details.value is None else "",
        "Inputs": "\n".join(map(_format_value, details.inputs)),
        "Outputs" if details.value is None else "Type": "\n".join(map(_format_value, details.outputs)),
        "Computed by": _format_nodes([details.node]) if details.value is not None and details.node else "",
        "Read by": "" if details.value is None else _format_nodes(details.value.consumers()),
        "Weights": "\n".join(map(_format_weight, details.weights)),
        "Attributes": "\n".join(f"{name} = {value}" for name, value in details.attributes.items()),
    }
    title = f"{details.op_type} ({details.mark})" if details.mark else details.op_type
    rows = [
        ("" if index else label, line) for label, text in fields.items() for index, line in enumerate(text.splitlines())
    ]
    return Page(title, [Table(("", ""), rows)])


def _format_nodes(nodes: Sequence[ir.Node]) -> str:
    lines = [f"{node.name} ({node.op_type})" if node.name else node.op_type for node in nodes[:_MAX_READERS]]
    return "\n".join([*lines, f"and {len(nodes) - len(lines):,} more"] if nodes[_MAX_READERS:] else lines)


def _format_value(port: node_details.PortDetails) -> str:
    shape = "" if port.shape is None else f"[{', '.join(map(str, port.shape))}]"
    return f"{port.name}: {port.dtype}{shape}" if port.dtype or shape else port.name


def _format_weight(weight: node_details.WeightDetails) -> str:
    if weight.values is not None:
        return (
            f"{_format_value(weight)} = {weight.values if weight.size > 1 or weight.shape else f'{weight.values:.7g}'}"
        )
    lines = [f"{_format_value(weight)}, {format_bytes(weight.nbytes)}", weight.problem]
    if stats := weight.statistics:
        lines.append(f"min {stats.min:.4g}, max {stats.max:.4g}")
        lines.append(f"mean {stats.mean:.4g}, std {stats.std:.4g}")
        lines.append(f"{stats.zeros / weight.size:.1%} zeros" if stats.zeros else "")
        lines.append(f"{stats.not_finite:,} NaN or infinite" if stats.not_finite else "")
    return "\n  ".join(filter(None, lines))
