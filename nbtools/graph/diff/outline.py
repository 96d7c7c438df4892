"""A model as one flat list of vertices, with its subgraphs and functions in it, sorted by depth."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import onnx_ir as ir

from nbtools.graph.diff.attributes import canonical, canonical_attributes, subgraphs_of
from nbtools.graph.diff.plumbing import is_plumbing
from nbtools.graph.diff.vertex import Constant, Kind, Slot, Source, Use, Vertex
from nbtools.graph.provenance import module_of
from nbtools.graph.weights import Contents, literal_of

# The attribute under which a vertex keeps how many outputs it has. No ONNX attribute has a space in its name.
OUTPUT_COUNT = "output count"


class Numbering:
    """What the two sides of a comparison share, so that equal things get equal numbers."""

    def __init__(self) -> None:
        self.contents = Contents()
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


class Outline:
    def __init__(self, model: ir.Model, numbering: Numbering) -> None:
        self.model = model
        self.vertices: list[Vertex] = []
        self.constants: dict[ir.Value, Constant] = {}
        self._numbering = numbering
        self._producers: dict[ir.Value, Source] = {}
        self._reads: list[tuple[Vertex, Slot, ir.Value]] = []

        self.inputs = [self._add_value("input", value) for value in _real_inputs(model)]
        self._add_nodes(model.graph, model.opset_imports, None, ())
        self.outputs = [self._add_output(value) for value in model.graph.outputs]
        self.functions = [self._add_function(function) for function in model.functions.values()]
        self._connect()
        self.vertices = _by_depth(self.vertices)
        for vertex in self.vertices:
            _characterize(vertex, numbering)

    def _add(self, vertex: Vertex) -> Vertex:
        self.vertices.append(vertex)
        return vertex

    def _add_value(self, kind: Kind, value: ir.Value) -> Vertex:
        vertex = self._add(Vertex(kind, kind, value=value))
        self._producers[value] = Source(vertex, 0)
        return vertex

    def _add_output(self, value: ir.Value) -> Vertex:
        vertex = self._add(Vertex("output", "output", value=value))
        self._reads.append((vertex, 0, value))
        return vertex

    def _add_function(self, function: ir.Function) -> Vertex:
        name = f"function {_qualified(*function.identifier())}"
        vertex = self._add(Vertex("function", name))
        vertex.attributes = canonical(function.attributes.values(), self._numbering.contents)
        vertex.attributes |= {f"opset {domain}".strip(): version for domain, version in function.opset_imports.items()}
        self._add_body(vertex, name, function.graph, function.opset_imports)
        return vertex

    def _add_body(self, owner: Vertex, name: str, graph: ir.Graph, opsets: Mapping[str, int]) -> None:
        """The owner reads both ends of its body, which makes the body one more part of the wiring."""
        scope = (*owner.scope, name)
        for index, value in enumerate(graph.inputs):
            argument = self._add_value("subgraph input", value)
            argument.scope, argument.owner = scope, owner
            owner.sources[f"{name} input {index}"] = Source(argument, 0)
        self._add_nodes(graph, opsets, owner, scope)
        self._reads += [(owner, f"{name} output {index}", value) for index, value in enumerate(graph.outputs)]

    def _add_nodes(
        self, graph: ir.Graph, opsets: Mapping[str, int], owner: Vertex | None, scope: tuple[str, ...]
    ) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                self._add_constant(value, value.const_value)
        for node in graph:
            if (tensor := literal_of(node)) is not None:
                self._add_constant(node.outputs[0], tensor)
            else:
                op = _qualified(node.domain, node.op_type, node.overload)
                self._add_node(Vertex("node", op, scope, owner, node, module=module_of(node)), node, opsets)

    def _add_node(self, vertex: Vertex, node: ir.Node, opsets: Mapping[str, int]) -> None:
        self._add(vertex)
        vertex.attributes = canonical_attributes(node, opsets, self._numbering.contents)
        vertex.attributes[OUTPUT_COUNT] = _output_count(node)
        self._reads += [(vertex, slot, value) for slot, value in enumerate(node.inputs) if value is not None]
        for index, value in enumerate(node.outputs):
            self._producers[value] = Source(vertex, index)
        for attribute in node.attributes.values():
            for name, graph in subgraphs_of(attribute).items():
                self._add_body(vertex, name, graph, opsets)

    def _add_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        port = self._producers[value].vertex if value in self._producers else None
        self.constants[value] = Constant(self._numbering.contents.number(tensor), value, tensor, port)

    def _connect(self) -> None:
        for vertex, slot, value in self._reads:
            if value in self.constants:
                vertex.constants[slot] = self.constants[value]
                continue
            if value not in self._producers:
                self._add_value("undefined value", value)
            vertex.sources[slot] = self._producers[value]
        for vertex in self.vertices:
            for slot, source in vertex.sources.items():
                source.vertex.uses.append(Use(source.output, vertex, slot))


def _real_inputs(model: ir.Model) -> list[ir.Value]:
    """Before IR version 4, every weight had to be listed among the inputs."""
    return [value for value in model.graph.inputs if model.ir_version >= 4 or not value.is_initializer()]


def _qualified(domain: str, name: str, overload: str) -> str:
    return ".".join(filter(None, (domain, name))) + (f":{overload}" if overload else "")


def _output_count(node: ir.Node) -> int:
    """An optional output is left out by an empty name, or by ending the list before it."""
    count = len(node.outputs)
    while count and node.outputs[count - 1].name == "" and not node.outputs[count - 1].uses():
        count -= 1
    return count


def _by_depth(vertices: Sequence[Vertex]) -> list[Vertex]:
    waiting = {vertex: len(vertex.sources) for vertex in vertices}
    order = [vertex for vertex in vertices if not vertex.sources]
    for vertex in order:
        for _, user, _ in vertex.uses:
            waiting[user] -= 1
            if not waiting[user]:
                user.depth = vertex.depth + 1
                order.append(user)
    # Only a cycle leaves vertices waiting. Such a graph cannot run, but its diff may show what broke it.
    return order + [vertex for vertex in vertices if waiting[vertex]]


def _characterize(vertex: Vertex, number: Numbering) -> None:
    sources = vertex.sources.items()
    constants = frozenset((slot, constant.content) for slot, constant in vertex.constants.items())
    name = vertex.value.name if vertex.value is not None and vertex.kind != "subgraph input" else None
    vertex.role = number(vertex.op, vertex.scope)
    vertex.label = number(vertex.role, name, frozenset(vertex.attributes.items()), constants, len(sources))
    vertex.skeleton = hash((vertex.role, frozenset((slot, source.vertex.skeleton) for slot, source in sources)))
    vertex.meaning = hash((vertex.label, frozenset((slot, above.meaning, index) for slot, (above, index) in sources)))
    vertex.is_plumbing = is_plumbing(vertex)
