"""What a view and a comparison share: panes, links between screens, a selection, and watchers of both."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import onnx_ir as ir

from nbtools.base.display import Interactive
from nbtools.base.errors import Error, unknown_name_error
from nbtools.graph.view.details import NodeDetails, details_of
from nbtools.graph.view.index import GraphIndex, Place
from nbtools.graph.view.scene import Box, Mark, Scene

Event = Literal["moved", "selected"]


@dataclass(frozen=True)
class Spot:
    """Where the user is: a place for each pane (`None` if the part is not on that side), and the picked change."""

    places: tuple[Place | None, ...]
    entry: int | None = None
    instance: int = 0


@dataclass(frozen=True)
class Link:
    label: str
    spot: Spot
    current: bool = False
    note: str = ""


@dataclass
class Side:
    """The models behind one pane."""

    label: str
    parts: Mapping[str, ir.Model]
    marks: Mapping[ir.Node, Mark] = field(default_factory=dict)
    _atlases: dict[str, GraphIndex] = field(default_factory=dict)

    def atlas(self, part: str) -> GraphIndex:
        if part not in self.parts:
            raise unknown_name_error("part", part, self.parts)
        if part not in self._atlases:
            self._atlases[part] = GraphIndex(part, self.parts[part])
        return self._atlases[part]


class Viewer(Interactive):
    """Panes that show a `spot`. A widget only draws it, and reports clicks through `go`, `back` and `select`."""

    spot: Spot

    def __init__(self, sides: Sequence[Side]) -> None:
        self.sides = sides
        self.parts = list(dict.fromkeys(part for side in sides for part in side.parts))
        if not self.parts:
            raise Error("There is no graph to view. Give at least one part, such as {'model': model}.")
        self.selection: NodeDetails | None = None
        self.selected: tuple[int, Box] | None = None  # with its pane
        self.visited: list[Spot] = []
        self._watchers: list[Callable[[Event], None]] = []
        self._scene = lru_cache(maxsize=8)(self._make_scene)

    def watch(self, watcher: Callable[[Event], None]) -> Callable[[], None]:
        """Call `watcher` after each move and each selection, by mouse or from Python. Returns what stops that."""
        self._watchers.append(watcher)
        return lambda: self._watchers.remove(watcher)

    def go(self, spot: Spot) -> None:
        if spot != self.spot:
            self.visited.append(self.spot)
        self._arrive(spot)

    def back(self) -> None:
        """Return to where the panes were before the last move, if there was one."""
        if self.visited:
            self._arrive(self.visited.pop())

    def select(self, name: str | None, pane: int = 0) -> None:
        """Select a box on screen, as a click does. `None` clears the selection."""
        box = None if name is None else self._box(pane, name)
        self.selection, self.selected = (None, None) if box is None else (details_of(box), (pane, box))
        self._notify("selected")

    def scene(self, spot: Spot, pane: int) -> Scene | None:
        place = spot.places[pane]
        return None if place is None else self._scene(pane, place)

    def spot_of(self, pane: int, place: Place) -> Spot:
        """The spot with `place` in one pane, and the like of it in any other."""
        return Spot((place,))

    def whole(self, part: str) -> Spot:
        return Spot(tuple(side.atlas(part).home if part in side.parts else None for side in self.sides))

    def trail(self, spot: Spot, pane: int) -> list[Link]:
        """Links from the whole graph down to what the pane shows."""
        if (place := spot.places[pane]) is None:
            return []
        steps = self.sides[pane].atlas(place.part).trail(place)
        return [Link(label, spot if to == place else self.spot_of(pane, to), to == place) for label, to in steps]

    def part_links(self, spot: Spot) -> list[Link]:
        shown = {place.part for place in spot.places if place}
        return [Link(part, self.whole(part), part in shown) for part in self.parts] if len(self.parts) > 1 else []

    def entry_links(self, spot: Spot) -> list[Link]:
        """The entries of the diff, if this shows one."""
        return []

    def instance_links(self, spot: Spot) -> list[Link]:
        """The repeats of the picked entry."""
        return []

    def remarks(self, spot: Spot) -> list[str]:
        """Lines to show below the entries."""
        return []

    def box_links(self, spot: Spot, pane: int, box: Box) -> list[Link]:
        """Where the user can go from a selected box."""
        place = spot.places[pane]
        assert place is not None
        atlas = self.sides[pane].atlas(place.part)
        if isinstance(node := box.content, ir.Node):
            places = [(f"Open {door.label}", door.place) for door in box.doors]
            places.append(("Its neighbours", atlas.neighbourhood([node])))
            if module := atlas.modules[node]:
                places.append(("Its module", Place(place.part, place.graph, module)))
        else:
            places = [(f"Block {index}", block) for index, block in node.blocks] or [("Open", node.inside)]
        return [Link(label, self.spot_of(pane, to)) for label, to in places if to != place]

    def _box(self, pane: int, name: str) -> Box:
        scene = self.scene(self.spot, pane)
        boxes = {box.name: box for box in scene.boxes} if scene else {}
        if name not in boxes:
            raise unknown_name_error("node on screen", name, boxes)
        return boxes[name]

    def _ipython_display_(self) -> None:
        self.widget.display_with_fallback(self._repr_mimebundle_())

    def _make_scene(self, pane: int, place: Place) -> Scene:
        return Scene(self.sides[pane].atlas(place.part), place, self.sides[pane].marks)

    def _arrive(self, spot: Spot) -> None:
        self.spot, self.selection, self.selected = spot, None, None
        self._notify("moved")

    def _notify(self, event: Event) -> None:
        for watcher in list(self._watchers):
            watcher(event)
