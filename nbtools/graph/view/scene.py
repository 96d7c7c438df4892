"""The boxes and edges that one pane draws of a place."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from nbtools.base.wording import format_count
from nbtools.graph.view.folding import Fold, folds_of
from nbtools.graph.view.index import HUB, GraphIndex, Place, values_read

Mark = Literal["removed", "added", "changed"]

_DENSE_CONSTANTS = ("value", "value_float", "value_floats", "value_int", "value_ints")


@dataclass(eq=False)
class Wire:
    """A value as drawn. Several values may share a wire, and a value that is cut has one for each reader."""

    label: str
    value: ir.Value
    tensor: ir.TensorProtocol | None = None  # set for a weight, which is a row in its reader's box


@dataclass(frozen=True)
class Door:
    """A button in a box that leads inside it."""

    label: str
    text: str
    place: Place


@dataclass(eq=False)
class Box:
    name: str
    title: str
    content: ir.Node | Fold
    mark: Mark | None
    doors: Sequence[Door]
    inputs: list[Wire | None] = field(default_factory=list)
    outputs: list[Wire] = field(default_factory=list)

    @property
    def nodes(self) -> Sequence[ir.Node]:
        return self.content.nodes if isinstance(self.content, Fold) else [self.content]

    @property
    def insides(self) -> list[Place]:
        """The places in this box."""
        blocks = self.content.blocks if isinstance(self.content, Fold) else ()
        return [place for _, place in blocks] or [door.place for door in self.doors]


class Scene:
    """`boxes`, joined by wires, with `inputs` and `outputs` where wires cross the edge of the place."""

    def __init__(self, atlas: GraphIndex, place: Place, marks: Mapping[ir.Node, Mark]) -> None:
        self.atlas, self.place, self._marks = atlas, place, marks
        self.nodes = atlas.nodes_at(place)
        self.inputs: list[Wire] = []
        self.outputs: list[Wire] = []
        self._box_of = self._make_boxes()
        self.boxes = list(dict.fromkeys(self._box_of.values()))
        self._wires: dict[ir.Value, Wire] = {}
        self._connect()

    @property
    def focus(self) -> list[Box]:
        """The boxes that the pane opens on."""
        if self.place.around:
            return list(dict.fromkeys(self._box_of[node] for node in self.place.around if node in self._box_of))
        marked = [box for box in self.boxes if box.mark]
        folds = [box for box in self.boxes if isinstance(box.content, Fold)]
        return marked or sorted(folds, key=lambda box: -len(box.nodes))[:1]

    def _make_boxes(self) -> dict[ir.Node, Box]:
        folded: dict[ir.Node, Box] = {}
        for fold in folds_of(self.atlas, self.place, self.nodes):
            folded |= dict.fromkeys(fold.nodes, self._fold_box(fold))
        drawn = [node for node in self.nodes if node in folded or not self._is_row(node)]
        return {node: folded.get(node) or self._node_box(node) for node in drawn}

    def _is_row(self, node: ir.Node) -> bool:
        """Constants are rows in their readers' boxes, unless they are what the user came to see."""
        if _constant(node) is None or node in self._marks or node in self.place.around:
            return False
        return bool(node.outputs[0].uses()) and not node.outputs[0].is_graph_output() and len(self.nodes) > 1

    def _node_box(self, node: ir.Node) -> Box:
        inner = list(self.atlas.inner_graphs(node))
        doors = [Door(label, f"Open {format_count(len(g), 'node')}", Place(self.place.part, g)) for label, g in inner]
        return Box(self.atlas.names[node], node.op_type, node, self._mark(node), doors)

    def _mark(self, node: ir.Node) -> Mark | None:
        if node in self._marks or not self._marks:
            return self._marks.get(node)
        inner = (step for _, graph in self.atlas.inner_graphs(node) for step in graph.all_nodes())
        return "changed" if any(step in self._marks for step in inner) else None

    def _fold_box(self, fold: Fold) -> Box:
        marked = next((node for node in fold.nodes if self._mark(node)), None)
        text, inside = f"Open {format_count(len(fold.nodes), 'node')}", fold.inside
        if fold.blocks:
            wanted = self.atlas.modules[marked] + "." if marked else ""
            index, inside = next((b for b in fold.blocks if wanted.startswith(b[1].module + ".")), fold.blocks[0])
            text = f"Open block {index}"
        return Box(f"[{fold.name}]", fold.title, fold, "changed" if marked else None, [Door(fold.name, text, inside)])

    def _connect(self) -> None:
        reads = {box: self._reads(box) for box in self.boxes}
        readers = Counter(value for values in reads.values() for value in set(values))
        for box in self.boxes:
            self._add_outputs(box, readers)
        for box, values in reads.items():
            is_fold = isinstance(box.content, Fold)
            named = _merged(values, ir.Value.is_graph_input) if is_fold else [(None, value) for value in values]
            box.inputs = [self._wire(value, label, readers[value] > HUB) for label, value in named]
        if self.place == Place(self.place.part, self.place.graph):
            passed_through = [value for value in self.place.graph.outputs if value.producer() is None]
            self.outputs += filter(None, (self._wire(value, None, is_hub=False) for value in passed_through))

    def _reads(self, box: Box) -> list[ir.Value | None]:
        if isinstance(box.content, ir.Node):
            return values_read(box.content)
        values = dict.fromkeys(value for node in box.nodes for value in values_read(node) if value is not None)
        return [value for value in values if self._source(value) is not box and weight_of(value) is None]

    def _source(self, value: ir.Value) -> Box | None:
        producer = value.producer()
        return None if producer is None else self._box_of.get(producer)

    def _add_outputs(self, box: Box, readers: Mapping[ir.Value | None, int]) -> None:
        values = [value for node in box.nodes for value in node.outputs]
        leaving = [value for value in values if self._leaves(value)]
        if isinstance(box.content, Fold):
            ports = _merged(leaving, ir.Value.is_graph_output)
            box.outputs = [Wire(label or value.name or "", value) for label, value in ports if value]
            self.outputs += box.outputs
            self._wires |= {value: Wire(value.name or "", value) for value in values if value in readers}
            box.outputs += [self._wires[value] for value in values if value in readers]
        else:
            self._wires |= {value: Wire(value.name or "", value) for value in values}
            box.outputs = [self._wires[value] for value in values]
            self.outputs += [self._wires[value] for value in leaving]
        hubs = [value for value in values if readers.get(value, 0) > HUB and self._wires[value] not in self.outputs]
        self.outputs += [self._wires[value] for value in hubs if weight_of(value) is None]

    def _leaves(self, value: ir.Value) -> bool:
        if value.is_graph_output():
            return True
        outside = (node for node in value.consumers() if node not in self._box_of)
        return weight_of(value) is None and any(self.atlas.graph_of.get(node) is self.place.graph for node in outside)

    def _wire(self, value: ir.Value | None, label: str | None, is_hub: bool) -> Wire | None:
        if value is None:
            return None
        tensor = weight_of(value)
        if tensor is not None and (is_hub or value not in self._wires):
            return Wire(value.name or "", value, tensor)
        if value in self._wires and not (is_hub or label):
            return self._wires[value]
        # Long edges cost Netron's layout far more than boxes do, so each reader of a hub gets an input of its own.
        wire = Wire(label or value.name or "", value)
        self.inputs.append(wire)
        if not (is_hub or label):
            self._wires[value] = wire
        return wire


def weight_of(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind an initializer or a `Constant`."""
    producer = value.producer()
    return value.const_value if producer is None else _constant(producer)


def _constant(node: ir.Node) -> ir.TensorProtocol | None:
    if node.op_type != "Constant" or len(node.attributes) != 1 or len(node.outputs) != 1:
        return None
    [attribute] = node.attributes.values()
    if attribute.is_ref() or attribute.name not in _DENSE_CONSTANTS:
        return None
    return ir.convenience.get_const_tensor(node.outputs[0])


def _merged(
    values: Sequence[ir.Value | None], is_port: Callable[[ir.Value], bool]
) -> list[tuple[str | None, ir.Value | None]]:
    """The graph's ports that differ only by number, such as a cache's, as one labelled value each."""
    groups: dict[object, list[ir.Value]] = defaultdict(list)
    for value in filter(None, values):
        groups[re.sub(r"\d+", "*", value.name or "") if is_port(value) else value].append(value)
    return [(f"{key} ({len(group)})" if len(group) > 1 else None, group[0]) for key, group in groups.items()]
