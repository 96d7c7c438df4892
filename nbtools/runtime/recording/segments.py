"""Cut a graph into segments: short runs of nodes, each in a session of its own that returns every value it computes.

One session on the whole graph would have to hold all values at once, or be created again for each. A segment is
created in milliseconds, reads the weights in place, and runs its nodes as they stand, without ONNX Runtime's fusions.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.graph.analysis.dtypes import fill_in_dtypes
from nbtools.graph.analysis.randomness import RANDOM_OPS, choose_seeds
from nbtools.graph.snapshot import snapshot, values_of
from nbtools.graph.values import name_of
from nbtools.graph.weights import bodies_of, list_reads
from nbtools.runtime.runner import Runner, RuntimeOptions

_FIRST_SEGMENT_NODES = 4
_MAX_SEGMENT_NODES = 64
_MAX_SEGMENT_BYTES = 96_000_000
# A lighter segment keeps its session, on one thread. Each session has its own thread pool, so the others do not.
_HEAVY_BYTES = 32_000_000
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def list_results(node: ir.Node) -> list[ir.Value]:
    """List the outputs of `node` that are not omitted."""
    return [value for value in node.outputs if value.name]


def is_branch(node: ir.Node) -> bool:
    return node.op_type == "If" and not node.domain


class GraphPlan:
    """The segments of one model, which all runs with the same inputs share. They are cut during the first run.

    Attributes:
        constants: The weights, and the values that are computed from them alone. Those are in no segment of their own:
            each one that needs them computes them, so that a dequantized weight is never kept.
    """

    def __init__(self, model: ir.Model, part: str, runtime_options: RuntimeOptions, fed: Collection[str]) -> None:
        self.model = model
        self.part = part
        self.runtime_options = runtime_options
        self.seeds = choose_seeds(model)
        graphs = [model.graph, *model.graph.subgraphs()]
        self.constants = {value for graph in graphs for value in graph.initializers.values()}
        self.constants -= {value for value in model.graph.inputs if value.name in fed}
        self._order = {node: index for index, node in enumerate(model.graph.all_nodes())}
        for node in self._order:
            if (
                self.constants.issuperset(filter(None, node.inputs))
                and not bodies_of(node)
                and not self.is_random(node)
            ):
                self.constants.update(node.outputs)
        self._pieces: dict[ir.Graph, list[GraphSegment | ir.Node]] = {}

    def iterate_pieces(self, graph: ir.Graph, get_bytes: Callable[[ir.Value], int]) -> Iterator[GraphSegment | ir.Node]:
        """Yield the segments of `graph`, and each `If` between them. Run each before asking for the next."""
        if graph in self._pieces:
            yield from self._pieces[graph]
            return
        pieces: list[GraphSegment | ir.Node] = []
        nodes = [node for node in graph if not self.constants.issuperset(node.outputs)]
        start, limit = 0, _FIRST_SEGMENT_NODES
        while start < len(nodes):
            piece = nodes[start] if is_branch(nodes[start]) else self._cut(nodes[start : start + limit], get_bytes)
            start += len(piece.nodes) if isinstance(piece, GraphSegment) else 1
            # The first segments are short, since a small input may grow into large values.
            limit = min(2 * limit, _MAX_SEGMENT_NODES)
            pieces.append(piece)
            yield piece
        self._pieces[graph] = pieces

    def _cut(self, nodes: Sequence[ir.Node], get_bytes: Callable[[ir.Value], int]) -> GraphSegment:
        """Take as many of `nodes` as fit, if each output is as large as the node's largest input."""
        sizes: dict[ir.Value, int] = {}
        taken: list[ir.Node] = []
        total = 0
        for node in nodes:
            reads = () if node.op_type in ("Shape", "Size") else list_reads(node)
            size = max((sizes.get(value) or get_bytes(value) for value in reads), default=0)
            if is_branch(node) or (taken and total + size > _MAX_SEGMENT_BYTES):
                break
            sizes |= dict.fromkeys(node.outputs, size)
            total += size
            taken.append(node)
        return GraphSegment(self, taken, is_heavy=total > _HEAVY_BYTES)

    def list_constant_nodes(self, values: Iterable[ir.Value]) -> list[ir.Node]:
        """List the nodes that compute the constants among `values`, in the graph's order."""
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            if (value := pending.pop()) in self.constants and (node := value.producer()) and node not in found:
                found.add(node)
                pending += filter(None, node.inputs)
        return sorted(found, key=self._order.__getitem__)

    def is_random(self, node: ir.Node) -> bool:
        """Tell whether a second run of `node` may give other values."""
        if node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and any(node.inputs[2:])):
            return True
        function = self.model.functions.get(node.op_identifier())
        return any(self.is_random(each) for body in (*bodies_of(node), function or ()) for each in body)

    def get_dtype(self, value: ir.Value) -> ir.DataType | None:
        return value.dtype or self._inferred_dtypes.get(value)

    @cached_property
    def _inferred_dtypes(self) -> dict[ir.Value, ir.DataType | None]:
        typed = snapshot(self.model)
        copies = dict(zip(values_of(self.model), values_of(typed), strict=True))
        fill_in_dtypes(typed)
        return {value: copy.dtype for value, copy in copies.items()}


