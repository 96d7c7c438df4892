"""Build the boxes and edges that one pane draws of a region."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import onnx_ir as ir

from nbtools.base.wording import format_count
from nbtools.graph.view.folding import FoldedModule, choose_folds
from nbtools.graph.view.index import MAX_FANOUT, GraphIndex, GraphRegion, list_values_read

Mark = Literal["removed", "added", "changed"]

_DENSE_CONSTANTS = ("value", "value_float", "value_floats", "value_int", "value_ints")


@dataclass(eq=False)
class Edge:
    """A value as it is drawn. Several values may share an edge, and a value with many readers has one for each."""

    label: str
    value: ir.Value
    tensor: ir.TensorProtocol | None = None  # Set for a weight, which is drawn as a row in its reader's box.


@dataclass(frozen=True)
class OpenButton:
    """A button in a box that opens a subgraph, a function or the folded nodes."""

    label: str
    text: str
    region: GraphRegion


@dataclass(eq=False)
class Box:
    """One node as it is drawn, or several that are folded together."""

    name: str
    title: str
    content: ir.Node | FoldedModule
    mark: Mark | None
    buttons: Sequence[OpenButton]
    inputs: list[Edge | None] = field(default_factory=list)
    outputs: list[Edge] = field(default_factory=list)

    @property
    def nodes(self) -> Sequence[ir.Node]:
        return self.content.nodes if isinstance(self.content, FoldedModule) else [self.content]

    @property
    def insides(self) -> list[GraphRegion]:
        """The regions that can be opened from this box."""
        blocks = self.content.blocks if isinstance(self.content, FoldedModule) else ()
        return [region for _, region in blocks] or [button.region for button in self.buttons]


class Scene:
    """The `boxes` of a region, joined by edges. `inputs` and `outputs` are the edges that cross the region's border."""

    def __init__(self, index: GraphIndex, region: GraphRegion, marks: Mapping[ir.Node, Mark]) -> None:
        self.index, self.region, self._marks = index, region, marks
        self.nodes = index.list_nodes(region)
        self.inputs: list[Edge] = []
        self.outputs: list[Edge] = []
        self._box_of = self._make_boxes()
        self.boxes = list(dict.fromkeys(self._box_of.values()))
        self._edges: dict[ir.Value, Edge] = {}
        self._connect()

    @property
    def focus(self) -> list[Box]:
        """The boxes that the pane opens on."""
        if self.region.around:
            return list(dict.fromkeys(self._box_of[node] for node in self.region.around if node in self._box_of))
        marked = [box for box in self.boxes if box.mark]
        folds = [box for box in self.boxes if isinstance(box.content, FoldedModule)]
        return marked or sorted(folds, key=lambda box: -len(box.nodes))[:1]

    @cached_property
    def edge_names(self) -> dict[Edge, str]:
        """A unique name for each edge, by which the drawing and its clicks know it."""
        attached = [edge for box in self.boxes for edge in (*box.inputs, *box.outputs) if edge]
        names: dict[Edge, str] = {}
        taken = {""}
        for index, edge in enumerate(dict.fromkeys([*attached, *self.inputs, *self.outputs])):
            name = edge.label
            while name in taken:
                name += f" #{index}"
            taken.add(name)
            names[edge] = name
        return names

    def get_box(self, node: ir.Node) -> Box | None:
        """Get the box that holds `node`, alone or folded; `None` if it is not drawn."""
        return self._box_of.get(node)

    def find_value_box(self, value: ir.Value) -> Box | None:
        """Find the box that computes `value`, or else the first that reads it."""
        readers = (box for box in self.boxes if any(edge and edge.value is value for edge in box.inputs))
        return self._find_source_box(value) or next(readers, None)

    def _make_boxes(self) -> dict[ir.Node, Box]:
        folded: dict[ir.Node, Box] = {}
        for fold in choose_folds(self.index, self.region, self.nodes):
            folded |= dict.fromkeys(fold.nodes, self._build_fold_box(fold))
        drawn = [node for node in self.nodes if node in folded or not self._is_inlined_constant(node)]
        return {node: folded.get(node) or self._build_node_box(node) for node in drawn}

    def _is_inlined_constant(self, node: ir.Node) -> bool:
        """Tell whether `node` is drawn as a row in its readers' boxes. A marked or requested constant is not."""
        if _read_constant(node) is None or node in self._marks or node in self.region.around:
            return False
        return bool(node.outputs[0].uses()) and not node.outputs[0].is_graph_output() and len(self.nodes) > 1

    def _build_node_box(self, node: ir.Node) -> Box:
        inner = list(self.index.list_inner_graphs(node))
        buttons = [
            OpenButton(label, f"Open {format_count(len(graph), 'node')}", GraphRegion(self.region.part, graph))
            for label, graph in inner
        ]
        return Box(self.index.names[node], node.op_type, node, self._find_mark(node), buttons)

    def _find_mark(self, node: ir.Node) -> Mark | None:
        """Find the node's own mark, or "changed" if one of its subgraphs holds a marked node."""
        if node in self._marks or not self._marks:
            return self._marks.get(node)
        inner = (inner_node for _, graph in self.index.list_inner_graphs(node) for inner_node in graph.all_nodes())
        return "changed" if any(inner_node in self._marks for inner_node in inner) else None

    def _build_fold_box(self, fold: FoldedModule) -> Box:
        """Build the box of a fold. For repeated blocks, its button opens the first one that holds a marked node."""
        marked = next((node for node in fold.nodes if self._find_mark(node)), None)
        text = f"Open {format_count(len(fold.nodes), 'node')}"
        inside = fold.inside
        if fold.blocks:
            wanted = self.index.modules[marked] + "." if marked else ""
            number, inside = next((b for b in fold.blocks if wanted.startswith(b[1].module + ".")), fold.blocks[0])
            text = f"Open block {number}"
        button = OpenButton(fold.name, text, inside)
        return Box(f"[{fold.name}]", fold.title, fold, "changed" if marked else None, [button])

    def _connect(self) -> None:
        """Give every box its input and output edges."""
        reads = {box: self._list_reads(box) for box in self.boxes}
        readers = Counter(value for values in reads.values() for value in set(values))
        for box in self.boxes:
            self._add_outputs(box, readers)
        for box, values in reads.items():
            is_fold = isinstance(box.content, FoldedModule)
            named = _merge_numbered(values, ir.Value.is_graph_input) if is_fold else [(None, value) for value in values]
            box.inputs = [self._add_input_edge(value, label, readers[value] > MAX_FANOUT) for label, value in named]
        if self.region == GraphRegion(self.region.part, self.region.graph):
            passed_through = [value for value in self.region.graph.outputs if value.producer() is None]
            self.outputs += filter(
                None, (self._add_input_edge(value, None, has_high_fanout=False) for value in passed_through)
            )
            for value in self.region.graph.inputs:
                if not (value.uses() or value.is_graph_output() or value.is_initializer()):
                    self._add_input_edge(value, None, has_high_fanout=False)

    def _list_reads(self, box: Box) -> list[ir.Value | None]:
        if isinstance(box.content, ir.Node):
            return list_values_read(box.content)
        values = dict.fromkeys(value for node in box.nodes for value in list_values_read(node) if value is not None)
        return [value for value in values if self._find_source_box(value) is not box and get_weight(value) is None]

    def _find_source_box(self, value: ir.Value) -> Box | None:
        producer = value.producer()
        return None if producer is None else self._box_of.get(producer)

    def _add_outputs(self, box: Box, readers: Mapping[ir.Value | None, int]) -> None:
        values = [value for node in box.nodes for value in node.outputs]
        leaving = [value for value in values if self._leaves_region(value)]
        if isinstance(box.content, FoldedModule):
            merged = _merge_numbered(leaving, ir.Value.is_graph_output)
            box.outputs = [Edge(label or value.name or "", value) for label, value in merged if value]
            self.outputs += box.outputs
            self._edges |= {value: Edge(value.name or "", value) for value in values if value in readers}
            box.outputs += [self._edges[value] for value in values if value in readers]
        else:
            self._edges |= {value: Edge(value.name or "", value) for value in values}
            box.outputs = [self._edges[value] for value in values]
            self.outputs += [self._edges[value] for value in leaving]
        shared = [
            value for value in values if readers.get(value, 0) > MAX_FANOUT and self._edges[value] not in self.outputs
        ]
        self.outputs += [self._edges[value] for value in shared if get_weight(value) is None]

    def _leaves_region(self, value: ir.Value) -> bool:
        if value.is_graph_output():
            return True
        outside = (node for node in value.consumers() if node not in self._box_of)
        return get_weight(value) is None and any(self.index.graph_of.get(node) is self.region.graph for node in outside)

    def _add_input_edge(self, value: ir.Value | None, label: str | None, has_high_fanout: bool) -> Edge | None:
        """Return the edge through which a box reads `value`, and add a scene input if no box here provides it."""
        if value is None:
            return None
        tensor = get_weight(value)
        if tensor is not None and (has_high_fanout or value not in self._edges):
            return Edge(value.name or "", value, tensor)
        if value in self._edges and not (has_high_fanout or label):
            return self._edges[value]
        # Long edges cost Netron's layout far more than boxes do, so a value with many readers is repeated for each.
        edge = Edge(label or value.name or "", value)
        self.inputs.append(edge)
        if not (has_high_fanout or label):
            self._edges[value] = edge
        return edge


