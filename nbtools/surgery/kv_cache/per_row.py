"""Rebuild masks and positions for a static cache, in which each row is at its own position.

An exported decoder derives them from one past length for the whole batch.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Role
from nbtools.graph.provenance import module_of
from nbtools.graph.values import dims_of
from nbtools.surgery.attention.lengths import LENGTH_AXIS, list_measured_dims
from nbtools.surgery.attention.masks import is_masking_value, select_bias
from nbtools.surgery.attention.nodes import AttentionBuilder, shaped
from nbtools.surgery.attention.probe import MaskProbe
from nbtools.surgery.attention.site import UnsupportedAttention
from nbtools.surgery.attention.sizes import axis_name
from nbtools.surgery.kv_cache.causal_mask import CausalMask, build_test_masks

_BROADCASTING = ("Add", "Sub", "Mul", "Div")


class PerRowBuilder:
    """Builds the nodes that depend on each row's position. `cache_positions` is (slots,), `mask` (slots, `length`)."""

    def __init__(self, nodes: AttentionBuilder, cache_positions: ir.Value, mask: ir.Value, length: int) -> None:
        self._nodes = nodes
        self._cache_positions = cache_positions
        self._mask = mask
        self._length = length
        self._biases: dict[CausalMask, ir.Value] = {}

    def bias(self, causal: CausalMask, dtype: ir.DataType) -> ir.Value:
        """Return the attention bias of a step, as (slots, heads or 1, 1, length). Layers with one mask share it."""
        if causal not in self._biases:
            self._biases[causal] = self._build_bias(causal, dtype)
        return self._biases[causal]

    def look_up_positions(self) -> None:
        """Replace what a model without position ids computes from its past length with a lookup by position."""
        draft = self._nodes.draft
        past = draft.port(Role.PAST)
        assert past is not None
        for reader, index, value in _find_length_readers(self._nodes):
            rank = _find_batched_rank(reader, value, axis_name(past, 0))
            table = self._tabulate(MaskProbe(draft, value, past), rank)
            rows = draft.constant(f"{module_of(value.producer() or reader)}.by_position".lstrip("."), table)
            looked_up = self._nodes.op("Gather", rows, self._cache_positions, at=value.producer(), axis=0)
            reader.replace_input_with(index, shaped(looked_up, value, [axis_name(past, 0), *table.shape[1:]]))

    def _build_bias(self, causal: CausalMask, dtype: ir.DataType) -> ir.Value:
        op = self._nodes.op
        distances = op("Sub", op("Unsqueeze", self._cache_positions, [1]), op("Range", 0, self._length, 1))
        visible = op("And", op("GreaterOrEqual", distances, 0), op("Cast", self._mask, to=ir.DataType.BOOL))
        if causal.window:
            visible = op("And", visible, op("Less", distances, causal.window))
        visible = op("Unsqueeze", visible, [1, 2])
        if causal.is_plain:
            return select_bias(visible, None, dtype, self._nodes)
        last_row = causal.probe(np.ones((1, self._length)), 1)[0, :, 0].T
        if self._matches_table(causal.probe, last_row[::-1], dtype, by_distance=True):
            table, index = last_row[::-1], distances
        elif self._matches_table(causal.probe, last_row, dtype, by_distance=False):
            table, index = last_row, op("Sub", op("CumSum", self._mask, 1), 1)
        else:
            raise UnsupportedAttention(
                "its mask or bias depends neither on distances alone nor on the keys' positions alone"
            )
        bias = op("Gather", self._nodes.draft.constant("position_bias", table), op("Max", index, 0), axis=0)
        return select_bias(visible, op("Unsqueeze", op("Transpose", bias, perm=[0, 2, 1]), [2]), dtype, self._nodes)

    def _matches_table(self, probe: MaskProbe, table: np.ndarray, dtype: ir.DataType, by_distance: bool) -> bool:
        """Whether the model's own bias is that of `table`: by distance as in T5, or by a key's position as in alibi."""
        for total in self._list_test_lengths():
            mask = build_test_masks(self._nodes.draft, total)
            index = np.broadcast_to(np.arange(total)[::-1], mask.shape) if by_distance else mask.cumsum(axis=1) - 1
            ours = np.where(mask[..., None], table[index], dtype.min).swapaxes(1, 2)
            theirs = probe(mask, 1)[:, :, 0]
            if not ((ours == theirs) | (is_masking_value(ours, dtype) & is_masking_value(theirs, dtype))).all():
                return False
        return True

    def _tabulate(self, probe: MaskProbe, rank: int) -> np.ndarray:
        """Compute the probed value at every position, and stack the results into a table."""
        rows = [probe(np.ones((1, total)), 1) for total in range(1, self._length + 1)]
        shape = (1,) * (rank - rows[0].ndim) + rows[0].shape
        padded = (
            (total, probe(build_test_masks(self._nodes.draft, total)[1:2], 1)) for total in self._list_test_lengths()
        )
        if shape[0] != 1 or any(row.shape != rows[0].shape for row in rows):
            raise UnsupportedAttention("it computes something of the whole past beside its attention")
        if not all(np.array_equal(row, rows[total - 1]) for total, row in padded):
            raise UnsupportedAttention("it counts its positions from the mask")
        return np.stack(rows).reshape(self._length, *shape[1:])

    def _list_test_lengths(self) -> set[int]:
        return {
            min(total, self._length) for total in (1, 2, 7, self._length // 2 + 1, self._length - 1 or 1, self._length)
        }


def _find_length_readers(nodes: AttentionBuilder) -> list[tuple[ir.Node, int, ir.Value]]:
    """Find where a value that is computed from sizes alone, the past length among them, meets the model's data."""
    draft = nodes.draft
    lengths = {axis_name(draft.port(role), LENGTH_AXIS) for role in (Role.PAST, Role.PRESENT)}
    mask = draft.port(Role.MASK)
    data, varying, readers = set(draft.graph.inputs) - {mask}, {mask}, []
    for node in _list_live_nodes(draft.graph):
        inputs = [each for each in node.inputs if each]
        if node.op_type == "Shape" and (inputs[0] in data or inputs[0] is mask):
            varying.update(node.outputs if lengths.intersection(list_measured_dims(node)) else ())
        elif data.intersection(inputs):
            data.update(node.outputs)
            readers += [(node, index, each) for index, each in enumerate(node.inputs) if each and each in varying]
        elif varying.intersection(inputs):
            varying.update(node.outputs)
    return readers


def _list_live_nodes(graph: ir.Graph) -> list[ir.Node]:
    graph.sort()
    needed, live = set[ir.Value | None](graph.outputs), []
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def _find_batched_rank(reader: ir.Node, value: ir.Value, rows: str) -> int:
    """Return how many axes `value` needs for its first to be the batch."""
    for each in (value, *reader.outputs[: reader.op_type in _BROADCASTING]):
        if (dims := dims_of(each)) and dims[0] == rows:
            return len(dims)
    raise UnsupportedAttention(
        f"a {reader.op_type} in {module_of(reader) or 'it'} takes one past length for the whole batch"
    )
