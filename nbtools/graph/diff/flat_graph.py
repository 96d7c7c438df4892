"""Flatten a model into the form in which it is compared: one list of nodes, each with hashable keys."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from nbtools.graph.provenance import module_of
from nbtools.graph.weights import Contents, literal_of, subgraphs_of

T = TypeVar("T")
NodeKind = Literal["node", "input", "output", "subgraph input", "function", "undefined value"]

# Where a node reads an operand: an input's position, or an input or output of a subgraph, such as "body output 0".
Slot = int | str


class ConstantOperand(NamedTuple):
    """An initializer or the output of a `Constant` node. Two with equal `content` hold equal data."""

    content: int
    value: ir.Value
    tensor: ir.TensorProtocol
    # The graph input through which a caller may override it.
    graph_input: DiffNode | None = None

    @property
    def is_weight(self) -> bool:
        """Whether it is a weight, as opposed to a scalar or a list of axes or sizes."""
        size = self.tensor.size
        return size > 16 or (size > 1 and self.tensor.dtype.is_floating_point())


class NodeOutput(NamedTuple):
    """One output of a node, by its index."""

    node: DiffNode
    output: int


class NodeUse(NamedTuple):
    """One use of a node's `output`: the `node` that reads it, and in which `slot`."""

    output: int
    node: DiffNode
    slot: Slot


@dataclass(eq=False, slots=True, repr=False)
class DiffNode:
    """An ONNX node, a graph's input or output, or a function's definition, in one form that can be matched.

    The four keys are comparable between the two sides of a diff.

    Attributes:
        scope: The names of the subgraph attributes that lead here from the main graph.
        owner: The node that holds the innermost of those subgraphs.
        sources: The operands that other nodes compute.
        constants: The operands that are constant.
        op_key: Equal if the operator and the scope are.
        signature: Equal if the operator, scope, attributes and constants are.
        structure_hash: Equal if the operators of this node and of everything upstream are.
        value_hash: Equal if the signatures of this node and of everything upstream are, so that it computes the same.
        depth: The length of the longest path to it from a node with no sources.
        is_shape_op: Whether it computes with the shapes of tensors, and never with their data.
        counterpart: The node that it is matched with on the other side.
    """

    kind: NodeKind
    op: str
    scope: tuple[str, ...] = ()
    owner: DiffNode | None = None
    ir_node: ir.Node | None = None
    value: ir.Value | None = None
    module: str = ""
    attributes: dict[str, Hashable] = field(default_factory=dict)
    sources: dict[Slot, NodeOutput] = field(default_factory=dict)
    constants: dict[Slot, ConstantOperand] = field(default_factory=dict)
    uses: list[NodeUse] = field(default_factory=list)

    op_key: int = 0
    signature: int = 0
    structure_hash: int = 0
    value_hash: int = 0

    depth: int = 0
    is_shape_op: bool = False
    counterpart: DiffNode | None = None

    @property
    def is_interface(self) -> bool:
        return self.kind in ("input", "output")

    @property
    def is_unmatched(self) -> bool:
        """Whether it is a part of the computation that was removed or added. Inputs and outputs never are."""
        return self.counterpart is None and not self.is_interface

    @property
    def has_weights(self) -> bool:
        return any(constant.is_weight for constant in self.constants.values())

    @property
    def title(self) -> str:
        if self.ir_node is not None:
            return self.ir_node.op_type
        if self.value is not None and self.kind != "subgraph input":
            return f"{self.kind} {self.value.name}"
        return self.op

    def operand(self, slot: Slot) -> NodeOutput | ConstantOperand | None:
        return self.sources.get(slot) or self.constants.get(slot)

    def slots(self) -> list[Slot]:
        return [*self.sources, *self.constants]


# The attribute under which a node keeps how many outputs it has. No ONNX attribute has a space in its name.
OUTPUT_COUNT = "output count"


class Interner:
    """Maps equal keys and equal tensors to equal integers. Both sides of a diff share one."""

    def __init__(self) -> None:
        self.contents = Contents()
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


