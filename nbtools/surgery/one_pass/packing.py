"""Move the token-wise nodes of a graph from the padded batch to its real tokens, packed as (1, real tokens, ...).

Any other node, such as an attention, gets its input unpacked to (batch, length, ...) again. The padded positions then
hold copies of their row's first real token, so that all numbers stay finite and no row affects another.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from nbtools.graph.analysis.packing import REAL_TOKENS, Mark, set_mark
from nbtools.graph.analysis.token_wise import TokenAxes
from nbtools.graph.values import dims_of, get_only_consumer, name_of
from nbtools.surgery.attention.nodes import AttentionBuilder, get_producer, input_of, shaped
from nbtools.surgery.builder import BOOL, INT64, Dims, annotate_value
from nbtools.surgery.draft import Draft

SWAP_HEADS = (0, 2, 1, 3)
# A weight of exp(-32) times another is lost in float32's rounding, even when summed over 100,000 keys.
_COPY_PENALTY = 32


class TokenSizes(AttentionBuilder):
    """A node builder that computes shapes from the attention mask, so that they do not depend on any activation."""

    def __init__(self, draft: Draft, mask: ir.Value) -> None:
        super().__init__(draft)
        self.mask = mask
        batch, length = dims_of(mask) or []
        assert batch is not None and length is not None
        self.axes = TokenAxes(batch, length)

    def constant(self, numbers: ArrayLike, name: str = "") -> ir.Value:
        return super().constant(numbers, name or f"padding_{np.asarray(numbers).dtype}")

    def can_compute_shape(self, dims: Dims) -> bool:
        known = (self.axes.batch, self.axes.length, *self.axes.merged)
        return bool(dims) and all(isinstance(size, int) or size in known for size in dims)

    def compute_shape(self, dims: Dims) -> ir.Value:
        """Compute `dims`, which may name the batch, the length and their product."""
        if all(isinstance(size, int) for size in dims):
            return self.constant(np.array(dims, np.int64))
        return annotate_value(self.op("Concat", *map(self._compute_size, dims), axis=0), INT64, [len(dims)])

    def _compute_size(self, size: int | str | None) -> ir.Value:
        if isinstance(size, int):
            return self.constant([size])
        if size in self.axes.merged:
            return self.op("Mul", self._compute_size(self.axes.batch), self._compute_size(self.axes.length))
        axis = 0 if size == self.axes.batch else 1
        return self.op("Shape", self.mask, start=axis, end=axis + 1)


class Packer(TokenSizes):
    """Rewrites one graph.

    Args:
        picks: The nodes that gather single tokens for pooling. If one picks padding, all positions are computed.
    """

    def __init__(self, draft: Draft, mask: ir.Value, picks: Sequence[ir.Node]) -> None:
        super().__init__(draft, mask)
        self._picks = picks
        self._padded_dims = [self.axes.batch, self.axes.length]

    def pack_nodes(self, nodes: Collection[ir.Node]) -> None:
        """Let the token-wise `nodes` work on packed tokens, and give every other reader what it had."""
        # This reads the shapes and the picks' inputs, which change below.
        positions = self.positions
        ordered = [node for node in self.graph if node in nodes]
        token_inputs = {node: self.axes.find_token_inputs(node) for node in ordered}
        results = [value for node in ordered for value in node.outputs if name_of(value)]
        for value in results:
            self._unpack_for_readers(value, nodes)
        for node, indices in token_inputs.items():
            for index in indices:
                if (source := node.inputs[index]) and source.producer() not in nodes:
                    node.replace_input_with(index, self._pack(source, positions, node))
            if node.op_type == "Reshape":
                node.replace_input_with(1, self.constant(self._list_packed_dims(node.outputs[0], -1)))
        for value in results:
            value.shape = ir.Shape(self._list_packed_dims(value, REAL_TOKENS))

    def zero_padding(self, output: ir.Value) -> None:
        """Put zeros at the padded positions of a graph output. The nodes that read it keep what they have."""
        dims, producer = dims_of(output) or [], output.producer()
        assert output.dtype is not None
        factor = self.op("Unsqueeze", self.op("Cast", self._is_real, to=output.dtype), list(range(2, len(dims))))
        shaped(factor, output, [*self._padded_dims, *[1] * len(dims[2:])])
        self._replace_output(output, shaped(self.op("Mul", output, factor, at=producer), output, dims))

    @cached_property
    def positions(self) -> ir.Value:
        found = self.op("NonZero", self.op("Reshape", self._kept, [-1]))
        return set_mark(annotate_value(found, INT64, [1, REAL_TOKENS]), Mark.POSITIONS)

    @cached_property
    def _is_real(self) -> ir.Value:
        return annotate_value(self.op("Cast", self.mask, to=BOOL), BOOL, self._padded_dims)

    @cached_property
    def _kept(self) -> ir.Value:
        """1 at the positions to compute, and 0 elsewhere. In a row of only padding the attention sees every key."""
        real = self.op("Cast", self._is_real, to=INT64)
        kept = self.op("Add", real, self.op("Sub", 1, self.op("ReduceMax", real, [1])))
        if self._picks:
            dropped = self.op("Sub", 1, kept)
            count = reduce(
                lambda a, b: self.op("Add", a, b), (self._count_picked(each, dropped) for each in self._picks)
            )
            kept = self.op("Max", kept, self.op("Min", count, 1))
        return annotate_value(kept, INT64, self._padded_dims)

    @cached_property
    def _is_kept(self) -> ir.Value:
        return annotate_value(self.op("Cast", self._kept, to=BOOL), BOOL, self._padded_dims)

    @cached_property
    def _sources(self) -> ir.Value:
        """For each position of the batch, the packed token that fills it."""
        counts = self.op("CumSum", self.op("Reshape", self._kept, [-1]), 0, exclusive=1)
        own = self.op("Reshape", counts, self.compute_shape(self._padded_dims))
        first = self.op("Slice", own, [0], [1], [1])
        return annotate_value(self.op("Where", self._is_kept, own, first), INT64, self._padded_dims)

    def _count_picked(self, pick: ir.Node, flags: ir.Value) -> ir.Value:
        """Let `pick` gather from `flags` in place of its data, and sum what it gets."""
        data, indices = pick.inputs
        dims = (dims_of(data) if data else None) or []
        if dims[2:]:
            flags = self.op("Unsqueeze", flags, list(range(2, len(dims))))
        # The other two operators index the features as well.
        if pick.op_type != "Gather":
            flags = self.op("Expand", self.int32(flags), self.compute_shape(dims))
        attributes: dict[str, Any] = dict(pick.attributes)
        picked = self.op(pick.op_type, flags, indices, **attributes)
        return self.op("Cast", self.op("ReduceSum", picked, keepdims=0), to=INT64)

    def _list_packed_dims(self, value: ir.Value, tokens: int | str) -> list[int | str]:
        return [*[1, tokens][-self.axes.count_leading(value) :], *self.axes.get_feature_sizes(value)]

    def _gather_rows(
        self, value: ir.Value, row_sizes: Sequence[int], indices: ir.Value, dims: Dims, at: ir.Node | None, mark: Mark
    ) -> ir.Value:
        """Gather from `value`, taken as a list of rows of `row_sizes`, into a value of the shape `dims`."""
        rows = shaped(self.op("Reshape", value, [-1, *row_sizes], at=at), value, [None, *row_sizes])
        return set_mark(shaped(self.op("Gather", rows, indices, at=at), value, dims), mark)

    def _pack(self, value: ir.Value, positions: ir.Value, reader: ir.Node) -> ir.Value:
        sizes, dims = self.axes.get_feature_sizes(value), self._list_packed_dims(value, REAL_TOKENS)
        swap = get_producer(value, "Transpose")
        if swap and _swaps_heads(swap) and (by_head := swap.inputs[0]):
            # One gather does the work of the transpose too, so a batch with no padding loses no time.
            length, column = self.compute_shape([self.axes.length]), self.op("Unsqueeze", positions, [2])
            row = self.op("Add", self.op("Mul", self.op("Div", column, length), sizes[0]), np.arange(sizes[0]))
            indices = self.op("Add", self.op("Mul", row, length), self.op("Mod", column, length))
            return self._gather_rows(by_head, sizes[1:], indices, dims, swap, Mark.PACK_HEADS)
        indices = positions if self.axes.count_leading(value) == 2 else self.op("Reshape", positions, [-1])
        return self._gather_rows(value, sizes, indices, dims, value.producer() or reader, Mark.PACK)

    def _unpack_for_readers(self, value: ir.Value, packed: Collection[ir.Node]) -> None:
        uses = [use for use in value.uses() if use.node not in packed]
        swaps = [use.node for use in uses if _swaps_heads(use.node) and self.axes.count_leading(value) == 2]
        others = [use for use in uses if use.node not in swaps]
        sizes = self.axes.get_feature_sizes(value)
        if others or value.is_graph_output():
            indices = self._sources if self.axes.count_leading(value) == 2 else self.op("Reshape", self._sources, [-1])
            padded = self._gather_rows(value, sizes, indices, dims_of(value) or [], value.producer(), Mark.UNPACK)
            for reader, index in others:
                reader.replace_input_with(index, padded)
            self._replace_output(value, padded)
        for swap in swaps:
            first_head = self.op("Mul", self.op("Unsqueeze", self._sources, [1]), sizes[0])
            indices = self.op("Add", first_head, np.arange(sizes[0])[:, None])
            dims = [self.axes.batch, sizes[0], self.axes.length, sizes[1]]
            by_head = self._gather_rows(value, sizes[1:], indices, dims, swap, Mark.UNPACK_HEADS)
            self.draft.replace(swap.outputs[0], by_head)
            if (attention := get_only_consumer(by_head)) and input_of(attention, 1) is by_head:
                self._soften_mask(attention)

    def _soften_mask(self, attention: ir.Node) -> None:
        """Give each dropped key the bias of the key that it copies, less a penalty.

        Under the usual mask value the softmax underflows, and on Intel processors that takes several times as long as
        the whole attention. A copy has the same score as its original, so a small penalty is as good as any.
        """
        bias, length = input_of(attention, 3), self.axes.length
        is_plain = attention.op_type == "Attention" and not attention.domain and not any(attention.inputs[4:])
        if not is_plain or attention.attributes.get_float("softcap") or bias is None or bias.dtype != ir.DataType.FLOAT:
            return
        if (dims := dims_of(bias)) != [self.axes.batch, 1, length, length]:
            return
        first = self.op("Unsqueeze", self.op("ArgMax", self.int32(self._kept), axis=1), [2, 3])
        column = self.op("GatherElements", bias, self.op("Expand", first, self.compute_shape([length, 1])), axis=3)
        lowered = self.op("Sub", shaped(column, bias, [*dims[:3], 1]), np.float32(_COPY_PENALTY))
        is_kept = self.op("Unsqueeze", self._is_kept, [1, 2])
        softened = self.op("Where", is_kept, bias, shaped(lowered, bias, [*dims[:3], 1]))
        attention.replace_input_with(3, set_mark(shaped(softened, bias, dims), Mark.BIAS))

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """If `old` is a graph output, let `new` take its place and its name."""
        for index in [index for index, value in enumerate(self.graph.outputs) if value is old]:
            self.graph.outputs[index] = new
        if new.is_graph_output():
            new.name, old.name = old.name, self.fresh(name_of(old))


def _swaps_heads(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == SWAP_HEADS
