"""Put the pieces of a change into words: its place, operands, attributes, and by how much a weight changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.graph.diff.flat_graph import ConstantOperand, DiffNode, NodeOutput, Slot
from nbtools.graph.provenance import common_module
from nbtools.graph.weights import chunks, dtype_name, same_bits, subgraphs_of, type_of

_DTYPE_ATTRIBUTES = {"to", "dtype", "output_dtype"}


def find_common_module(nodes: Sequence[DiffNode]) -> str:
    """Find the smallest module that holds `nodes`. Nodes without one are ignored, as tools seldom record it."""
    return common_module([node.module for node in nodes if node.module])


def find_outermost_scope(nodes: Sequence[DiffNode]) -> str:
    return " > ".join(min(nodes, key=lambda node: len(node.scope)).scope)


def collect_node_pairs(nodes: Sequence[DiffNode]) -> list[tuple[ir.Node, ir.Node]]:
    """Pair the ONNX node behind each matched node with that of its counterpart."""
    return [
        (old.ir_node, old.counterpart.ir_node)
        for old in dict.fromkeys(nodes)
        if old.ir_node and old.counterpart and old.counterpart.ir_node
    ]


def format_tally(names: Sequence[str]) -> str:
    """Format names with their counts, in order of first appearance, such as `2 Add, Mul`."""
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(names).items())


def format_slot(slot: Slot) -> str:
    return f"input {slot}" if isinstance(slot, int) else slot


def format_operand(operand: NodeOutput | ConstantOperand | None) -> str:
    if operand is None:
        return "nothing"
    if isinstance(operand, ConstantOperand):
        return format_tensor(operand.tensor)
    return operand.node.title + (f" (output {operand.output})" if operand.output else "")


def describe_weight_change(old: ir.TensorProtocol, new: ir.TensorProtocol) -> str:
    """Say how a weight changed: in its dtype, by a transpose or a reshape, in its values, or in its shape."""
    if old.shape == new.shape and old.dtype != new.dtype:
        return f"{dtype_name(old.dtype)} -> {dtype_name(new.dtype)}"
    could_be_transposed = old.dtype == new.dtype != ir.DataType.STRING and old.shape.dims == new.shape.dims[::-1]
    if could_be_transposed and same_bits(old.numpy().T, new.numpy()):
        return "transposed"
    if old.shape == new.shape:
        return "changed"
    could_be_reshaped = old.dtype == new.dtype != ir.DataType.STRING and old.size == new.size
    if could_be_reshaped and same_bits(old.numpy().ravel(), new.numpy().ravel()):
        return f"reshaped from {list(old.shape.numpy())} to {list(new.shape.numpy())}"
    return f"{type_of(old)} -> {type_of(new)}"


def format_attribute(attribute: ir.Attr | None) -> str:
    if attribute is None:
        return "default"
    if attribute.is_ref():
        return f"@{attribute.ref_attr_name}"
    if (
        attribute.type == ir.AttributeType.INT
        and attribute.name in _DTYPE_ATTRIBUTES
        and attribute.value in set(ir.DataType)
    ):
        return dtype_name(ir.DataType(attribute.value))
    if attribute.type == ir.AttributeType.TENSOR:
        return format_tensor(attribute.value)
    if attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
        return _format_array(np.asarray(attribute.value, np.float32))
    if subgraphs_of(attribute):
        return "a subgraph"
    return _truncate(repr(list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value))


def format_tensor(tensor: ir.TensorProtocol) -> str:
    """Format a tensor as its values if there are few, and else as its type."""
    return _format_array(tensor.numpy()) if 0 < tensor.size <= 8 else type_of(tensor)


def _format_array(array: np.ndarray) -> str:
    # `str` of a NumPy scalar has just the digits that tell it from its neighbours.
    values = ", ".join(map(str, array.flat))
    return _truncate("[" * array.ndim + values + "]" * array.ndim)


def _truncate(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."


@dataclass(frozen=True)
class WeightDelta:
    """By how much a weight changed. It holds sums, so that the deltas of several weights add up.

    Attributes:
        values: The number of elements.
        changed: How many of them differ in any bit.
        not_finite: How many changed to or from NaN or infinity. The figures below leave those out.
        largest: The largest absolute difference.
        squared_change: The sum of the squared differences.
        squared_size: The sum of the squares of the old weight.
    """

    values: int = 0
    changed: int = 0
    not_finite: int = 0
    largest: float = 0.0
    squared_change: float = 0.0
    squared_size: float = 0.0

    @property
    def relative(self) -> float | None:
        """The norm of the change over the norm of the old weight."""
        return (self.squared_change / self.squared_size) ** 0.5 if 0 < self.squared_size < np.inf else None

    def __str__(self) -> str:
        if not self.changed:
            return "same values"
        share = "all" if self.changed == self.values else f"{self.changed:,} of"
        words = [f"{share} {self.values:,} values"]
        if self.largest:
            words.append(f"by up to {self.largest:.3g}")
        if self.largest and self.relative:
            words.append(f"{100 * self.relative:{'.3g' if self.relative < 1 else ',.0f'}}% in norm")
        if self.not_finite:
            words.append(f"{self.not_finite:,} to or from NaN or infinity")
        return ", ".join(words)


def sum_deltas(deltas: Sequence[WeightDelta]) -> WeightDelta:
    return WeightDelta(
        values=sum(delta.values for delta in deltas),
        changed=sum(delta.changed for delta in deltas),
        not_finite=sum(delta.not_finite for delta in deltas),
        largest=max((delta.largest for delta in deltas), default=0.0),
        squared_change=sum(delta.squared_change for delta in deltas),
        squared_size=sum(delta.squared_size for delta in deltas),
    )


def measure_delta(old: ir.TensorProtocol, new: ir.TensorProtocol) -> WeightDelta | None:
    """Measure the difference of two weights.

    Returns `None` where subtracting means nothing: across shapes, for strings, and between floats and integers.
    """
    if old.shape != new.shape or ir.DataType.STRING in (old.dtype, new.dtype):
        return None
    if old.dtype.is_floating_point() != new.dtype.is_floating_point():
        return None
    with np.errstate(all="ignore"):
        return sum_deltas(
            [_measure_chunk(*pieces) for pieces in zip(chunks(old.numpy()), chunks(new.numpy()), strict=True)]
        )


def _measure_chunk(old: np.ndarray, new: np.ndarray) -> WeightDelta:
    wide = np.complex128 if np.iscomplexobj(old) or np.iscomplexobj(new) else np.float64
    before, after = old.astype(wide), new.astype(wide)
    differs = _view_bits(old) != _view_bits(new) if old.dtype == new.dtype else _view_bits(before) != _view_bits(after)
    change = np.abs(after - before)
    unmeasured = ~np.isfinite(change)
    change[unmeasured] = before[unmeasured] = 0
    return WeightDelta(
        values=old.size,
        changed=int(np.count_nonzero(differs)),
        not_finite=int(np.count_nonzero(differs & unmeasured)),
        largest=float(change.max(initial=0)),
        squared_change=float(np.square(change).sum()),
        squared_size=float(np.square(np.abs(before)).sum()),
    )


def _view_bits(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view(f"{'u' if array.itemsize <= 8 else 'V'}{array.itemsize}")
