"""Add nodes and constants to a graph.

`NodeBuilder` is the one place where surgeries create and name nodes. A `Draft` holds one to edit an existing graph.
The functions below it drive one to write a new graph as formulas, in which numbers and lists become initializers:

    with building("penalty"):
        scores = graph_input("scores", FLOAT, ["batch", "vocabulary"])
        graph_output(op.Where(scores < 0, scores * 1.2, scores / 1.2), "penalized")

It is built on `onnx_ir.node`, because neither library's builder fits an edit. `onnxscript.GraphBuilder` only appends,
names nodes by their count in the graph, and takes other names only through private hooks. Importing it would also add
0.3 s to `import nbtools.surgery`. `onnx_ir.tape.Tape` records nodes, but neither places them nor keeps names unique.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from nbtools.graph.provenance import MODULE, PURPOSE, module_of
from nbtools.graph.tidy import inherit

BOOL, INT64, FLOAT, DOUBLE = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE

Dims = Sequence[int | str | None]
Key = TypeVar("Key")


class NodeBuilder:
    """Adds nodes and initializers to `graph`, under names that are unique in the whole model.

    Builders that work on one model share their names through `parent`. Each has its own cache of constants.

    Attributes:
        graph: The graph that receives initializers and appended nodes.
        main: The model's main graph.
        prefix: What the names of appended nodes start with.
        taken: Every node name and value name in use.
        generated_names: The name that the builder gave to each node output, to tell whether a caller has changed it.
    """

    def __init__(self, graph: ir.Graph, parent: NodeBuilder | None = None) -> None:
        self.graph = graph
        self.main: ir.Graph = parent.main if parent else graph
        self.prefix: str = parent.prefix if parent else ""
        self.taken: set[str] = parent.taken if parent else set()
        self.generated_names: dict[ir.Value, str | None] = parent.generated_names if parent else {}
        self._constants: dict[Hashable, ir.Value] = {}

    def fresh(self, name: str) -> str:
        """Reserve and return `name`, with a numeric suffix if it is taken."""
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        unique = next(candidate for candidate in candidates if candidate not in self.taken)
        self.taken.add(unique)
        return unique

    def add_initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        """Register `tensor` as a new initializer, and rename it to match."""
        tensor.name = self.fresh(name)
        value = ir.val(tensor.name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def constant(self, numbers: ArrayLike, name: str = "constant") -> ir.Value:
        """Return an initializer that holds `numbers`. Equal constants are stored once."""
        array = np.array(numbers)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.add_initializer(name, ir.Tensor(array))
        return self._constants[key]

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
        beside: ir.Node | None = None,
    ) -> ir.Node:
        """Insert a node after `beside`, with its module and source location, or else append one to the graph."""
        name = self.fresh(f"{self.prefix}{op_type}" if beside is None else f"{module_of(beside)}/{op_type}")
        results = [ir.Value(name=self.fresh(f"{name}_output")) for _ in range(outputs)]
        self.generated_names.update((result, result.name) for result in results)
        added = ir.node(op_type, inputs, attributes, domain=domain, outputs=results, name=name)
        if beside is None:
            if self.prefix and op_type != "Loop":
                added.metadata_props[PURPOSE] = self.prefix.partition("/")[0]
            self.graph.append(added)
        else:
            inherit(added, beside)
            (beside.graph or self.graph).insert_after(beside, added)
            self.main.opset_imports.setdefault(domain, 1)
        return added

    def op(
        self, op_type: str, *operands: ir.Value | ArrayLike | None, at: ir.Node | None = None, **attributes: Any
    ) -> ir.Value:
        """Insert a node with one output into an existing graph, and return that output.

        The node joins the module of `at`, or else the top-level module. Numbers among `operands` become constants.
        """
        domain = attributes.pop("domain", "")
        added = self.add_node(op_type, self._to_values(operands), attributes, domain=domain, beside=at or self.graph[0])
        if at is None:
            added.metadata_props.clear()
            added.metadata_props[MODULE] = ""
        return added.outputs[0]

    def _to_values(self, operands: Sequence[ir.Value | ArrayLike | None]) -> list[ir.Value | None]:
        return [each if each is None or isinstance(each, ir.Value) else self.constant(each) for each in operands]


def annotate_value(value: ir.Value, dtype: ir.DataType | None, dims: Dims | None) -> ir.Value:
    """Set the element type and shape of `value`, so that later surgeries can read them, and return it."""
    value.type = None if dtype is None else ir.TensorType(dtype)
    value.shape = None if dims is None else ir.Shape(dims)
    return value


_current: ContextVar[NodeBuilder] = ContextVar("graph being built")
site = _current.get
"""Return the builder of the innermost `building` block."""

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# In these, a plain number takes the type of the other operands.
_SAME_TYPE_OPS = {*_COMPARISONS, "Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Clip", "Range", "Concat"}
_RESULT_TYPES = {
    **dict.fromkeys((*_COMPARISONS, "IsInf", "IsNaN"), BOOL),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin"), INT64),
}


def _binary_operator(op_type: str, is_reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    return lambda own, other: node(op_type, [other, own] if is_reflected else [own, other])[0]


@dataclass(frozen=True, eq=False)
class Symbol:
    """A graph value on which Python's operators add nodes. On integers, `/` rounds towards zero."""

    value: ir.Value

    __add__, __radd__ = _binary_operator("Add"), _binary_operator("Add", True)
    __sub__, __rsub__ = _binary_operator("Sub"), _binary_operator("Sub", True)
    __mul__, __rmul__ = _binary_operator("Mul"), _binary_operator("Mul", True)
    __truediv__, __mod__, __pow__ = _binary_operator("Div"), _binary_operator("Mod"), _binary_operator("Pow")
    __lt__, __le__ = _binary_operator("Less"), _binary_operator("LessOrEqual")
    __gt__, __ge__ = _binary_operator("Greater"), _binary_operator("GreaterOrEqual")
    __and__, __or__ = _binary_operator("And"), _binary_operator("Or")

    def __invert__(self) -> Symbol:
        return op.Not(self)

    def __neg__(self) -> Symbol:
        return op.Neg(self)

    def __bool__(self) -> bool:
        raise TypeError("A value of the graph is known only when it runs.")

    @property
    def dtype(self) -> ir.DataType:
        assert self.value.dtype is not None
        return self.value.dtype

    def named(self, name: str) -> Symbol:
        """Rename the value, and return it."""
        self.value.name = site().fresh(name)
        return self

    def to(self, dtype: ir.DataType) -> Symbol:
        """Cast to `dtype`, unless the value has it already."""
        return self if dtype == self.dtype else op.Cast(self, to=dtype)


