"""One run of one graph, from which any value can be fetched afterwards."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.graph.numbers.attention import Shape
from nbtools.graph.numbers.weights import find_tensor, read_weight
from nbtools.graph.values import name_of
from nbtools.graph.weights import list_reads
from nbtools.runtime.recording.segments import GraphPlan, GraphSegment, list_results
from nbtools.runtime.recording.store import ArrayStore, Loader, count_bytes


class GraphRun:
    """Runs a graph segment by segment, and keeps only the values between them. Fetching another reruns its segment.

    Args:
        plan: The graph's segments.
        store: Where the arrays of the whole recording go.
        feeds: The inputs by name. They are copied.
        bound: For each input or output that is a buffer of the KV cache, the address of that buffer.

    Attributes:
        nodes: The nodes that ran, in order, with those of the branches taken. Those that compute constants are not.
        inputs: The graph's inputs that were fed.
        masks: The attention masks among them, which mark the padded positions.
    """

    def __init__(
        self, plan: GraphPlan, store: ArrayStore, feeds: Mapping[str, Any], bound: Mapping[str, int] | None = None
    ) -> None:
        self.plan = plan
        self.part = plan.part
        self.model = plan.model
        self.bound = dict(bound or {})
        self.nodes: list[ir.Node] = []
        self.inputs = [value for value in plan.model.graph.inputs if value.name in feeds]
        self.masks: list[np.ndarray] = []
        self._store = store
        self._key = object()
        self._graphs: list[ir.Graph] = []
        self._kept: dict[ir.Value, Loader] = {}
        self._segments: dict[ir.Value, GraphSegment] = {}
        self._aliases: dict[ir.Value, ir.Value] = {}
        self._layouts: dict[ir.Value, tuple[Shape | None, np.dtype | None, int]] = {}
        for value in self.inputs:
            array = feeds[name_of(value)]
            is_buffer = value.name in self.bound
            self._kept[value] = store.keep_sparse(array) if is_buffer else store.keep(copy.deepcopy(array))
            self._note_layouts({value: array})

    def execute(self) -> dict[str, Any]:
        """Run the graph, and return copies of its outputs by name."""
        graph = self.model.graph
        outputs = self._run_graph(graph)
        return {
            name_of(value): copy.deepcopy(outputs[value] if value in outputs else self.fetch(value))
            for value in graph.outputs
        }

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._layouts or (value in self.plan.constants and value.graph in self._graphs)

    def list_values(self) -> list[ir.Value]:
        """List every value of the run: its inputs, and then each graph's weights and results."""
        values = [*self.inputs]
        for graph in self._graphs:
            values += [*graph.initializers.values(), *(value for node in graph for value in list_results(node))]
        return list(dict.fromkeys(values))

    def list_sources(self, node: ir.Node) -> Sequence[ir.Value]:
        """List the values that a node's outputs came from. For an `If` those are the outputs of the branch taken."""
        return [self._aliases[value] for value in node.outputs if value in self._aliases] or list_reads(node)

    def fetch(self, value: ir.Value) -> Any:
        """Return the array of `value`. It is read-only, since other values may be computed from it."""
        array = self._load(value)
        if not isinstance(array, np.ndarray):
            return copy.deepcopy(array)
        array = array.view()
        array.flags.writeable = False
        return array

    def fetch_inputs(self) -> dict[str, Any]:
        return {name_of(value): self._load(value) for value in self.inputs}

    def get_shape(self, value: ir.Value | None) -> Shape | None:
        """Return the real shape; `None` for an omitted input, and for a value that is no tensor."""
        return None if value is None or not value.name else self._get_layout(value)[0]

    def get_dtype(self, value: ir.Value) -> np.dtype | None:
        return self._get_layout(value)[1]

    def get_bytes(self, value: ir.Value) -> int:
        return self._get_layout(value)[2]

    def _get_layout(self, value: ir.Value) -> tuple[Shape | None, np.dtype | None, int]:
        if value in self._layouts:
            return self._layouts[value]
        if (tensor := find_tensor(value)) is not None and tensor.dtype != ir.DataType.STRING:
            return tuple(tensor.shape.numpy()), tensor.dtype.numpy(), tensor.nbytes
        self._note_layouts({value: self._load(value)})
        return self._layouts[value]

    def _note_layouts(self, arrays: Mapping[ir.Value, Any]) -> None:
        for value, array in arrays.items():
            self._layouts[value] = getattr(array, "shape", None), getattr(array, "dtype", None), count_bytes(array)

    def _run_graph(self, graph: ir.Graph) -> dict[ir.Value, Any]:
        """Return the outputs that the graph's own segments computed."""
        self._graphs.append(graph)
        outputs: dict[ir.Value, Any] = {}
        for piece in self.plan.iterate_pieces(graph, lambda value: self._layouts.get(value, (0, 0, 0))[2]):
            progress.report(f"running the {self.part}")
            if isinstance(piece, ir.Node):
                outputs |= self._run_branch(piece)
                continue
            arrays = self._run_segment(piece)
            self._note_layouts(arrays)
            self._segments |= dict.fromkeys(piece.outputs, piece)
            self._kept |= {value: self._store.keep(arrays[value]) for value in piece.lasting}
            self.nodes += piece.nodes
            outputs |= {value: array for value, array in arrays.items() if value.is_graph_output()}
        return outputs

    def _run_branch(self, node: ir.Node) -> dict[ir.Value, Any]:
        assert node.inputs[0] is not None
        branch = node.attributes["then_branch" if self._load(node.inputs[0]).item() else "else_branch"].as_graph()
        inner = self._run_graph(branch)
        self._aliases.update(zip(node.outputs, branch.outputs, strict=True))
        arrays = {
            outer: inner[value] if value in inner else self._load(value)
            for outer, value in zip(node.outputs, branch.outputs, strict=True)
        }
        self._note_layouts(arrays)
        self._kept |= {value: self._store.keep(array) for value, array in arrays.items() if value.uses()}
        self.nodes.append(node)
        return arrays

    def _run_segment(self, segment: GraphSegment) -> dict[ir.Value, Any]:
        arrays = segment.run({value: self._load(value) for value in segment.inputs})
        self._store.cache({(self._key, value): array for value, array in arrays.items()})
        return arrays

    def _load(self, value: ir.Value) -> Any:
        if (array := self._store.get_cached((self._key, value))) is not None:
            return array
        if value in self._kept:
            return self._kept[value]()
        if value in self._aliases:
            return self._load(self._aliases[value])
        if value in self._segments:
            return self._run_segment(self._segments[value])[value]
        if value in self.plan.constants:
            if find_tensor(value) is not None:
                return read_weight(value)
            return self._run_segment(GraphSegment(self.plan, [node] if (node := value.producer()) else []))[value]
        if value.is_graph_input() and isinstance(value.type, ir.OptionalType):
            return None
        raise Error(f"The {self.part} was run without {value.name}. Pass it by keyword.")
