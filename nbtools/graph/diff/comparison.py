"""Comparing two sets of graphs, part by part."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from nbtools.base.wording import format_count
from nbtools.graph.diff.align import align
from nbtools.graph.diff.cuttings import cutting_changes, is_cut_from
from nbtools.graph.diff.edits import edits
from nbtools.graph.diff.interface import port_changes, storage_changes, version_changes
from nbtools.graph.diff.outline import Numbering, Outline
from nbtools.graph.diff.replacements import replacements
from nbtools.graph.diff.searches import into_a_single_file, is_a_new_search
from nbtools.graph.diff.story import Change, Diff
from nbtools.graph.provenance import inferred_count


def compare(before: Mapping[str, ir.Model], after: Mapping[str, ir.Model]) -> Diff:
    """What differs between the parts of the same name. Neither side is changed.

    Where each side has exactly one part, the two are compared whatever their names, under the name in `after`.
    """
    if is_cut_from(before, after):
        return Diff(before, after, list(cutting_changes(before, after)))
    if is_a_new_search(before, after):
        return into_a_single_file(before, after, compare)
    old = dict(zip(after, before.values(), strict=True)) if len(before) == len(after) == 1 else dict(before)
    with _collector_paused():
        changes = [
            replace(change, part=part)
            for part in old | dict(after)
            for change in _part_changes(part, old.get(part), after.get(part))
        ]
    return Diff(before, after, changes)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A comparison makes many small objects and keeps them to its end. Searching them for garbage finds none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _part_changes(part: str, old: ir.Model | None, new: ir.Model | None) -> Iterator[Change]:
    if old is not None and new is not None:
        yield from () if old is new else _model_changes(old, new)
        return
    removed, added = ([] if model is None else list(model.graph.all_nodes()) for model in (old, new))
    summary = f"part {part} {'added' if old is None else 'removed'}, {format_count(len(removed + added), 'node')}"
    yield Change("part", summary, removed=removed, added=added)


def _model_changes(before: ir.Model, after: ir.Model) -> Iterator[Change]:
    numbering = Numbering()
    old, new = Outline(before, numbering), Outline(after, numbering)
    align(old, new)
    yield from version_changes(before, after)
    yield from port_changes(old.inputs, new.inputs)
    by_depth = sorted((*replacements(old, new), *edits(old)), key=lambda found: (found[0], found[1].summary))
    yield from (change for _, change in by_depth)
    yield from port_changes(old.outputs, new.outputs)
    yield from storage_changes(old, new)
    if (described := inferred_count(after) - inferred_count(before)) > 0:
        yield Change("note", f"type and shape inferred for {format_count(described, 'value')}")
