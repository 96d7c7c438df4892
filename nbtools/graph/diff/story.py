"""The result of a comparison: its changes, and the groups into which their repeats fold."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import onnx_ir as ir

from nbtools.base.display import Displayable
from nbtools.graph.diff.amounts import Amount, total
from nbtools.graph.diff.matching import grouped
from nbtools.graph.provenance import without_indices
from nbtools.graph.weights import graphs_of, weight_bytes

# The last two are counted and not listed: arithmetic on sizes, and bookkeeping such as the list of imported domains.
Kind = Literal["part", "interface", "rewrite", "edit", "storage", "plumbing", "note"]

# Beyond this many entries, equal ones fold across modules too.
_ONE_SCREEN = 20


@dataclass(frozen=True, eq=False, repr=False)
class Change:
    """One difference at one place. `removed` are nodes of the graph before, and `added` of the graph after."""

    kind: Kind
    summary: str
    part: str = ""
    module: str = ""
    removed: Sequence[ir.Node] = ()
    added: Sequence[ir.Node] = ()
    changed: Sequence[tuple[ir.Node, ir.Node]] = ()
    # The function or subgraph that holds it; empty in the main graph.
    scope: str = ""
    details: Sequence[str] = ()
    amount: Amount | None = None

    def __repr__(self) -> str:
        return repr(Group([self]))


@dataclass(frozen=True, eq=False, repr=False)
class Group:
    """One entry of the story: a change and its repeats."""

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
        summary = summaries.pop() if len(summaries) == 1 else _any_index(self.changes[0].summary)
        amounts = [change.amount for change in self.changes if change.amount]
        return f"{summary} ({total(amounts)})" if amounts else summary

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
    """What differs between two sets of graphs. It is falsy when nothing does."""

    before: Mapping[str, ir.Model]
    after: Mapping[str, ir.Model]
    changes: Sequence[Change]

    def __bool__(self) -> bool:
        return bool(self.changes)

    @cached_property
    def groups(self) -> list[Group]:
        """The listed entries. Plumbing and notes are among them only when nothing else differs."""
        listed = [change for change in self.changes if change.kind not in ("plumbing", "note")]
        return fold(listed or self.changes)

    @cached_property
    def unlisted(self) -> list[Change]:
        """The changes that are in no group."""
        listed = {change for group in self.groups for change in group.changes}
        return [change for change in self.changes if change not in listed]

    @cached_property
    def nodes_before(self) -> int:
        return _node_count(self.before)

    @cached_property
    def nodes_after(self) -> int:
        return _node_count(self.after)

    @cached_property
    def bytes_before(self) -> int:
        return weight_bytes(self.before)

    @cached_property
    def bytes_after(self) -> int:
        return weight_bytes(self.after)

    def view(self) -> Any:
        """Before and after in two Netron panes, with the changes marked."""
        from nbtools.graph.view import Comparison

        return Comparison(self)


def fold(changes: Sequence[Change]) -> list[Group]:
    """Gather the changes that differ only in the index of their block."""
    groups = grouped(changes, lambda change: (_likeness(change), without_indices(change.module)))
    if len(groups) > _ONE_SCREEN:
        groups = grouped(changes, _likeness)
    return [Group(members) for members in groups.values()]


def _likeness(change: Change) -> tuple[object, ...]:
    summary = _any_index(change.summary) if change.kind == "interface" else change.summary
    operators = (tuple(sorted(node.op_type for node in nodes)) for nodes in (change.removed, change.added))
    return change.part, change.scope, summary, *operators


def _any_index(summary: str) -> str:
    """`output present.3.key added` as `output present.*.key added`."""
    return re.sub(r"(?<=\w[._])\d+\b", "*", summary)


def _node_count(parts: Mapping[str, ir.Model]) -> int:
    return sum(len(graph) for model in parts.values() for graph in graphs_of(model))
