"""The navigation state of Netron panes, and `View`, which shows one model in one pane."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import onnx_ir as ir

from nbtools.base.display import Interactive
from nbtools.base.errors import Error, unknown_name_error
from nbtools.graph.view.details import NodeDetails, describe_node
from nbtools.graph.view.index import GraphIndex, GraphRegion
from nbtools.graph.view.scene import Box, Mark, Scene

Event = Literal["moved", "selected"]


@dataclass(frozen=True)
class ViewPosition:
    """What a viewer shows.

    Attributes:
        regions: The region in each pane; `None` if that side has no graph of this name.
        entry: In a comparison, the index of the picked group of changes.
        instance: The index of the picked repeat in that group.
    """

    regions: tuple[GraphRegion | None, ...]
    entry: int | None = None
    instance: int = 0


@dataclass(frozen=True)
class Link:
    """A label that moves the viewer to another state when it is clicked."""

    label: str
    spot: ViewPosition
    current: bool = False
    note: str = ""


@dataclass
class Side:
    """The models behind one pane, and the marks on their nodes."""

    label: str
    parts: Mapping[str, ir.Model]
    marks: Mapping[ir.Node, Mark] = field(default_factory=dict)
    _indexes: dict[str, GraphIndex] = field(default_factory=dict)

    def get_index(self, part: str) -> GraphIndex:
        if part not in self.parts:
            raise unknown_name_error("part", part, self.parts)
        if part not in self._indexes:
            self._indexes[part] = GraphIndex(part, self.parts[part])
        return self._indexes[part]


class Viewer(Interactive):
    """The base of `View` and `Comparison`: their panes, navigation and selection.

    A widget only draws the current state, and reports clicks through `go`, `back` and `select`.
    """

    spot: ViewPosition

    def __init__(self, sides: Sequence[Side]) -> None:
        self.sides = sides
        self.parts = list(dict.fromkeys(part for side in sides for part in side.parts))
        if not self.parts:
            raise Error("There is no graph to view. Pass at least one, such as {'model': model}.")
        self.selection: NodeDetails | None = None
        self.selected: tuple[int, Box] | None = None  # The pane and the box.
        self.visited: list[ViewPosition] = []
        self._observers: list[Callable[[Event], None]] = []
        self._scene = lru_cache(maxsize=8)(self._make_scene)

    def watch(self, observer: Callable[[Event], None]) -> Callable[[], None]:
        """Call `observer` after each move and selection, by mouse or from Python. Return a function to unsubscribe."""
        self._observers.append(observer)
        return lambda: self._observers.remove(observer)

    def go(self, spot: ViewPosition) -> None:
        """Move the panes, and remember where they were for `back`."""
        if spot != self.spot:
            self.visited.append(self.spot)
        self._move_to(spot)

    def back(self) -> None:
        """Return to where the panes were before the last move, if there was one."""
        if self.visited:
            self._move_to(self.visited.pop())

    def select(self, name: str | None, pane: int = 0) -> None:
        """Select a box on screen, as a click does. `None` clears the selection."""
        box = None if name is None else self._find_box(pane, name)
        self.selection = None if box is None else describe_node(box)
        self.selected = None if box is None else (pane, box)
        self._notify("selected")

    def scene(self, spot: ViewPosition, pane: int) -> Scene | None:
        """Get the boxes and edges that `pane` draws in a state; `None` if it is empty."""
        region = spot.regions[pane]
        return None if region is None else self._scene(pane, region)

    def spot_of(self, pane: int, region: GraphRegion) -> ViewPosition:
        """Build the state that shows `region` in one pane, and the corresponding region in any other."""
        return ViewPosition((region,))

    def whole(self, part: str) -> ViewPosition:
        """Build the state that shows the whole graph `part` in every pane."""
        return ViewPosition(tuple(side.get_index(part).root if part in side.parts else None for side in self.sides))

    def trail(self, spot: ViewPosition, pane: int) -> list[Link]:
        """Build the breadcrumb links from the whole graph down to what the pane shows."""
        if (region := spot.regions[pane]) is None:
            return []
        steps = self.sides[pane].get_index(region.part).trail(region)
        return [Link(label, spot if to == region else self.spot_of(pane, to), to == region) for label, to in steps]

    def part_links(self, spot: ViewPosition) -> list[Link]:
        """Build a link to each graph, if there are several."""
        shown = {region.part for region in spot.regions if region}
        return [Link(part, self.whole(part), part in shown) for part in self.parts] if len(self.parts) > 1 else []

    def entry_links(self, spot: ViewPosition) -> list[Link]:
        """Build a link to each entry of the diff, if this shows one."""
        return []

    def instance_links(self, spot: ViewPosition) -> list[Link]:
        """Build the links that step through the repeats of the picked entry."""
        return []

    def remarks(self, spot: ViewPosition) -> list[str]:
        """Return the lines to show below the entries."""
        return []

    def box_links(self, spot: ViewPosition, pane: int, box: Box) -> list[Link]:
        """Build the links that a selected box offers."""
        region = spot.regions[pane]
        assert region is not None
        index = self.sides[pane].get_index(region.part)
        if isinstance(node := box.content, ir.Node):
            regions = [(f"Open {button.label}", button.region) for button in box.buttons]
            regions.append(("Its neighbours", index.find_neighbourhood([node])))
            if module := index.modules[node]:
                regions.append(("Its module", GraphRegion(region.part, region.graph, module)))
        else:
            regions = [(f"Block {number}", block) for number, block in node.blocks] or [("Open", node.inside)]
        return [Link(label, self.spot_of(pane, to)) for label, to in regions if to != region]

    def _find_box(self, pane: int, name: str) -> Box:
        scene = self.scene(self.spot, pane)
        boxes = {box.name: box for box in scene.boxes} if scene else {}
        if name not in boxes:
            raise unknown_name_error("node on screen", name, boxes)
        return boxes[name]

    def _ipython_display_(self) -> None:
        self.widget.display_with_fallback(self._repr_mimebundle_())

    def _make_scene(self, pane: int, region: GraphRegion) -> Scene:
        return Scene(self.sides[pane].get_index(region.part), region, self.sides[pane].marks)

    def _move_to(self, spot: ViewPosition) -> None:
        self.spot = spot
        self.selection = self.selected = None
        self._notify("moved")

    def _notify(self, event: Event) -> None:
        for observer in list(self._observers):
            observer(event)


class View(Viewer):
    """One Netron pane on a model: a whole graph with its repeated blocks folded, a module, or a node's neighbourhood.

    The arguments after `parts`, the graphs by name, are those of `show`.

    Attributes:
        selection: The `NodeDetails` of the clicked node, or `None`.
        widget: The ipywidget, for use in a layout of your own.
    """

    def __init__(
        self,
        parts: Mapping[str, ir.Model],
        module: str | None = None,
        *,
        node: str | None = None,
        part: str | None = None,
    ) -> None:
        super().__init__([Side("", dict(parts))])
        self.spot = ViewPosition((self._locate(module, node, part),))

    def show(self, module: str | None = None, *, node: str | None = None, part: str | None = None) -> None:
        """Move the pane. With no arguments, show the whole first graph.

        Args:
            module: The path of a module to show, such as `"transformer.h.0"`.
            node: The name of a node, or of one of its outputs, to show with its neighbours. Not together with `module`.
            part: The name of the graph to look in. By default, the first that has the module or the node.

        Raises:
            Error: If a name is unknown. The message offers the nearest ones.
        """
        self.go(ViewPosition((self._locate(module, node, part),)))

    def find(self, name: str) -> None:
        """Move the pane to the module or else the node called `name`, looking in the graph on screen first."""
        _check_names(name=name)
        [region] = self.spot.regions
        assert region is not None
        indexes = [self.sides[0].get_index(part) for part in dict.fromkeys([region.part, *self.parts])]
        for index in indexes:
            if name in index.module_paths:
                return self.show(name, part=index.part)
            if name in index.nodes_by_name:
                return self.show(node=name, part=index.part)
        known = {each for index in indexes for each in (*index.module_paths, *index.nodes_by_name)}
        raise unknown_name_error("module or node", name, known)

    def _locate(self, module: str | None, node: str | None, part: str | None) -> GraphRegion:
        _check_names(module=module, node=node, part=part)
        if module and node is not None:
            raise Error(f"A view shows a module or a node, but got both {module!r} and {node!r}. Leave one out.")
        parts = self.parts if part is None else [part]
        if node is not None:
            return _locate_node(node, [self.sides[0].get_index(name) for name in parts])
        if module:
            return _locate_module(module, [self.sides[0].get_index(name) for name in parts])
        return self.sides[0].get_index(parts[0]).root


def _check_names(**given: object) -> None:
    for what, name in given.items():
        if not isinstance(name, str | None):
            raise Error(f"{what} must be a name, not {type(name).__name__}. view() with no argument shows the names.")


def _locate_node(node: str, indexes: list[GraphIndex]) -> GraphRegion:
    for index in indexes:
        if node in index.nodes_by_name:
            return index.find_neighbourhood([index.nodes_by_name[node]])
    raise unknown_name_error("node", node, {name for index in indexes for name in index.nodes_by_name})


def _locate_module(module: str, indexes: list[GraphIndex]) -> GraphRegion:
    for index in indexes:
        if module in index.module_paths:
            return index.find_module_region(module)
    if known := {path for index in indexes for path in index.module_paths}:
        raise unknown_name_error("module", module, known)
    raise Error(f"Unknown module {module!r}: this graph records no modules. View all of it, or pass node=<name>.")
