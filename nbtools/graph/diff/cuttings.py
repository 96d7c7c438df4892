"""The story of cutting one module out. Listed piece by piece, all that was removed would hide what is left."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from nbtools.base.wording import format_count
from nbtools.graph.diff.story import Change, Kind
from nbtools.graph.provenance import EXTRACTED
from nbtools.graph.values import dims_of

Parts = Mapping[str, ir.Model]


def is_cut_from(before: Parts, after: Parts) -> bool:
    """A bundle knows whether it was cut from another. A file that merely holds a module is compared as usual."""
    modules = [{model.metadata_props.get(EXTRACTED) for model in side.values()} for side in (before, after)]
    return getattr(after, "cutting", None) is not None and modules[0] != modules[1]


def cutting_changes(before: Parts, after: Parts) -> Iterator[Change]:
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
    # Only lone parts can be shown against each other.
    kind: Kind = "rewrite" if len(before) == 1 else "part"
    yield Change(kind, summary, part, model.metadata_props[EXTRACTED], removed=removed, added=added)
    for side, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for value in values:
            yield Change("interface", f"{side} {value.name} [{', '.join(map(str, dims_of(value) or []))}]", part)