@contextmanager
def _use_builder(builder: NodeBuilder) -> Iterator[None]:
    token = _current.set(builder)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def building(name: str) -> Iterator[ir.Graph]:
    """Build a new graph. Inside another such block it is a subgraph, and can read the outer graph's values."""
    graph = ir.Graph([], [], nodes=[], name=name)
    with _use_builder(NodeBuilder(graph, parent=_current.get(None))):
        yield graph


@contextmanager
def section(name: str) -> Iterator[None]:
    """Prefix the names of the block's nodes with `name`, so that a view draws them as one box. Also a decorator."""
    builder = copy.copy(site())
    builder.prefix = f"{name}/"
    with _use_builder(builder):
        yield


def graph_input(name: str, dtype: ir.DataType, dims: Dims | None, default: ArrayLike | None = None) -> Symbol:
    """Add an input to the current graph. One with a `default` is optional."""
    value = annotate_value(ir.Value(name=site().fresh(name)), ir.DataType(dtype), dims)
    site().graph.inputs.append(value)
    if default is not None:
        value.const_value = ir.Tensor(np.array(default, dtype.numpy()), name=value.name)
        site().graph.register_initializer(value)
    return Symbol(value)


def graph_output(symbol: Symbol, name: str | None = None, dims: Dims | None = None) -> None:
    """Add an output to the current graph, through an `Identity` where it needs a value of its own."""
    graph, producer = site().graph, symbol.value.producer()
    if name or producer is None or producer.graph is not graph or symbol.value.is_graph_output():
        symbol = op.Identity(symbol)
    if name:
        symbol.value.name = name
        annotate_value(symbol.value, symbol.dtype, dims)
        site().taken.add(name)
    graph.outputs.append(symbol.value)


