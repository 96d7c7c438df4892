"""Collect what a click on a box shows: where the node came from, its shapes, and statistics of its weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nbtools.base.display import Displayable
from nbtools.base.errors import summarize_error
from nbtools.graph.provenance import MODULE_CLASS, common_module, module_of, source_of, step_of
from nbtools.graph.view.attributes import read_attribute
from nbtools.graph.view.excerpt import MAX_ELEMENTS
from nbtools.graph.view.scene import Box, Edge, Mark, classify_value, get_weight
from nbtools.graph.weights import dtype_name, format_type

_CHUNK = 1 << 16  # elements widened to float64 at a time


@dataclass(frozen=True)
class PortDetails:
    """A value that a node reads or writes. An unknown rank is `None`, and an unknown size `"?"`."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class WeightStatistics:
    """Summary statistics of a weight. `min`, `max`, `mean` and `std` cover only its finite elements."""

    min: float
    max: float
    mean: float
    std: float
    zeros: int
    not_finite: int


@dataclass(frozen=True)
class WeightDetails(PortDetails):
    """A weight that a node reads, with its statistics."""

    size: int
    nbytes: int
    statistics: WeightStatistics | None = None
    values: Sequence[float] | None = None  # Set only if there are few.
    problem: str = ""  # Why there are no statistics.


@dataclass(frozen=True, repr=False)
class NodeDetails(Displayable):
    """What is known about the selection in a view: one node, several that are folded together, or a value.

    Attributes:
        name: The name of the node, the folded box or the value.
        op_type: The node's operator, the folded box's title, or the kind of value, such as `Input`.
        module: The path of the PyTorch module that computes it; empty if unknown.
        nodes: The `onnx_ir` nodes in the box. For a value, the one that computes it, or else those that read it.
        inputs: The name, dtype and shape of each input that is not a weight.
        outputs: The same for each output.
        weight_bytes: The bytes of the weights that the nodes read.
        mark: In a comparison, "removed", "added" or "changed".
        node: The one node; `None` for a folded box.
        module_class: The name of the module's class.
        source: The PyTorch source line, as `package/file.py:12: code`; empty if unknown.
        step: The name of the surgery that made it; empty if it has been there from the start.
        weights: The weights that a single node reads, with their statistics.
        attributes: A single node's attributes, as text. Of a very long one, the first page.
        value: The value, if an edge, an input, an output or a weight is selected.
    """

    name: str
    op_type: str
    module: str
    nodes: Sequence[ir.Node]
    inputs: Sequence[PortDetails]
    outputs: Sequence[PortDetails]
    weight_bytes: int
    mark: Mark | None
    node: ir.Node | None = None
    module_class: str = ""
    source: str = ""
    step: str = ""
    weights: Sequence[WeightDetails] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)
    value: ir.Value | None = None


# Statistics by the memory address of the array. The array is kept too, so that no other can take its address.
Memo = dict[object, tuple[np.ndarray, WeightStatistics]]


def describe_node(box: Box, cache: Memo | None = None) -> NodeDetails:
    """Collect the details of a box. With a `cache`, a weight that several snapshots share is read only once."""
    weights = _collect_weights(box.nodes)
    inputs = [_describe_edge(edge) for edge in box.inputs if edge and get_weight(edge.value) is None]
    module = common_module(map(module_of, box.nodes))
    size = sum(map(_count_bytes, weights.values()))
    common = (box.name, box.title, module, box.nodes, inputs, list(map(_describe_edge, box.outputs)), size, box.mark)
    if not isinstance(node := box.content, ir.Node):
        return NodeDetails(*common, step=", ".join(dict.fromkeys(filter(None, map(step_of, box.nodes)))))
    return NodeDetails(
        *common,
        node=node,
        module_class=node.metadata_props.get(MODULE_CLASS, ""),
        source=source_of(node),
        step=step_of(node),
        weights=[
            _describe_weight(value.name or "", tensor, {} if cache is None else cache)
            for value, tensor in weights.items()
        ],
        attributes={name: read_attribute(attribute).text for name, attribute in node.attributes.items()},
    )


def describe_value(value: ir.Value) -> NodeDetails:
    """Collect the details of an edge, an input, an output or a weight."""
    name, producer, tensor = value.name or "", value.producer(), get_weight(value)
    nodes = list(value.consumers()) if producer is None else [producer]
    return NodeDetails(
        name,
        classify_value(value).capitalize(),
        common_module(map(module_of, nodes)),
        nodes,
        inputs=[],
        outputs=[_describe_edge(Edge(name, value))] if tensor is None else [],
        weight_bytes=0 if tensor is None else _count_bytes(tensor),
        mark=None,
        node=producer,
        source="" if producer is None else source_of(producer),
        step="" if producer is None else step_of(producer),
        weights=[] if tensor is None else [_describe_weight(name, tensor, {})],
        value=value,
    )


def _collect_weights(nodes: Iterable[ir.Node]) -> dict[ir.Value, ir.TensorProtocol]:
    values = (value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None)
    return {value: tensor for value in values if (tensor := get_weight(value)) is not None}


def _count_bytes(tensor: ir.TensorProtocol) -> int:
    return 0 if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def _describe_edge(edge: Edge) -> PortDetails:
    dtype, shape = edge.value.dtype, edge.value.shape
    if edge.value.type is not None and not isinstance(edge.value.type, ir.TensorType):
        return PortDetails(edge.label, format_type(edge.value.type, shape), None)
    sizes = None if shape is None else tuple(size if isinstance(size, int) else size.value or "?" for size in shape)
    return PortDetails(edge.label, "" if dtype is None else dtype_name(dtype), sizes)


def _describe_weight(name: str, tensor: ir.TensorProtocol, cache: Memo) -> WeightDetails:
    known = (name, dtype_name(tensor.dtype), tuple(tensor.shape.numpy()), tensor.size, _count_bytes(tensor))
    if tensor.dtype in (ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        return WeightDetails(*known)
    try:
        elements = tensor.numpy().ravel(order="K")
    except (OSError, ValueError) as error:
        return WeightDetails(*known, problem=f"Its data cannot be read: {summarize_error(error)}")
    if (key := (elements.ctypes.data, elements.size, tensor.dtype)) not in cache:
        cache[key] = (elements, _compute_statistics(elements))
    return WeightDetails(*known, cache[key][1], tensor.numpy().tolist() if elements.size <= MAX_ELEMENTS else None)


def _compute_statistics(elements: np.ndarray) -> WeightStatistics:
    """Compute statistics in chunks, since an embedding table in float64 may not fit in memory."""
    chunks = []
    for start in range(0, elements.size, _CHUNK):
        chunk = elements[start : start + _CHUNK].astype(np.float64)
        if (chunk := chunk[np.isfinite(chunk)]).size:
            chunks.append((chunk.size, chunk.min(), chunk.max(), chunk.mean(), chunk.var(), np.count_nonzero(chunk)))
    if not chunks:
        return WeightStatistics(math.nan, math.nan, math.nan, math.nan, 0, elements.size)
    sizes, lows, highs, means, variances, not_zero = np.array(chunks).T
    mean = np.average(means, weights=sizes)
    std = math.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
    finite = int(sizes.sum())
    zeros = finite - int(not_zero.sum())
    return WeightStatistics(float(lows.min()), float(highs.max()), float(mean), std, zeros, elements.size - finite)