class FlatGraph:
    """A model as one list of `DiffNode`s, sorted by depth, with the nodes of its subgraphs and functions inlined."""

    def __init__(self, model: ir.Model, interner: Interner) -> None:
        self.model = model
        self.nodes: list[DiffNode] = []
        self.constants: dict[ir.Value, ConstantOperand] = {}
        self._interner = interner
        self._producers: dict[ir.Value, NodeOutput] = {}
        self._reads: list[tuple[DiffNode, Slot, ir.Value]] = []

        self.inputs = [self._add_value("input", value) for value in _list_inputs(model)]
        self._add_nodes(model.graph, model.opset_imports, None, ())
        self.outputs = [self._add_output(value) for value in model.graph.outputs]
        self.functions = [self._add_function(function) for function in model.functions.values()]
        self._connect()
        self.nodes = _sort_by_depth(self.nodes)
        for node in self.nodes:
            _compute_keys(node, interner)

    def _add(self, node: DiffNode) -> DiffNode:
        self.nodes.append(node)
        return node

    def _add_value(self, kind: NodeKind, value: ir.Value) -> DiffNode:
        node = self._add(DiffNode(kind, kind, value=value))
        self._producers[value] = NodeOutput(node, 0)
        return node

    def _add_output(self, value: ir.Value) -> DiffNode:
        node = self._add(DiffNode("output", "output", value=value))
        self._reads.append((node, 0, value))
        return node

    def _add_function(self, function: ir.Function) -> DiffNode:
        name = f"function {_qualify_name(*function.identifier())}"
        node = self._add(DiffNode("function", name))
        node.attributes = normalize_attributes(function.attributes.values(), self._interner.contents)
        node.attributes |= {f"opset {domain}".strip(): version for domain, version in function.opset_imports.items()}
        self._add_body(node, name, function.graph, function.opset_imports)
        return node

    def _add_body(self, owner: DiffNode, name: str, graph: ir.Graph, opsets: Mapping[str, int]) -> None:
        """Add a subgraph. Its owner reads the subgraph's inputs and outputs, so they are matched like any operand."""
        scope = (*owner.scope, name)
        for index, value in enumerate(graph.inputs):
            argument = self._add_value("subgraph input", value)
            argument.scope, argument.owner = scope, owner
            owner.sources[f"{name} input {index}"] = NodeOutput(argument, 0)
        self._add_nodes(graph, opsets, owner, scope)
        self._reads += [(owner, f"{name} output {index}", value) for index, value in enumerate(graph.outputs)]

    def _add_nodes(
        self, graph: ir.Graph, opsets: Mapping[str, int], owner: DiffNode | None, scope: tuple[str, ...]
    ) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                self._add_constant(value, value.const_value)
        for node in graph:
            if (tensor := literal_of(node)) is not None:
                self._add_constant(node.outputs[0], tensor)
            else:
                op = _qualify_name(node.domain, node.op_type, node.overload)
                self._add_node(DiffNode("node", op, scope, owner, node, module=module_of(node)), node, opsets)

    def _add_node(self, node: DiffNode, ir_node: ir.Node, opsets: Mapping[str, int]) -> None:
        self._add(node)
        node.attributes = normalize_node_attributes(ir_node, opsets, self._interner.contents)
        node.attributes[OUTPUT_COUNT] = _count_outputs(ir_node)
        self._reads += [(node, slot, value) for slot, value in enumerate(ir_node.inputs) if value is not None]
        for index, value in enumerate(ir_node.outputs):
            self._producers[value] = NodeOutput(node, index)
        for attribute in ir_node.attributes.values():
            for name, graph in subgraphs_of(attribute).items():
                self._add_body(node, name, graph, opsets)

    def _add_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        graph_input = self._producers[value].node if value in self._producers else None
        self.constants[value] = ConstantOperand(self._interner.contents.number(tensor), value, tensor, graph_input)

    def _connect(self) -> None:
        """Resolve each recorded read to a constant or a producer, and fill in the uses."""
        for node, slot, value in self._reads:
            if value in self.constants:
                node.constants[slot] = self.constants[value]
                continue
            if value not in self._producers:
                self._add_value("undefined value", value)
            node.sources[slot] = self._producers[value]
        for node in self.nodes:
            for slot, source in node.sources.items():
                source.node.uses.append(NodeUse(source.output, node, slot))


def _list_inputs(model: ir.Model) -> list[ir.Value]:
    """List the graph's inputs, without the weights that had to be listed among them before IR version 4."""
    return [value for value in model.graph.inputs if model.ir_version >= 4 or not value.is_initializer()]


def _qualify_name(domain: str, name: str, overload: str) -> str:
    return ".".join(filter(None, (domain, name))) + (f":{overload}" if overload else "")


def _count_outputs(node: ir.Node) -> int:
    """Count the outputs, without trailing optional ones that an empty name leaves out."""
    count = len(node.outputs)
    while count and node.outputs[count - 1].name == "" and not node.outputs[count - 1].uses():
        count -= 1
    return count


def _sort_by_depth(nodes: Sequence[DiffNode]) -> list[DiffNode]:
    """Sort the nodes topologically, and set their depths."""
    waiting = {node: len(node.sources) for node in nodes}
    order = [node for node in nodes if not node.sources]
    for node in order:
        for _, user, _ in node.uses:
            waiting[user] -= 1
            if not waiting[user]:
                user.depth = node.depth + 1
                order.append(user)
    # Only a cycle leaves nodes waiting. Such a graph cannot run, but its diff may show what broke it.
    return order + [node for node in nodes if waiting[node]]