class GraphSegment:
    """Some consecutive nodes of a graph.

    Attributes:
        inputs: The values that they read and that are neither their own nor constant.
        outputs: Every value that they compute.
        lasting: The outputs to keep: those that other segments read, or all if they cannot be computed again.
    """

    def __init__(self, plan: GraphPlan, nodes: Sequence[ir.Node], is_heavy: bool = True) -> None:
        self.nodes = nodes
        self.outputs = [value for node in nodes for value in list_results(node)]
        own, members = set(self.outputs), set(nodes)
        reads = [value for value in dict.fromkeys(v for node in nodes for v in list_reads(node)) if value not in own]
        self.inputs = [value for value in reads if value not in plan.constants]
        is_random = any(map(plan.is_random, nodes))
        self.lasting = [value for value in self.outputs if is_random or not members.issuperset(value.consumers())]
        self._plan = plan
        self._is_heavy = is_heavy
        self._runners: dict[tuple[int, ...], Runner] = {}

    def run(self, feeds: Mapping[ir.Value, Any]) -> dict[ir.Value, Any]:
        """Compute all outputs from the arrays of all inputs."""
        ranks = tuple(getattr(array, "ndim", 0) for array in feeds.values())
        runner = self._runners.get(ranks) or self._load(feeds)
        if not self._is_heavy:
            self._runners[ranks] = runner
        # An optional input that is empty is left out.
        arrays = {_name_carrier(v, self._plan): _widen(array) for v, array in feeds.items() if array is not None}
        results = runner.run(arrays, is_step=not self._is_heavy)
        return {value: self._narrow(value, results[_name_carrier(value, self._plan)]) for value in self.outputs}

    def _narrow(self, value: ir.Value, array: Any) -> Any:
        dtype = self._plan.get_dtype(value)
        return array.astype(dtype.numpy()) if dtype and _needs_carrier(dtype) else array

    def _load(self, feeds: Mapping[ir.Value, Any]) -> Runner:
        plan = self._plan
        copies = {
            value: ir.Value(name=value.name, type=_find_type(value, array), shape=_find_shape(value, array))
            for value, array in feeds.items()
        }
        inputs, nodes = [], []
        for value in self.inputs:
            inputs.append(copies[value])
            if (dtype := plan.get_dtype(value)) and _needs_carrier(dtype):
                inputs[-1] = ir.Value(
                    name=_name_carrier(value, plan), type=ir.TensorType(ir.DataType.FLOAT), shape=copies[value].shape
                )
                nodes.append(ir.node("Cast", inputs[-1:], {"to": int(dtype)}, outputs=[copies[value]]))
        weights = []
        for value, array in self._fold_packed_operands().items():
            copies[value] = ir.Value(name=value.name, const_value=ir.Tensor(array, name=value.name))
            weights.append(copies[value])
        needed = plan.list_constant_nodes(
            value for node in self.nodes for value in list_reads(node) if value not in copies
        )
        for node in (*(node for node in needed if copies.keys().isdisjoint(node.outputs)), *self.nodes):
            for value in list_reads(node):
                if value not in copies:
                    copies[value] = ir.Value(name=value.name, const_value=value.const_value)
                    weights.append(copies[value])
            nodes.append(_copy_node(node, copies, plan.seeds))
        outputs = [copies[value] for value in self.outputs]
        for index, value in enumerate(self.outputs):
            if (name := _name_carrier(value, plan)) != value.name:
                carrier = ir.Value(name=name)
                nodes.append(ir.node("Cast", [copies[value]], {"to": int(ir.DataType.FLOAT)}, outputs=[carrier]))
                outputs[index] = carrier
        # Without its packed weights, MatMulNBits would take a path that rounds differently.
        has_loop = any(map(bodies_of, self.nodes))
        is_packed = has_loop or any(node.op_type == "MatMulNBits" for node in self.nodes)
        threads = plan.runtime_options.threads if self._is_heavy else 1
        options = replace(plan.runtime_options, threads=threads, packs_weights=is_packed)
        # A loop's values cannot be seen anyway, and its quantized products need their scales folded too.
        runner_class = Runner if has_loop else UnfusedRunner
        return runner_class(build_model(plan.model, inputs, outputs, nodes, weights), options, plan.part)

    def _fold_packed_operands(self) -> dict[ir.Value, np.ndarray]:
        """Compute the constants that a `MatMulNBits` reads. Packed before its scales are known, it is wrong."""
        products = (node for node in self.nodes if node.op_type == "MatMulNBits")
        operands = dict.fromkeys(
            value for node in products for value in node.inputs[1:] if value in self._plan.constants
        )
        makers = ((value, value.producer()) for value in operands if value is not None)
        return {value: GraphSegment(self._plan, [maker]).run({})[value] for value, maker in makers if maker is not None}


