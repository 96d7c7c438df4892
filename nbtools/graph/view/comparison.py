"""Two Netron panes, before and after, that follow the entries of a diff."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.graph.diff import Change, Diff, Group
from nbtools.graph.view.index import GraphRegion
from nbtools.graph.view.matching import find_matching_region
from nbtools.graph.view.scene import Mark
from nbtools.graph.view.viewer import Link, Side, Viewer, ViewPosition

BEFORE, AFTER = 0, 1


class Comparison(Viewer):
    """Two Netron panes, before and after, with removed, added and changed nodes marked. It opens on the first change.

    Attributes:
        diff: The `Diff` that it shows.
        selection: The `NodeDetails` of the clicked node, or `None`.
        widget: The ipywidget, for use in a layout of your own.
    """

    def __init__(self, diff: Diff) -> None:
        # With one graph on each side, they are compared whatever their names, and the changes carry the later name.
        names = diff.after if len(diff.before) == len(diff.after) == 1 else diff.before
        before = Side(
            "Before", dict(zip(names, diff.before.values(), strict=True)), _collect_marks(diff.changes, BEFORE)
        )
        super().__init__([before, Side("After", diff.after, _collect_marks(diff.changes, AFTER))])
        self.diff = diff
        self.spot = self._build_initial_state()

    def pick(self, entry: int | Integral, instance: int | Integral = 0) -> None:
        """Move both panes to one entry of the diff.

        Args:
            entry: The index of the entry in `diff.groups`.
            instance: Which of its repeats to show, counted from 0.

        Raises:
            Error: If there is no such entry or repeat.
        """
        if not isinstance(entry, Integral) or entry not in range(len(self.diff.groups)):
            raise Error(f"There is no entry {entry!r}: this diff has {len(self.diff.groups)}, numbered from 0.")
        repeats = len(self.diff.groups[int(entry)].changes)
        if not isinstance(instance, Integral) or instance not in range(repeats):
            raise Error(f"There is no repeat {instance!r}: entry {entry} has {repeats}, numbered from 0.")
        self.go(self._build_entry_state(int(entry), int(instance)))

    def take_place_of(self, earlier: Comparison) -> None:
        """Open where `earlier` stands, which compares the same graphs with another state of them."""
        if (entry := earlier.spot.entry) is not None:
            wanted = _identify_change(earlier.diff.groups[entry].changes[earlier.spot.instance])
            for index, group in enumerate(self.diff.groups):
                if wanted in (known := list(map(_identify_change, group.changes))):
                    self.spot = self._build_entry_state(index, known.index(wanted))
                    return
        if region := find_region_in(self.sides[BEFORE], earlier, BEFORE):
            self.spot = self.spot_of(BEFORE, region)

    def entry_links(self, spot: ViewPosition) -> list[Link]:
        return [
            Link(group.summary, self._build_entry_state(index, 0), index == spot.entry, self._format_location(group))
            for index, group in enumerate(self.diff.groups)
        ]

    def instance_links(self, spot: ViewPosition) -> list[Link]:
        """Build links to the previous, the shown and the next difference: each repeat of each entry, in a circle."""
        places = [(entry, at) for entry, group in enumerate(self.diff.groups) for at in range(len(group.changes))]
        if len(places) < 2:
            return []
        # After a detour, as into a module, the steps go on from the difference that was last on show.
        latest = next((each for each in (spot, *reversed(self.visited)) if each.entry is not None), None)
        position = None if latest is None else places.index((latest.entry or 0, latest.instance))
        neighbours = (-1, 0) if position is None else (position - 1, (position + 1) % len(places))
        previous, following = (self._build_entry_state(*places[each]) for each in neighbours)
        label = format_count(len(places), "place")
        if latest is spot and position is not None:
            label = f"{position + 1:,} of {label}"
        return [Link("Previous", previous), Link(label, spot, current=True), Link("Next", following)]

    def spot_of(self, pane: int, region: GraphRegion) -> ViewPosition:
        other = self.sides[1 - pane]
        here = self.sides[pane].get_index(region.part)
        there = find_matching_region(region, here, other.get_index(region.part)) if region.part in other.parts else None
        return ViewPosition((region, there) if pane == BEFORE else (there, region))

    def remarks(self, spot: ViewPosition) -> list[str]:
        """Return the details of the picked change, and a note on marks that no entry explains."""
        details = () if spot.entry is None else self.diff.groups[spot.entry].changes[spot.instance].details
        if unlisted := sum(map(_has_nodes, self.diff.unlisted)):
            return [*details, f"Marked but not listed: {format_count(unlisted, 'change')} to shape computations"]
        return list(details)

    def _format_location(self, group: Group) -> str:
        part = f"({group.part})" if len(self.parts) > 1 else ""
        return " ".join(filter(None, [group.place, part, f"x{group.count:,}" if group.count > 1 else ""]))

    def _build_initial_state(self) -> ViewPosition:
        if not self.diff.groups:
            return self.whole(self.parts[0])
        drawable = (index for index, group in enumerate(self.diff.groups) if _has_nodes(group.changes[0]))
        return self._build_entry_state(next(drawable, 0), 0)

    def _build_entry_state(self, entry: int, instance: int) -> ViewPosition:
        spot = self._build_change_state(self.diff.groups[entry].changes[instance])
        return replace(spot, entry=entry, instance=instance)

    def _build_change_state(self, change: Change) -> ViewPosition:
        if change.kind == "part":
            return self.whole(change.part)
        regions = {
            pane: self.sides[pane].get_index(change.part).find_neighbourhood(nodes)
            for pane in (BEFORE, AFTER)
            if (nodes := _list_nodes(change, pane))
        }
        if len(regions) == 2:
            return ViewPosition((regions[BEFORE], regions[AFTER]))
        return self.spot_of(*regions.popitem()) if regions else self.whole(change.part)


def find_region_in(side: Side, viewer: Viewer, pane: int) -> GraphRegion | None:
    """Find the region of `side` that is most like what a pane of `viewer` shows, if it has that graph."""
    if (region := viewer.spot.regions[pane]) is None or region.part not in side.parts:
        return None
    return find_matching_region(region, viewer.sides[pane].get_index(region.part), side.get_index(region.part))


def _list_nodes(change: Change, pane: int) -> list[ir.Node]:
    return [*(change.removed, change.added)[pane], *(pair[pane] for pair in change.changed)]


def _identify_change(change: Change) -> tuple[object, ...]:
    """Tell a change by the nodes before it, since its summary has figures that differ from state to state."""
    return change.kind, change.part, [node.name for node in _list_nodes(change, BEFORE)] or change.summary


def _has_nodes(change: Change) -> bool:
    return bool(change.removed or change.added or change.changed)


def _collect_marks(changes: Iterable[Change], pane: int) -> dict[ir.Node, Mark]:
    marks: dict[ir.Node, Mark] = {}
    for change in changes:
        marks.update((pair[pane], "changed") for pair in change.changed)
        marks.update((node, "added" if pane == AFTER else "removed") for node in (change.removed, change.added)[pane])
    return marks
