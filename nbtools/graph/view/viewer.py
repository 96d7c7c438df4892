"""The navigation state of Netron panes: where they are, what is selected, and the search."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

import onnx_ir as ir

from nbtools.base.display import Interactive
from nbtools.base.errors import Error, unknown_name_error
from nbtools.graph.view.details import NodeDetails, describe_node, describe_value
from nbtools.graph.view.folding import FoldedModule
from nbtools.graph.view.index import GraphIndex, GraphRegion
from nbtools.graph.view.scene import Box, Mark, Scene, get_weight
from nbtools.graph.view.search import Match, list_candidates, list_folded_candidates, rank_matches

Event = Literal["moved", "selected", "updated"]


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


@dataclass(frozen=True, eq=False)
class Selected:
    """What is selected in a pane.

    Attributes:
        pane: The index of the pane.
        box: The selected box. For a value, the box that computes or reads it, if there is one.
        value: The selected edge, input, output or weight.
        is_centred: Whether the pane is to scroll there, as it does for a match and not for a click.
    """

    pane: int
    box: Box | None
    value: ir.Value | None = None
    is_centred: bool = False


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
        self.selected: Selected | None = None
        self.visited: list[ViewPosition] = []
        self._observers: list[Callable[[Event], None]] = []
        self._scene = lru_cache(maxsize=8)(self._make_scene)
        self._describe = lru_cache(maxsize=1)(_describe_selected)

    @property
    def selection(self) -> NodeDetails | None:
        """The details of the selected node or value; `None` if nothing is selected."""
        return self._describe(self.selected) if self.selected else None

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
        self._set_selected(None if name is None else Selected(pane, self._find_box(pane, name)))

    def select_edge(self, name: str, pane: int = 0) -> None:
        """Select an edge, an input or an output on screen, as a click does."""
        scene = self.scene(self.spot, pane)
        values = {known: edge.value for edge, known in scene.edge_names.items()} if scene else {}
        if scene is None or name not in values:
            raise unknown_name_error("edge on screen", name, values)
        self._set_selected(Selected(pane, scene.find_value_box(values[name]), values[name]))

    def search(self, text: str) -> list[Match]:
        """Find modules, nodes, operator types, inputs, outputs, weights and values, in all graphs and subgraphs.

        Args:
            text: Any part of a name, in any case. `*` stands for a block's number. Several words may come in any order.

        Returns:
            The matches, best first, each with `.name` and `.kind`. `reveal` shows one.
        """
        if not isinstance(text, str):
            raise Error(f"search() takes a part of a name as text, not {type(text).__name__}. Try search('attn').")
        panes = reversed(range(len(self.sides)))
        on_screen = [(scene, pane) for pane in panes if (scene := self.scene(self.spot, pane))]
        folded = [match for scene, pane in on_screen for match in list_folded_candidates(scene, pane)]
        unique: dict[object, Match] = {}
        for match in rank_matches([*folded, *self._candidates], text):
            first = unique.setdefault((match.name, match.kind, match.part), match)
            if first.pane == match.pane and first.region is None and first is not match:
                unique[match] = match  # Subgraphs and functions may each have a value of this name.
        return list(unique.values())

    def reveal(self, match: Match | str) -> None:
        """Select and centre a match, and move the pane if it is not on screen.

        Args:
            match: One of `search`'s matches, or a text, for its best match. Each time that an operator type is
                revealed, its next node is.
        """
        if isinstance(match, str):
            if not (found := self.search(match)):
                raise unknown_name_error("name", match, {each.name for each in self._candidates})
            match = found[0]
        if not isinstance(match, Match) or not self._owns(match):
            raise Error(f"reveal() takes a name or a match from this view's search(), not {match!r:.60}.")
        pane, index = match.pane, self.sides[match.pane].get_index(match.part)
        match match.target:
            case ir.Node() as node:
                self._reveal_node(pane, index, node)
            case tuple(nodes):
                current = self.selected.box.content if self.selected and self.selected.box else None
                self._reveal_node(
                    pane, index, nodes[(nodes.index(current) + 1) % len(nodes) if current in nodes else 0]
                )
            case ir.Value() as value:
                self._reveal_value(pane, index, value, match.region)
            case str(module):
                self._reveal_module(pane, index, module)
            case target:
                assert match.region is not None
                self._open(pane, match.region)
                if isinstance(target, Box):
                    self._set_selected(Selected(pane, self._find_box(pane, target.name), is_centred=True))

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
        """Build the links that step through all differences, if this shows any."""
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

    @cached_property
    def _candidates(self) -> list[Match]:
        """All that a search can find. In a comparison the later side comes first."""
        found = []
        for pane, side in reversed(list(enumerate(self.sides))):
            for index in map(side.get_index, side.parts):
                found += list_candidates(index, pane)
                found += list_folded_candidates(self._scene(pane, index.root), pane)
        return found

    def _owns(self, match: Match) -> bool:
        if match.region is None:
            return match in self._candidates
        sides = (side for side in self.sides if match.part in side.parts)
        indexes = (side.get_index(match.part) for side in sides)
        return any(
            match.region.graph in (index.model.graph, *index.owners, *index.graph_of.values()) for index in indexes
        )

    def _replace_sides(self, sides: Sequence[Side], spot: ViewPosition, visited: list[ViewPosition]) -> None:
        """Show other graphs, and forget all that was derived from the former ones."""
        self.sides, self.parts, self.visited = sides, [part for side in sides for part in side.parts], visited
        self._scene.cache_clear()
        vars(self).pop("_candidates", None)
        self._move_to(spot)

    def _open(self, pane: int, region: GraphRegion) -> Scene:
        if self.spot.regions[pane] != region:
            self.go(self.spot_of(pane, region))
        return self._scene(pane, region)

    def _reveal_node(self, pane: int, index: GraphIndex, node: ir.Node) -> None:
        scene = self.scene(self.spot, pane)
        if not (scene and (box := scene.get_box(node)) and box.content is node):
            box = self._open(pane, index.find_neighbourhood([node])).get_box(node)
        self._set_selected(Selected(pane, box, is_centred=True))

    def _reveal_value(self, pane: int, index: GraphIndex, value: ir.Value, region: GraphRegion | None = None) -> None:
        scene = self._open(pane, region) if region else self.scene(self.spot, pane)
        is_drawn = scene and any(edge.value is value and edge.label == value.name for edge in scene.edge_names)
        if scene is None or not (region or is_drawn):
            producer, readers = value.producer(), list(value.consumers()[:1])
            nodes = readers if producer is None or (readers and get_weight(value) is not None) else [producer]
            nodes = [node for node in nodes if node in index.graph_of]
            whole = GraphRegion(index.part, index.model.graph if value.graph is None else value.graph)
            scene = self._open(pane, index.find_neighbourhood(nodes) if nodes else whole)
        self._set_selected(Selected(pane, scene.find_value_box(value), value, is_centred=True))

    def _reveal_module(self, pane: int, index: GraphIndex, module: str) -> None:
        """Open a module, and select all of it as if it were one folded box."""
        scene = self._open(pane, index.find_module_region(module))
        content = FoldedModule("Module", module, scene.nodes, scene.region)
        inputs = list({edge.value: edge for edge in scene.inputs}.values())
        box = Box(module, content.title, content, None, [], [*inputs], scene.outputs)
        self._set_selected(Selected(pane, box, is_centred=True))

    def _set_selected(self, selected: Selected | None) -> None:
        self.selected = selected
        self._notify("selected")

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
        self.selected = None
        self._notify("moved")

    def _notify(self, event: Event) -> None:
        for observer in list(self._observers):
            observer(event)


def _describe_selected(selected: Selected) -> NodeDetails:
    if selected.value is not None:
        return describe_value(selected.value)
    assert selected.box is not None
    return describe_node(selected.box)
