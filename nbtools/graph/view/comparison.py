"""Two Netron panes, before and after, that follow the entries of a diff."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.graph.provenance import common_module
from nbtools.graph.view.index import GraphIndex, Place, lineage
from nbtools.graph.view.scene import Mark
from nbtools.graph.view.viewer import Link, Side, Spot, Viewer

if TYPE_CHECKING:
    from nbtools.graph.diff import Change, Diff, Group

BEFORE, AFTER = 0, 1


class Comparison(Viewer):
    """Both sides of `diff`, with removed, added and changed nodes marked. It opens on the first change."""

    def __init__(self, diff: Diff) -> None:
        # Two lone parts are compared whatever their names, and their changes carry the later name.
        names = diff.after if len(diff.before) == len(diff.after) == 1 else diff.before
        before = Side("Before", dict(zip(names, diff.before.values(), strict=True)), _marks(diff.changes, BEFORE))
        super().__init__([before, Side("After", diff.after, _marks(diff.changes, AFTER))])
        self.diff = diff
        self.spot = self._opening()

    def pick(self, entry: Any, instance: Any = 0) -> None:
        """Move both panes to `diff.groups[entry]`, and to one of its repeats."""
        if not isinstance(entry, Integral) or entry not in range(len(self.diff.groups)):
            raise Error(f"There is no entry {entry!r}: this diff has {len(self.diff.groups)}, numbered from 0.")
        repeats = len(self.diff.groups[int(entry)].changes)
        if not isinstance(instance, Integral) or instance not in range(repeats):
            raise Error(f"There is no repeat {instance!r}: entry {entry} has {repeats}, numbered from 0.")
        self.go(self._entry_spot(int(entry), int(instance)))

    def entry_links(self, spot: Spot) -> list[Link]:
        return [
            Link(group.summary, self._entry_spot(index, 0), index == spot.entry, self._where(group))
            for index, group in enumerate(self.diff.groups)
        ]

    def instance_links(self, spot: Spot) -> list[Link]:
        """The previous, the shown and the next repeat of the picked entry."""
        if spot.entry is None or (repeats := len(self.diff.groups[spot.entry].changes)) < 2:
            return []
        previous, following = (self._entry_spot(spot.entry, (spot.instance + step) % repeats) for step in (-1, 1))
        shown = Link(f"{spot.instance + 1:,} of {format_count(repeats, 'place')}", spot, current=True)
        return [Link("Previous", previous), shown, Link("Next", following)]

    def spot_of(self, pane: int, place: Place) -> Spot:
        other = self.sides[1 - pane]
        here = self.sides[pane].atlas(place.part)
        there = _counterpart(place, here, other.atlas(place.part)) if place.part in other.parts else None
        return Spot((place, there) if pane == BEFORE else (there, place))

    def remarks(self, spot: Spot) -> list[str]:
        """The particulars of the picked change, and a word on marks that no entry explains."""
        details = () if spot.entry is None else self.diff.groups[spot.entry].changes[spot.instance].details
        if plumbing := sum(map(_has_nodes, self.diff.unlisted)):
            return [*details, f"Marked but not listed: {format_count(plumbing, 'change')} to shape plumbing"]
        return list(details)

    def _where(self, group: Group) -> str:
        part = f"({group.part})" if len(self.parts) > 1 else ""
        return " ".join(filter(None, [group.place, part, f"x{group.count:,}" if group.count > 1 else ""]))

    def _opening(self) -> Spot:
        if not self.diff.groups:
            return self.whole(self.parts[0])
        drawable = (index for index, group in enumerate(self.diff.groups) if _has_nodes(group.changes[0]))
        return self._entry_spot(next(drawable, 0), 0)

    def _entry_spot(self, entry: int, instance: int) -> Spot:
        spot = self._change_spot(self.diff.groups[entry].changes[instance])
        return replace(spot, entry=entry, instance=instance)

    def _change_spot(self, change: Change) -> Spot:
        if change.kind == "part":
            return self.whole(change.part)
        places = {
            pane: self.sides[pane].atlas(change.part).neighbourhood(nodes)
            for pane in (BEFORE, AFTER)
            if (nodes := _nodes(change, pane))
        }
        if len(places) == 2:
            return Spot((places[BEFORE], places[AFTER]))
        return self.spot_of(*places.popitem()) if places else self.whole(change.part)


def _nodes(change: Change, pane: int) -> list[ir.Node]:
    return [*(change.removed, change.added)[pane], *(pair[pane] for pair in change.changed)]


def _has_nodes(change: Change) -> bool:
    return bool(change.removed or change.added or change.changed)


def _marks(changes: Iterable[Change], pane: int) -> dict[ir.Node, Mark]:
    marks: dict[ir.Node, Mark] = {}
    for change in changes:
        marks.update((pair[pane], "changed") for pair in change.changed)
        marks.update((node, "added" if pane == AFTER else "removed") for node in (change.removed, change.added)[pane])
    return marks


def _counterpart(place: Place, here: GraphIndex, there: GraphIndex) -> Place:
    """The place on the other side that is most like `place`."""
    if place.around and (anchors := _anchors(place.around, here, there)):
        return there.neighbourhood(anchors)
    module = common_module(here.modules[node] for node in place.around) if place.around else place.module
    if shared := [path for path in lineage(module) if path in there.module_paths]:
        return there.module_place(shared[-1])
    twin = Place(place.part, _twin_graph(place.graph, here, there))
    if place.span is not None and not place.around and place.span.start < len(twin.graph):
        return replace(twin, span=place.span)
    return twin


def _anchors(nodes: Sequence[ir.Node], here: GraphIndex, there: GraphIndex) -> list[ir.Node]:
    """The other side's versions of `nodes`, or else of the nodes next to them."""
    feeders = [feeder for node in nodes for feeder in node.predecessors()]
    readers = [reader for node in nodes for reader in node.successors()]
    for candidates in (nodes, feeders + readers):
        twins = (_twin_node(node, here, there) for node in candidates)
        if found := list(dict.fromkeys(twin for twin in twins if twin is not None)):
            return found
    return []


def _twin_node(node: ir.Node, here: GraphIndex, there: GraphIndex) -> ir.Node | None:
    twin = there.nodes_by_name.get(here.names[node])
    return twin if twin is not None and twin.op_type == node.op_type else None


def _twin_graph(graph: ir.Graph, here: GraphIndex, there: GraphIndex) -> ir.Graph:
    if graph not in here.entrances:
        return there.model.graph
    owner, label = here.entrances[graph]
    twin = _twin_node(owner, here, there)
    inner = {} if twin is None else dict(there.inner_graphs(twin))
    return inner.get(label, _twin_graph(here.graph_of[owner], here, there))
