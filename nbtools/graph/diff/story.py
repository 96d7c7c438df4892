"""The result of a diff: its changes, and the groups that gather the repeats of one change."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import onnx_ir as ir

from nbtools.base.display import Displayable, present
from nbtools.graph.diff.descriptions import WeightDelta, sum_deltas
from nbtools.graph.diff.flat_graph import group_by
from nbtools.graph.provenance import without_indices
from nbtools.graph.weights import graphs_of, weight_bytes

# The last two are counted and not listed: shape computations, and bookkeeping such as the list of imported domains.
ChangeKind = Literal["part", "interface", "rewrite", "edit", "storage", "plumbing", "note"]

# With more groups than fit on a screen, equal changes are grouped across modules too.
_MAX_GROUPS_BY_MODULE = 20


@dataclass(frozen=True, eq=False, repr=False)
class Change:
    """One difference at one place in a graph.

    Attributes:
        kind: What sort of difference it is.
        summary: One line that describes it, such as `8 nodes -> FastGelu`.
        part: The name of the graph that it is in.
        module: The path of the PyTorch module that it is in; empty if unknown.
        removed: The nodes of the graph before that are gone.
        added: The nodes of the graph after that are new.
        changed: Pairs of a node before and the same node after. A changed weight marks the nodes that read it.
        scope: The function or subgraph that it is in; empty in the main graph.
        details: Further lines, such as the operators and weights involved.
        delta: By how much the weights changed, where that can be measured.
    """

    kind: ChangeKind
    summary: str
    part: str = ""
    module: str = ""
    removed: Sequence[ir.Node] = ()
    added: Sequence[ir.Node] = ()
    changed: Sequence[tuple[ir.Node, ir.Node]] = ()
    scope: str = ""
    details: Sequence[str] = ()
    delta: WeightDelta | None = None

    def __repr__(self) -> str:
        return repr(Group([self]))


@dataclass(frozen=True, eq=False, repr=False)
class Group:
    """One entry of a diff: a change and its repeats in other blocks.

    Attributes:
        changes: The change at each place.
        count: The number of those places.
        summary: One line that describes the change. Its figures cover all repeats.
        part: The name of the graph that the changes are in.
        module: The module path that the changes share, with `*` where their indices differ.
    """

    changes: Sequence[Change]

    @property
    def count(self) -> int:
        return len(self.changes)

    @property
    def part(self) -> str:
        return self.changes[0].part

    @property
    def summary(self) -> str:
        summaries = {change.summary for change in self.changes}
        summary = summaries.pop() if len(summaries) == 1 else _mask_indices(self.changes[0].summary)
        deltas = [change.delta for change in self.changes if change.delta]
        return f"{summary} ({sum_deltas(deltas)})" if deltas else summary

    @property
    def module(self) -> str:
        """The path that the changes share, with `*` where their indices differ."""
        shared = []
        for names in map(set, zip(*(change.module.split(".") for change in self.changes), strict=False)):
            if len(names) > 1 and not all(name.isdigit() for name in names):
                break
            shared.append("*" if len(names) > 1 else names.pop())
        return ".".join(shared)

    @property
    def place(self) -> str:
        """Where it happened: the module and the subgraph, or failing those, a node's name."""
        first = self.changes[0]
        if place := ", ".join(filter(None, (self.module, first.scope))):
            return f"in {place}"
        nodes = [*first.removed, *first.added, *(node for node, _ in first.changed)]
        return f"at node {nodes[0].name}" if self.count == 1 and nodes and nodes[0].name else ""

    def __repr__(self) -> str:
        return ", ".join(filter(None, (self.summary, self.place, f"x{self.count}" if self.count > 1 else "")))


@dataclass(frozen=True, eq=False, repr=False)
class Diff(Displayable):
    """What differs between two sets of graphs. It is falsy if nothing does.

    Attributes:
        before: The earlier graphs, by name.
        after: The later graphs, by name.
        changes: Every change, also those that are in no group.
        groups: The listed entries, each a change with its repeats.
        nodes_before: The number of nodes before, with those of subgraphs and functions.
        nodes_after: The same number after.
        bytes_before: The bytes of all initializers and `Constant` nodes before.
        bytes_after: The same number after.
    """

    before: Mapping[str, ir.Model]
    after: Mapping[str, ir.Model]
    changes: Sequence[Change]

    def __bool__(self) -> bool:
        return bool(self.changes)

    @cached_property
    def groups(self) -> list[Group]:
        """The listed entries. Shape computations and notes are among them only if nothing else differs."""
        listed = [change for change in self.changes if change.kind not in ("plumbing", "note")]
        return group_changes(listed or self.changes)

    @cached_property
    def unlisted(self) -> list[Change]:
        """The changes that are in no group."""
        listed = {change for group in self.groups for change in group.changes}
        return [change for change in self.changes if change not in listed]

    @cached_property
    def nodes_before(self) -> int:
        return _count_nodes(self.before)

    @cached_property
    def nodes_after(self) -> int:
        return _count_nodes(self.after)

    @cached_property
    def bytes_before(self) -> int:
        return weight_bytes(self.before)

    @cached_property
    def bytes_after(self) -> int:
        return weight_bytes(self.after)

    def view(self) -> Any:
        """Show the graphs before and after in two Netron panes, with the changes marked.

        Returns:
            A `Comparison`, which displays itself in a notebook and opens on the first change.
        """
        return present("comparison", self)


def group_changes(changes: Sequence[Change]) -> list[Group]:
    """Group the changes that differ only in the index of their block."""
    groups = group_by(changes, lambda change: (_build_grouping_key(change), without_indices(change.module)))
    if len(groups) > _MAX_GROUPS_BY_MODULE:
        groups = group_by(changes, _build_grouping_key)
    return [Group(members) for members in groups.values()]


def _build_grouping_key(change: Change) -> tuple[object, ...]:
    summary = _mask_indices(change.summary) if change.kind == "interface" else change.summary
    operators = (tuple(sorted(node.op_type for node in nodes)) for nodes in (change.removed, change.added))
    return change.part, change.scope, summary, *operators


def _mask_indices(summary: str) -> str:
    """Turn `output present.3.key added` into `output present.*.key added`."""
    return re.sub(r"(?<=\w[._])\d+\b", "*", summary)


def _count_nodes(parts: Mapping[str, ir.Model]) -> int:
    return sum(len(graph) for model in parts.values() for graph in graphs_of(model))
