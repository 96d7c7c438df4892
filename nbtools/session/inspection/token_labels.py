"""Find the axes of a value that run over tokens, and the tokens to label them with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.graph.analysis.packing import REAL_TOKENS, find_positions
from nbtools.graph.renames import original_names
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.recording.graph_run import GraphRun
from nbtools.runtime.recording.recorder import RecordedStep

Dim = int | str | None
_EMPTY = -2


@dataclass(frozen=True, eq=False)
class TokenAxis:
    """Token ids as (row, position), and what the graph's inputs declare for an axis that runs over them."""

    token_ids: np.ndarray
    dims: frozenset[Dim]


class TokenLabels:
    """The token axes that a run's values may have: its new tokens, all so far, the cached ones, the encoder's."""

    def __init__(
        self, bundle: Bundle, run: GraphRun, step: RecordedStep, runs: Sequence[GraphRun], decode: Callable[[int], str]
    ) -> None:
        """`runs` are all whose values belong to `step`."""
        self._decode = decode
        self._axes = list(_list_axes(bundle, run, step, runs))

    def label(self, size: int, declared: Dim, row: int) -> list[str] | None:
        """Label an axis by its real and declared size, for a row of the batch. `None` if it has no tokens."""
        fitting = [axis for axis in self._axes if axis.token_ids.shape[1] == size]
        # A fixed size is that of something else, such as the heads, unless the tokens have it too.
        fitting = [axis for axis in fitting if not isinstance(declared, int) or declared < 0 or declared in axis.dims]
        if axis := next((axis for axis in fitting if declared in axis.dims), None) or next(iter(fitting), None):
            return self._decode_all(axis.token_ids[min(row, len(axis.token_ids) - 1)])
        return None

    def label_flattened(self, size: int, declared: Dim) -> list[str] | None:
        """Label the first axis of a matrix that has a row for each token of the whole batch."""
        for axis in self._axes[:1]:
            if axis.token_ids.size == size and (not isinstance(declared, int) or axis.token_ids.shape[1] in axis.dims):
                return self._decode_all(axis.token_ids.ravel())
        return None

    def label_value(
        self, value: ir.Value, shape: tuple[int, ...], index: Sequence[int]
    ) -> tuple[list[str] | None, list[str] | None]:
        """Label the last two axes of a value. The leading ones are taken at `index`."""
        if not self._axes or len(shape) < 2:
            return None, None
        dims = dims_of(value) or []
        *_, row_dim, column_dim = dims if len(dims) == len(shape) else [None, None]
        rows = len(self._axes[0].token_ids)
        if len(shape) == 2:
            if shape[0] == rows == 1 and (column_dim is not None or value.is_graph_input() or not _is_float(value)):
                return None, self.label(shape[1], column_dim, 0)
            return self.label_flattened(shape[0], row_dim), None
        # Some models fold the heads into the batch.
        row = index[0] * rows // shape[0]
        # With no declared shape, the last axis may be a head's size that happens to be as long as the text.
        has_keys = column_dim is not None or (len(shape) == 4 and _leads_to_softmax(value))
        return self.label(shape[-2], row_dim, row), self.label(shape[-1], column_dim, row) if has_keys else None

    def _decode_all(self, token_ids: np.ndarray) -> list[str]:
        return ["(empty)" if each == _EMPTY else self._decode(each) for each in token_ids.tolist()]


def find_token_input(bundle: Bundle, run: GraphRun) -> ir.Value | None:
    """Find the input through which an encoder or a model of one pass reads token ids."""
    originals, by_role = original_names(run.model), bundle.named(run.part, Role.ENCODER_INPUT)
    for value in () if bundle.named(run.part, Role.TOKENS) else run.inputs:
        is_named = value.name in by_role or originals.get(name_of(value), value.name) == "input_ids"
        if is_named and not _is_float(value) and len(run.get_shape(value) or ()) == 2:
            return value
    return None


def find_capacity(bundle: Bundle, run: GraphRun) -> int | None:
    """Find how many positions the KV cache's buffers hold, if the run had any."""
    buffers = (
        value for value in run.inputs if value.name in run.bound and value.name in bundle.named(run.part, Role.PAST)
    )
    return next((shape[-2] for value in buffers if (shape := run.get_shape(value))), None)


def _list_axes(bundle: Bundle, run: GraphRun, step: RecordedStep, runs: Sequence[GraphRun]) -> Iterator[TokenAxis]:
    def collect_dims(axis: int, *roles: Role) -> frozenset[Dim]:
        values = (value for value in run.inputs if value.name in bundle.named(run.part, *roles))
        return frozenset(dims[axis] for value in values if len(dims := dims_of(value) or []) > 1)

    if step.tokens is not None and bundle.named(run.part, Role.TOKENS):
        tokens, past = step.tokens, step.past_length
        yield TokenAxis(tokens[:, past:], collect_dims(1, Role.TOKENS))
        yield TokenAxis(tokens, collect_dims(1, Role.MASK))
        yield TokenAxis(tokens[:, :past], collect_dims(-2, Role.PAST))
        if capacity := find_capacity(bundle, run):
            yield TokenAxis(_pad(tokens, capacity), collect_dims(-2, Role.PAST))
    has_own_tokens = find_token_input(bundle, run) is not None
    for other in [run] if has_own_tokens else runs if step.length is not None else []:
        if (value := find_token_input(bundle, other)) is not None:
            own = (dims_of(value) or [])[1:] if other is run else []
            dims = collect_dims(-2, Role.CROSS, Role.ENCODED) | collect_dims(1, Role.ENCODER_MASK) | frozenset(own)
            token_ids = other.fetch(value)
            # The beams of a prompt share its encoder input.
            copies = max(1, len(step.tokens) // len(token_ids)) if step.tokens is not None and other is not run else 1
            yield TokenAxis(token_ids.repeat(copies, axis=0), dims)
            if other is run and (positions := find_positions(run.model.graph)):
                yield TokenAxis(token_ids.ravel()[run.fetch(positions)], frozenset([REAL_TOKENS]))


def _pad(tokens: np.ndarray, length: int) -> np.ndarray:
    return np.pad(tokens, [(0, 0), (0, max(0, length - tokens.shape[1]))], constant_values=_EMPTY)


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _leads_to_softmax(value: ir.Value, hops: int = 4) -> bool:
    """Tell whether the value is a softmax's output, or its input but for a scale and a mask."""
    if (producer := value.producer()) is not None and producer.op_type == "Softmax":
        return True
    readers = (node for node in value.consumers() if node.op_type in ("Softmax", "Add", "Mul", "Div", "Where", "Cast"))
    return hops > 0 and any(_leads_to_softmax(node.outputs[0], hops - 1) for node in readers)