class UnfusedRunner(Runner):
    """Runs the nodes as they stand, and holds no working memory between runs."""

    def _create_options(self, runtime_options: RuntimeOptions) -> ort.SessionOptions:
        options = super()._create_options(runtime_options)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        return options


def build_model(
    like: ir.Model,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    nodes: Sequence[ir.Node],
    weights: Sequence[ir.Value] = (),
) -> ir.Model:
    """Build a model of new nodes, with the opsets of `like`, and its functions if they call any."""
    graph = ir.Graph(inputs, outputs, nodes=nodes, initializers=weights, opset_imports=dict(like.opset_imports))
    has_calls = any(node.op_identifier() in like.functions for node in graph.all_nodes())
    functions = list(like.functions.values()) if has_calls else []
    return ir.Model(graph, ir_version=max(like.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS), functions=functions)


def _copy_node(node: ir.Node, copies: dict[ir.Value, ir.Value], seeds: Mapping[ir.Node, float]) -> ir.Node:
    """Copy a node so that it reads the `copies` of its inputs, and add those of its outputs."""
    attributes = dict(node.attributes)
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH:
            attributes[name] = ir.AttrGraph(name, _copy_body(attribute.as_graph(), copies, seeds))
    if node in seeds:
        attributes.setdefault("seed", ir.AttrFloat32("seed", seeds[node]))
    outputs = [ir.Value(name=name_of(value)) for value in node.outputs]
    copies.update(zip(node.outputs, outputs, strict=True))
    inputs = [value and copies[value] for value in node.inputs]
    copy = ir.Node(node.domain, node.op_type, inputs, attributes, overload=node.overload, outputs=outputs)
    copy.name = node.name
    return copy


def _copy_body(body: ir.Graph, copies: dict[ir.Value, ir.Value], seeds: Mapping[ir.Node, float]) -> ir.Graph:
    for value in (*body.inputs, *body.initializers.values()):
        copies[value] = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)
    nodes = [_copy_node(node, copies, seeds) for node in body]
    for value in body.outputs:
        copies[value].type, copies[value].shape = copies[value].type or value.type, value.shape
    inputs, outputs, weights = (
        [copies[value] for value in each] for each in (body.inputs, body.outputs, body.initializers.values())
    )
    return ir.Graph(inputs, outputs, nodes=nodes, initializers=weights, name=body.name)


def _find_type(value: ir.Value, array: Any) -> ir.TypeProtocol | None:
    """Take the declared type of a sequence, a map or an optional, and else that of the real array."""
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        return value.type
    if isinstance(array, list):
        return ir.SequenceType((array and _find_type(ir.Value(), array[0])) or ir.TensorType(ir.DataType.FLOAT))
    return ir.TensorType(ir.DataType.from_numpy(array.dtype)) if isinstance(array, np.ndarray) else value.type


def _find_shape(value: ir.Value, array: Any) -> ir.Shape | None:
    """An input of the graph is held to its declared shape. Of others only the rank is sure, and a `Scan` needs it."""
    if value.is_graph_input() and value.shape is not None:
        return value.shape
    return ir.Shape([None] * array.ndim) if isinstance(array, np.ndarray) else None


def _needs_carrier(dtype: ir.DataType) -> bool:
    """ONNX Runtime takes and gives only NumPy's own types, so bfloat16, float8 and int4 travel as float32."""
    return dtype != ir.DataType.UNDEFINED and dtype.numpy().isbuiltin != 1


def _name_carrier(value: ir.Value, plan: GraphPlan) -> str:
    dtype = plan.get_dtype(value)
    return f"{value.name} (as float32)" if dtype and _needs_carrier(dtype) else name_of(value)


def _widen(array: Any) -> Any:
    return array.astype(np.float32) if isinstance(array, np.ndarray) and array.dtype.isbuiltin == 2 else array
