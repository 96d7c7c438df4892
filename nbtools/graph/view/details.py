"""What a click on a box tells: where the node came from, its shapes, and statistics of its weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nbtools.base.display import Displayable
from nbtools.base.errors import summarize_error
from nbtools.graph.provenance import MODULE_CLASS, common_module, module_of, source_of, step_of
from nbtools.graph.view.excerpt import MAX_ELEMENTS, is_small
from nbtools.graph.view.scene import Box, Mark, Wire, weight_of
from nbtools.graph.weights import dtype_name

_CHUNK = 1 << 16  # elements widened to float64 at a time


@dataclass(frozen=True)
class Port:
    """A value that a node reads or writes. An unknown rank is `None`, and an unknown size `"?"`."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class Statistics:
    """The first four are over the finite elements."""

    min: float
    max: float
    mean: float
    std: float
    zeros: int
    not_finite: int


@dataclass(frozen=True)
class Weight(Port):
    size: int
    nbytes: int
    statistics: Statistics | None = None
    values: Sequence[float] | None = None  # only where there are a few
    problem: str = ""  # why there are no statistics


@dataclass(frozen=True, repr=False)
class NodeDetails(Displayable):
    """One node, or for a folded box the `nodes` in it."""

    name: str
    op_type: str
    module: str
    nodes: Sequence[ir.Node]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    weight_bytes: int
    mark: Mark | None
    node: ir.Node | None = None
    module_class: str = ""
    source: str = ""
    step: str = ""
    weights: Sequence[Weight] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)


# Statistics by where the elements lie. Holding the elements keeps their address from being used again.
Memo = dict[object, tuple[np.ndarray, Statistics]]


def details_of(box: Box, memo: Memo | None = None) -> NodeDetails:
    """With `memo`, a weight that several snapshots share is read once."""
    weights = _weights(box.nodes)
    inputs = [_port(wire) for wire in box.inputs if wire and weight_of(wire.value) is None]
    module = common_module(map(module_of, box.nodes))
    size = sum(map(_nbytes, weights.values()))
    common = (box.name, box.title, module, box.nodes, inputs, list(map(_port, box.outputs)), size, box.mark)
    if not isinstance(node := box.content, ir.Node):
        return NodeDetails(*common, step=", ".join(dict.fromkeys(filter(None, map(step_of, box.nodes)))))
    return NodeDetails(
        *common,
        node=node,
        module_class=node.metadata_props.get(MODULE_CLASS, ""),
        source=source_of(node),
        step=step_of(node),
        weights=[_weight(value.name or "", tensor, {} if memo is None else memo) for value, tensor in weights.items()],
        attributes={name: _attribute_text(attribute) for name, attribute in node.attributes.items()},
    )


def _weights(nodes: Iterable[ir.Node]) -> dict[ir.Value, ir.TensorProtocol]:
    values = (value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None)
    return {value: tensor for value in values if (tensor := weight_of(value)) is not None}


def _nbytes(tensor: ir.TensorProtocol) -> int:
    return 0 if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def _port(wire: Wire) -> Port:
    dtype, shape = wire.value.dtype, wire.value.shape
    sizes = None if shape is None else tuple(size if isinstance(size, int) else size.value or "?" for size in shape)
    return Port(wire.label, "" if dtype is None else dtype_name(dtype), sizes)


def _weight(name: str, tensor: ir.TensorProtocol, memo: Memo) -> Weight:
    known = (name, dtype_name(tensor.dtype), tuple(tensor.shape.numpy()), tensor.size, _nbytes(tensor))
    if tensor.dtype in (ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        return Weight(*known)
    try:
        elements = tensor.numpy().ravel(order="K")
    except (OSError, ValueError) as error:
        return Weight(*known, problem=f"Its data cannot be read: {summarize_error(error)}")
    if (key := (elements.ctypes.data, elements.size, tensor.dtype)) not in memo:
        memo[key] = (elements, _statistics(elements))
    return Weight(*known, memo[key][1], tensor.numpy().tolist() if elements.size <= MAX_ELEMENTS else None)


def _statistics(elements: np.ndarray) -> Statistics:
    """In chunks, since an embedding table in float64 can be larger than the memory that is left."""
    chunks = []
    for start in range(0, elements.size, _CHUNK):
        chunk = elements[start : start + _CHUNK].astype(np.float64)
        if (chunk := chunk[np.isfinite(chunk)]).size:
            chunks.append((chunk.size, chunk.min(), chunk.max(), chunk.mean(), chunk.var(), np.count_nonzero(chunk)))
    if not chunks:
        return Statistics(math.nan, math.nan, math.nan, math.nan, 0, elements.size)
    sizes, lows, highs, means, variances, not_zero = np.array(chunks).T
    mean = np.average(means, weights=sizes)
    std = math.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
    finite = int(sizes.sum())
    zeros = finite - int(not_zero.sum())
    return Statistics(float(lows.min()), float(highs.max()), float(mean), std, zeros, elements.size - finite)


def _attribute_text(attribute: ir.Attr) -> str:
    if attribute.is_ref():
        return f"the caller's {attribute.ref_attr_name}"
    if not is_small(attribute):
        return f"({attribute.type.name.lower()})"
    if attribute.type == ir.AttributeType.FLOAT:
        return f"{attribute.value:.6g}"
    return str(list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value)
