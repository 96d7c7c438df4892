"""Compare two sets of graphs. An extracted module and a search inside the graph are each summarized as one change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from nbtools.base.interpreter import pause_garbage_collection
from nbtools.base.wording import format_count
from nbtools.graph.analysis.generation_nodes import SEARCH_OPERATORS
from nbtools.graph.diff.edits import (
    describe_edits,
    describe_interface_changes,
    describe_storage_changes,
    describe_version_changes,
)
from nbtools.graph.diff.flat_graph import FlatGraph, Interner
from nbtools.graph.diff.node_matching import match_nodes
from nbtools.graph.diff.rewrites import describe_rewrites
from nbtools.graph.diff.story import Change, ChangeKind, Diff
from nbtools.graph.provenance import EXTRACTED, count_inferred_modules
from nbtools.graph.renames import list_inner_renames
from nbtools.graph.values import dims_of, name_of, required_inputs

Graphs = Mapping[str, ir.Model]


def compare(before: Graphs, after: Graphs) -> Diff:
    """Compare the graphs that have the same name on both sides. Neither side is changed.

    If each side has exactly one graph, the two are compared whatever their names, under the name in `after`.
    """
    if _is_extraction(before, after):
        return Diff(before, after, list(_describe_extraction(before, after)))
    if _is_new_search(before, after):
        return _compare_with_single_file(before, after)
    old = dict(zip(after, before.values(), strict=True)) if len(before) == len(after) == 1 else dict(before)
    with pause_garbage_collection():
        changes = [
            replace(change, part=part)
            for part in old | dict(after)
            for change in _compare_part(part, old.get(part), after.get(part))
        ]
    return Diff(before, after, changes)


def _compare_part(part: str, old: ir.Model | None, new: ir.Model | None) -> Iterator[Change]:
    if old is not None and new is not None:
        yield from () if old is new else _compare_models(old, new)
        return
    removed, added = ([] if model is None else list(model.graph.all_nodes()) for model in (old, new))
    summary = f"graph {part} {'added' if old is None else 'removed'}, {format_count(len(removed + added), 'node')}"
    yield Change("part", summary, removed=removed, added=added)


def _compare_models(before: ir.Model, after: ir.Model) -> Iterator[Change]:
    interner = Interner()
    old, new = FlatGraph(before, interner), FlatGraph(after, interner)
    match_nodes(old, new)
    yield from describe_version_changes(before, after)
    yield from describe_interface_changes(old.inputs, new.inputs)
    by_depth = sorted(
        (*describe_rewrites(old, new), *describe_edits(old)), key=lambda found: (found[0], found[1].summary)
    )
    yield from (change for _, change in by_depth)
    yield from describe_interface_changes(old.outputs, new.outputs)
    yield from describe_storage_changes(old, new)
    for kind, was, now in list_inner_renames(before, after):
        yield Change("note", f"{kind} {was} renamed to {now}")
    if (described := count_inferred_modules(after) - count_inferred_modules(before)) > 0:
        yield Change("note", f"type and shape inferred for {format_count(described, 'value')}")


def _is_extraction(before: Graphs, after: Graphs) -> bool:
    """Tell whether `after` is a bundle that `extract` made. A file that merely holds a module is compared as usual."""
    modules = [{model.metadata_props.get(EXTRACTED) for model in side.values()} for side in (before, after)]
    return getattr(after, "extracted", None) is not None and modules[0] != modules[1]


def _describe_extraction(before: Graphs, after: Graphs) -> Iterator[Change]:
    """Report an extraction as one change. Listed node by node, what was removed would hide what is left."""
    ((part, model),) = after.items()
    kept = {node.name for node in model.graph.all_nodes()}
    source = max(before.values(), key=lambda whole: sum(node.name in kept for node in whole.graph.all_nodes()))
    known = {node.name for node in source.graph.all_nodes()}
    removed = [
        node
        for whole in before.values()
        for node in whole.graph.all_nodes()
        if whole is not source or node.name not in kept
    ]
    added = [node for node in model.graph.all_nodes() if node.name not in known]
    summary = f"{format_count(len(removed), 'node')} removed, and only one module kept"
    # Graphs of different names can be shown side by side only if each side has just one.
    kind: ChangeKind = "rewrite" if len(before) == 1 else "part"
    yield Change(kind, summary, part, model.metadata_props[EXTRACTED], removed=removed, added=added)
    for side, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for value in values:
            yield Change("interface", f"{side} {value.name} [{', '.join(map(str, dims_of(value) or []))}]", part)


def _get_inner_graphs(parts: Graphs) -> Graphs:
    """Get the graphs that a bundle's single generating file was made from, or else `parts` themselves."""
    return getattr(parts, "inside", parts)


def _is_single_file(parts: Graphs) -> bool:
    return _get_inner_graphs(parts) is not parts


def _is_new_search(before: Graphs, after: Graphs) -> bool:
    """Tell whether `after` generates inside the graph in a way that `before` does not.

    Two searches of one form take the same inputs, and can be compared node by node.
    """
    return _is_single_file(after) and not (
        _is_single_file(before) and _collect_input_names(before) == _collect_input_names(after)
    )


def _collect_input_names(parts: Graphs) -> set[str]:
    return {name_of(value) for model in parts.values() for value in model.graph.inputs}


def _compare_with_single_file(before: Graphs, after: Graphs) -> Diff:
    """Report what changed in the inner graphs, and then the search around them as one change.

    Matched node by node, the two sides would only look jumbled.
    """
    ((part, model),) = after.items()
    earlier = []
    for change in compare(_get_inner_graphs(before), _get_inner_graphs(after)).changes:
        # A single file holds copies of these nodes, so they cannot be pointed at there.
        removed = () if _is_single_file(before) else change.removed
        if removed or change.kind != "plumbing":
            own_part = change.part if len(before) > 1 else part
            earlier.append(replace(change, part=own_part, removed=removed, added=(), changed=()))
    search = [replace(change, part=part) for change in _describe_search(list(_get_inner_graphs(after)), model.graph)]
    return Diff(before, after, [*earlier, *search])


def _describe_search(parts: list[str], graph: ir.Graph) -> Iterator[Change]:
    searches = [node for node in graph if node.op_type in ("Loop", *SEARCH_OPERATORS)]
    form = " and ".join(dict.fromkeys(node.op_type for node in searches))
    yield Change("rewrite", f"{' and '.join(parts)} -> one graph that generates, by {form}", added=searches)
    required = required_inputs(graph)
    optional = [value for value in graph.inputs if value not in required]
    for title, values in (("inputs", required), ("optional inputs", optional), ("outputs", graph.outputs)):
        if values:
            yield Change("interface", f"{title} are now {', '.join(map(name_of, values))}")