def _compute_keys(node: DiffNode, intern: Interner) -> None:
    sources = node.sources.items()
    constants = frozenset((slot, constant.content) for slot, constant in node.constants.items())
    name = node.value.name if node.value is not None and node.kind != "subgraph input" else None
    node.op_key = intern(node.op, node.scope)
    node.signature = intern(node.op_key, name, frozenset(node.attributes.items()), constants, len(sources))
    node.structure_hash = hash((node.op_key, frozenset((slot, source.node.structure_hash) for slot, source in sources)))
    node.value_hash = hash(
        (node.signature, frozenset((slot, producer.value_hash, index) for slot, (producer, index) in sources))
    )
    node.is_shape_op = _is_shape_op(node)


_SHAPE_ARITHMETIC = frozenset({
    "Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Concat", "Div", "Equal", "Floor", "Gather", "Greater",
    "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "ReduceProd",
    "Reshape", "Slice", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip


def _is_shape_op(node: DiffNode) -> bool:
    """Tell whether `node` computes only with shapes. Its sources must have been classified already."""
    if node.op in ("Shape", "Size"):
        return True
    if node.op == "ConstantOfShape":
        return _fills_shape_vector(node)
    return node.op in _SHAPE_ARITHMETIC and _reads_only_sizes(node)


def _reads_only_sizes(node: DiffNode) -> bool:
    return all(source.node.is_shape_op for source in node.sources.values()) and all(
        constant.tensor.dtype.is_integer() and not constant.is_weight for constant in node.constants.values()
    )


def _fills_shape_vector(node: DiffNode) -> bool:
    """Recognise the short integer vectors from which exporters build the arguments of `Expand` and `Pad`."""
    fill = node.ir_node.attributes.get("value") if node.ir_node else None
    if fill is None or fill.is_ref() or not fill.as_tensor().dtype.is_integer():
        return False
    if length := node.constants.get(0):
        return length.tensor.size == 1 and length.tensor.numpy().item() <= 16
    return all(producer.op == "Shape" and _reads_only_sizes(producer) for producer, _ in node.sources.values())


_Type = ir.AttributeType


def normalize_node_attributes(node: ir.Node, opsets: Mapping[str, int], contents: Contents) -> dict[str, Hashable]:
    """Normalize the attributes that differ from the operator's defaults. Some tools write every default out."""
    if not node.attributes:
        return {}
    defaults = _normalize_defaults(node.domain, node.op_type, opsets.get(node.domain))
    found = normalize_attributes(node.attributes.values(), contents)
    return {name: value for name, value in found.items() if name not in defaults or defaults[name] != value}


def normalize_attributes(attributes: Iterable[ir.Attr], contents: Contents) -> dict[str, Hashable]:
    """Turn attributes into hashable values that are equal exactly when the attributes mean the same."""
    return {attribute.name: (attribute.type, _normalize_value(attribute, contents)) for attribute in attributes}


def _normalize_value(attribute: ir.Attr, contents: Contents) -> Hashable:
    value = attribute.value
    if attribute.is_ref() or value is None:
        return "from the caller", attribute.ref_attr_name
    match attribute.type:
        case _Type.INT:
            return int(value)
        case _Type.INTS:
            return tuple(map(int, value))
        case _Type.FLOAT | _Type.FLOATS:
            # Compare the float32 bits: a file keeps no more than those, and NaN then equals itself.
            with np.errstate(over="ignore"):
                return np.asarray(value, np.float32).tobytes()
        case _Type.STRING | _Type.STRINGS:
            texts = [value] if attribute.type == _Type.STRING else value
            return tuple(text.encode() if isinstance(text, str) else text for text in texts)
        case _Type.TENSOR:
            return contents.number(value)
        case _Type.TENSORS:
            return tuple(map(contents.number, value))
        case _Type.GRAPH | _Type.GRAPHS:
            # The nodes inside are compared on their own.
            return len(subgraphs_of(attribute))
    return repr(value)


@cache
def _read_default_attributes(domain: str, op_type: str, opset: int | None) -> dict[str, ir.Attr]:
    if opset is None or not onnx.defs.has(op_type, opset, domain):
        return {}
    declared = onnx.defs.get_schema(op_type, opset, domain).attributes
    return {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in declared.items()
        if attribute.default_value.type not in (_Type.UNDEFINED, _Type.TENSOR)
    }


@cache
def _normalize_defaults(domain: str, op_type: str, opset: int | None) -> dict[str, Hashable]:
    return normalize_attributes(_read_default_attributes(domain, op_type, opset).values(), Contents())


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def find_unique_pairs(old: Iterable[T], new: Iterable[T], key: Callable[[T], Hashable]) -> list[tuple[T, T]]:
    """Pair the items whose key occurs exactly once on each side, in the order of `old`."""
    others = group_by(new, key)
    return [
        (found[0], others[shared][0])
        for shared, found in group_by(old, key).items()
        if len(found) == 1 and len(others.get(shared, ())) == 1
    ]