def constant(given: Any, dtype: ir.DataType | None = None) -> Symbol:
    """Return a constant of the current graph. Python floats become float32 unless `dtype` is given."""
    array = np.asarray(given)
    is_python_float = array.dtype.kind == "f" and not isinstance(given, np.ndarray | np.generic)
    numpy_dtype = dtype.numpy() if dtype else np.float32 if is_python_float else array.dtype
    return Symbol(site().constant(array.astype(numpy_dtype)))


def node(
    op_type: str, operands: Sequence[Any], types: Sequence[ir.DataType] = (), domain: str = "", **attributes: Any
) -> list[Symbol]:
    """Append a node to the current graph, and return its outputs.

    `types` are the outputs' element types. Leave it out for a single output whose type follows from the operands.
    """
    peers = operands[1:] if op_type == "Where" else operands if op_type in _SAME_TYPE_OPS else ()
    peer_dtype = next((each.dtype for each in peers if isinstance(each, Symbol)), None)
    inputs = [each if each is None or isinstance(each, Symbol) else constant(each, peer_dtype) for each in operands]
    if not types:
        like = inputs[1 if op_type == "Where" else 0] if inputs else None
        types = [attributes.get("to") or _RESULT_TYPES.get(op_type) or (FLOAT if like is None else like.dtype)]
    values = [None if each is None else each.value for each in inputs]
    outputs = site().add_node(op_type, values, attributes, domain=domain, outputs=len(types)).outputs
    return [Symbol(annotate_value(each, ir.DataType(dtype), None)) for each, dtype in zip(outputs, types, strict=True)]


class _Operators:
    """Turns `op.Add(a, b)` into a call of `node`."""

    def __getattr__(self, op_type: str) -> Callable[..., Symbol]:
        return lambda *operands, **attributes: node(op_type, operands, **attributes)[0]


op = _Operators()


def branch(condition: Symbol, then: Callable[[], Symbol], otherwise: Symbol) -> Symbol:
    """Add an `If`, so that `then` is computed only when `condition` holds."""
    with building(site().fresh(f"{site().prefix}then")) as then_graph:
        graph_output(then())
    with building(site().fresh(f"{site().prefix}else")) as else_graph:
        graph_output(otherwise)
    return node("If", [condition], [otherwise.dtype], then_branch=then_graph, else_branch=else_graph)[0]


def loop(
    max_steps: Symbol,
    state: Mapping[Key, Symbol],
    body: Callable[[Symbol, dict[Key, Symbol]], tuple[Symbol, Mapping[Key, Symbol], Symbol]],
) -> tuple[dict[Key, Symbol], Symbol]:
    """Add a `Loop`, and return its final state and the scan outputs of all steps, stacked.

    `body` takes the step's number and the state. It returns whether to continue, the next state and a scan output.
    """
    with building("step") as graph:
        step = graph_input("step", INT64, [])
        graph_input("goes_on", BOOL, [])
        carried = {key: graph_input(str(key), each.dtype, None) for key, each in state.items()}
        should_continue, next_state, scan_output = body(step, carried)
        results = [*(next_state[key] for key in state), scan_output]
        for each in (should_continue, *results):
            graph_output(each)
    *final, scanned = node("Loop", [max_steps, True, *state.values()], [each.dtype for each in results], body=graph)
    return dict(zip(state, final, strict=True)), scanned
