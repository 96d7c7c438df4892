"""Write a graph as formulas: `op.Where(scores < 0, scores * penalty, scores / penalty)`.

Each call adds a node to the graph that is being built. Numbers and lists become its initializers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from nbtools.graph.provenance import PURPOSE

BOOL, INT64, FLOAT, DOUBLE = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE

Dims = Sequence[int | str | None]
Key = TypeVar("Key")

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# In these, a plain number takes the type of the other operands.
_OF_ONE_TYPE = {*_COMPARISONS, "Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Clip", "Range", "Concat"}
_RESULT_TYPES = {
    **dict.fromkeys((*_COMPARISONS, "IsInf", "IsNaN"), BOOL),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin"), INT64),
}


def _operator(op_type: str, is_reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    return lambda own, other: node(op_type, [other, own] if is_reflected else [own, other])[0]


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value of the graph. On integers, `/` rounds towards zero."""

    value: ir.Value

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __mod__, __pow__ = _operator("Div"), _operator("Mod"), _operator("Pow")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")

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
        self.value.name = site().fresh(name)
        return self

    def to(self, dtype: ir.DataType) -> Symbol:
        return self if dtype == self.dtype else op.Cast(self, to=dtype)


@dataclass(frozen=True)
class Site:
    """Where new nodes go."""

    graph: ir.Graph
    main: ir.Graph
    prefix: str = ""
    taken: set[str] = field(default_factory=set)
    constants: dict[Any, Symbol] = field(default_factory=dict)

    def fresh(self, name: str) -> str:
        """`name`, or the first with a number behind it that no graph of the model has yet."""
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        fresh = next(candidate for candidate in candidates if candidate not in self.taken)
        self.taken.add(fresh)
        return fresh


_site: ContextVar[Site] = ContextVar("graph being built")
site = _site.get


@contextmanager
def _at(place: Site) -> Iterator[ir.Graph]:
    token = _site.set(place)
    try:
        yield place.graph
    finally:
        _site.reset(token)


@contextmanager
def building(name: str) -> Iterator[ir.Graph]:
    """Build a graph. Within another `building` it is a subgraph, and can read the values of that one."""
    graph, outer = ir.Graph([], [], nodes=[], name=name), site(None)
    with _at(Site(graph, graph) if outer is None else replace(outer, graph=graph, constants={})):
        yield graph


@contextmanager
def section(name: str) -> Iterator[None]:
    """Name the nodes made within after what they are for, which a view draws as one box. It is a decorator too."""
    with _at(replace(site(), prefix=f"{name}/")):
        yield


def graph_input(name: str, dtype: ir.DataType, dims: Dims | None, default: Any = None) -> Symbol:
    """One with a `default` is optional."""
    value = _value(name, dtype, dims)
    site().graph.inputs.append(value)
    if default is not None:
        value.const_value = ir.Tensor(np.array(default, dtype.numpy()), name=value.name)
        site().graph.register_initializer(value)
    return Symbol(value)


def graph_output(symbol: Symbol, name: str | None = None, dims: Dims | None = None) -> None:
    graph, maker = site().graph, symbol.value.producer()
    if name or maker is None or maker.graph is not graph or symbol.value.is_graph_output():
        symbol = op.Identity(symbol)
    if name:
        symbol.value.name, symbol.value.shape = name, None if dims is None else ir.Shape(dims)
        site().taken.add(name)
    graph.outputs.append(symbol.value)


def constant(given: Any, dtype: ir.DataType | None = None) -> Symbol:
    array = np.asarray(given)
    is_plain_float = array.dtype.kind == "f" and not isinstance(given, np.ndarray | np.generic)
    array = array.astype(dtype.numpy() if dtype else np.float32 if is_plain_float else array.dtype)
    key = (array.dtype, array.shape, array.tobytes())
    if key not in site().constants:
        tensor = ir.Tensor(array)
        value = _value("constant", tensor.dtype, array.shape)
        tensor.name, value.const_value = value.name, tensor
        site().graph.register_initializer(value)
        site().constants[key] = Symbol(value)
    return site().constants[key]


def node(
    op_type: str, operands: Sequence[Any], types: Sequence[ir.DataType] = (), domain: str = "", **attributes: Any
) -> list[Symbol]:
    """`types` are those of the outputs. A single one that follows from the operands needs no mention."""
    peers = operands[1:] if op_type == "Where" else operands if op_type in _OF_ONE_TYPE else ()
    common = next((each.dtype for each in peers if isinstance(each, Symbol)), None)
    inputs = [each if each is None or isinstance(each, Symbol) else constant(each, common) for each in operands]
    if not types:
        like = inputs[op_type == "Where"] if inputs else None
        types = [attributes.get("to") or _RESULT_TYPES.get(op_type) or (FLOAT if like is None else like.dtype)]
    name = site().fresh(f"{site().prefix}{op_type}")
    outputs = [_value(f"{name}_output", dtype, None) for dtype in types]
    values = [None if each is None else each.value for each in inputs]
    made = ir.node(op_type, values, attributes, domain=domain, outputs=outputs, name=name)
    if site().prefix and op_type != "Loop":
        made.metadata_props[PURPOSE] = site().prefix.partition("/")[0]
    site().graph.append(made)
    return list(map(Symbol, outputs))


class _Operators:
    def __getattr__(self, op_type: str) -> Callable[..., Symbol]:
        return lambda *operands, **attributes: node(op_type, operands, **attributes)[0]


op = _Operators()


def branch(condition: Symbol, then: Callable[[], Symbol], otherwise: Symbol) -> Symbol:
    """An `If`, so that `then` costs nothing unless `condition` holds."""
    with building(site().fresh(f"{site().prefix}then")) as taken:
        graph_output(then())
    with building(site().fresh(f"{site().prefix}else")) as skipped:
        graph_output(otherwise)
    return node("If", [condition], [otherwise.dtype], then_branch=taken, else_branch=skipped)[0]


def loop(
    most: Symbol,
    state: Mapping[Key, Symbol],
    body: Callable[[Symbol, dict[Key, Symbol]], tuple[Symbol, Mapping[Key, Symbol], Symbol]],
) -> tuple[dict[Key, Symbol], Symbol]:
    """A `Loop`. From the step's number and the state, `body` gives whether to go on, the next state and a record.

    The result is the last state, and the records of all steps stacked.
    """
    with building("step") as graph:
        step = graph_input("step", INT64, [])
        graph_input("goes_on", BOOL, [])
        carried = {key: graph_input(str(key), each.dtype, None) for key, each in state.items()}
        goes_on, after, record = body(step, carried)
        results = [*(after[key] for key in state), record]
        for each in (goes_on, *results):
            graph_output(each)
    *last, records = node("Loop", [most, True, *state.values()], [each.dtype for each in results], body=graph)
    return dict(zip(state, last, strict=True)), records


def _value(name: str, dtype: ir.DataType, dims: Dims | None) -> ir.Value:
    shape = None if dims is None else ir.Shape(dims)
    return ir.Value(name=site().fresh(name), type=ir.TensorType(ir.DataType(dtype)), shape=shape)