def get_weight(value: ir.Value) -> ir.TensorProtocol | None:
    """Get the tensor behind an initializer or a `Constant`."""
    producer = value.producer()
    return value.const_value if producer is None else _read_constant(producer)


def classify_value(value: ir.Value) -> Literal["input", "output", "weight", "value"]:
    """Tell what a value is to its graph. An input with a default, as every weight is in IR 3, counts as a weight."""
    if value.is_graph_output() and not value.is_graph_input():
        return "output"
    if get_weight(value) is not None:
        return "weight"
    return "input" if value.is_graph_input() else "value"


def _read_constant(node: ir.Node) -> ir.TensorProtocol | None:
    if node.op_type != "Constant" or len(node.attributes) != 1 or len(node.outputs) != 1:
        return None
    [attribute] = node.attributes.values()
    if attribute.is_ref() or attribute.name not in _DENSE_CONSTANTS:
        return None
    return ir.convenience.get_const_tensor(node.outputs[0])


def _merge_numbered(
    values: Sequence[ir.Value | None], is_interface: Callable[[ir.Value], bool]
) -> list[tuple[str | None, ir.Value | None]]:
    """Merge graph inputs or outputs that differ only by a number, such as the KV cache's, into one labelled value."""
    groups: dict[object, list[ir.Value]] = defaultdict(list)
    for value in filter(None, values):
        groups[re.sub(r"\d+", "*", value.name or "") if is_interface(value) else value].append(value)
    return [(f"{key} ({len(group)})" if len(group) > 1 else None, group[0]) for key, group in groups.items()]
