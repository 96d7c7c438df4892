"""Protect the Python process during a long pass: check free memory before it, and let Ctrl-C stop it.

The memory that a pass needs besides the weights is estimated from the shapes that the graph declares.
"""

from __future__ import annotations

import math
import operator
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.base import progress
from nbtools.base.memory import check_memory
from nbtools.data.inputs import shape_of
from nbtools.graph.analysis.packing import REAL_TOKENS, find_mask
from nbtools.graph.values import dims_of, name_of

T = TypeVar("T")
Shapes = Mapping[str, Sequence[int]]

CACHE_COPIES = 3
"""How many times its size a dynamic KV cache takes: each step copies it, and the longer copy fits into no gap."""
LOGIT_BYTES = 4

# Inputs with at most this many elements are not worth the estimate, which takes some milliseconds.
_SMALL_INPUT = 2048
_ATTENTIONS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_SCORE_BYTES = 4
# The exporter loses some sizes in an unfused attention. For these operators they follow from the inputs.
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Where", "Softmax", "IsNaN", "Cast")
_SIZELESS = (ir.DataType.STRING, ir.DataType.UNDEFINED)
# Kernels make copies of their own, and the allocator leaves gaps. docs/limits.md has the measurements.
_SAFETY_FACTOR = 2
# A size's name comes from a file, and a power could take any time to work out.
_FORMULA = re.compile(r"(?!.*\*\*)[\w\s()+\-*/%,]{1,400}")
_POLL_SECONDS = 0.1
# ONNX Runtime keeps its working memory for the next pass. After a pass that needed more, it is told to release it.
_MAX_KEPT_BYTES = 1e9
# Each chunk of a prompt needs more than the one before, and so cannot use what that one has left.
_MAX_OUTGROWN_BYTES = 5e7


def peak_bytes(graph: ir.Graph, shapes: Shapes) -> int:
    """Estimate the peak memory of a pass on inputs of `shapes`. A value of unknown size counts as nothing."""
    if sum(map(math.prod, shapes.values())) <= _SMALL_INPUT:
        return 0
    return _SAFETY_FACTOR * _MemoryEstimator(graph, shapes).peak(graph)


class _MemoryEstimator:
    """Evaluates a graph's symbolic shapes for one set of input shapes."""

    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self._given = {
            dim: size
            for value in graph.inputs
            for dim, size in zip(dims_of(value) or [], shapes.get(name_of(value), ()), strict=False)
            if isinstance(dim, str)
        }
        if mask := find_mask(graph):
            self._given[REAL_TOKENS] = math.prod(shapes.get(name_of(mask), ()))
        self._sizes = dict(self._given)
        self._broadcast: dict[ir.Value | None, list[int]] = {}

    def peak(self, graph: ir.Graph) -> int:
        """Return the most bytes that are alive at once. Each value lives from its node to its last reader."""
        readers = Counter(value for node in graph for value in node.inputs) + Counter(graph.outputs)
        held: dict[ir.Value, int] = {}
        alive = peak = 0
        for node in graph:
            if node.op_type in _ELEMENTWISE:
                self._infer_broadcast_shape(node)
            held |= {value: self._bytes(value) for value in node.outputs}
            alive += sum(held[value] for value in node.outputs)
            peak = max(peak, alive + self._scratch_bytes(node))
            readers.subtract(node.inputs)
            alive -= sum(held.pop(value, 0) for value in (*node.inputs, *node.outputs) if value and not readers[value])
        return peak

    def _infer_broadcast_shape(self, node: ir.Node) -> None:
        own = self._shape(node.outputs[0])
        alike = [shape for shape in map(self._shape, node.inputs) if len(shape) == len(own)]
        self._broadcast[node.outputs[0]] = [
            size or max(others, default=0) for size, *others in zip(own, *alike, strict=True)
        ]

    def _scratch_bytes(self, node: ir.Node) -> int:
        if node.op_type == "If":
            return max(self.peak(branch.as_graph()) for branch in node.attributes.values())
        return _SCORE_BYTES * self._count_scores(node) if node.op_type in _ATTENTIONS else 0

    def _count_scores(self, node: ir.Node) -> int:
        """Count the attention scores that a kernel holds: one per head, query and key, or for GQA only their mask."""
        query, key, *_ = (*map(self._shape, node.inputs[:2]), [])
        if len(query) not in (3, 4):
            return 0
        stated = node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads") or 1
        heads = 1 if node.op_type == "GroupQueryAttention" else query[1] if len(query) == 4 else stated
        # Keys that are packed with the queries, or that are the weight which projects them, are as many.
        keys = (key if len(key) > 2 else query)[-2]
        # A kernel that appends to a KV cache attends to all of it.
        present = self._shape(node.outputs[1]) if len(node.outputs) > 1 else []
        return query[0] * heads * query[-2] * max(keys, present[-2] if len(present) > 3 else 0)

    def _bytes(self, value: ir.Value) -> int:
        shape = self._shape(value)
        if not shape or value.dtype is None or value.dtype in _SIZELESS:
            return 0
        return math.prod(shape) * value.dtype.bitwidth // 8

    def _shape(self, value: ir.Value | None) -> list[int]:
        dims = dims_of(value) if value else None
        return self._broadcast.get(value) or [max(0, self._size(dim)) for dim in dims or []]

    def _size(self, dim: int | str | None) -> int:
        if not isinstance(dim, str):
            return dim or 0
        if dim not in self._sizes:
            self._sizes[dim] = 0
            with suppress(ValueError, TypeError, RecursionError):
                size = ir.SymbolicDim(dim).evaluate(self._given) if _FORMULA.fullmatch(dim) else None
                self._sizes[dim] = size if isinstance(size, int) else 0
        return self._sizes[dim]


class RunGuard:
    """Checks free memory before a run, and lets Ctrl-C stop a long one. Decode steps skip it."""

    def __init__(self, graph: ir.Graph, part: str, device: str, has_growing_inputs: bool) -> None:
        self._graph = graph
        self._part = part
        self._device = device
        self._has_growing_inputs = has_growing_inputs
        self._shapes: Shapes = {}
        self._needed = self._granted = 0
        self._short_shapes: Shapes | None = None
        """The input shapes of the latest run that was over before anyone could have interrupted it."""
        # How long a loop or a search operator runs depends on the values of the inputs.
        self._has_subgraphs = any(True for _ in graph.subgraphs())

    def run(self, call: Callable[[ort.RunOptions], T], feeds: Mapping[str, np.ndarray]) -> T:
        options, earlier = ort.RunOptions(), self._needed
        shapes = {name: shape_of(each) for name, each in feeds.items()}
        # A GPU that runs out of memory raises an error by itself.
        if self._device == "cpu":
            self._check_memory(shapes)
        is_growing = self._has_growing_inputs and self._needed > earlier > _MAX_OUTGROWN_BYTES
        if is_growing or self._needed > _MAX_KEPT_BYTES:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        # A new thread waits up to a millisecond for a core, while ONNX Runtime's threads still spin from the last run.
        is_short = self._short_shapes is not None and _fits_within(shapes, self._short_shapes)
        start = time.perf_counter()
        result = call(options) if is_short else _run_interruptibly(call, options, f"running the {self._part}")
        if self._has_subgraphs or time.perf_counter() - start > _POLL_SECONDS:
            self._short_shapes = None
        elif not is_short:
            self._short_shapes = shapes
        return result

    def _check_memory(self, shapes: Shapes) -> None:
        # Batches of text keep changing their length, and an estimate for each would cost a share of a short pass.
        is_covered = self._needed <= min(self._granted, _MAX_KEPT_BYTES) and _fits_within(shapes, self._shapes)
        if shapes != self._shapes and not is_covered:
            self._shapes, self._needed = shapes, peak_bytes(self._graph, shapes)
        # What an earlier pass got may still be held for this one, and then does not count as free.
        if self._needed > self._granted:
            name, shape = next(iter(shapes.items()))
            asked = f"One pass of the {self._part} on {name} of shape {tuple(shape)}"
            check_memory(self._needed, asked, "Pass fewer rows at a time, or shorter ones.")
            self._granted = self._needed


def _fits_within(shapes: Shapes, larger: Shapes) -> bool:
    return all(
        name in larger and len(shape) == len(larger[name]) and all(map(operator.le, shape, larger[name]))
        for name, shape in shapes.items()
    )


def _run_interruptibly(call: Callable[[ort.RunOptions], T], options: ort.RunOptions, doing: str) -> T:
    """Run `call` in a thread of its own, since Python handles Ctrl-C only between native calls.

    On an interrupt ONNX Runtime stops before its next node. This waits for that, so nothing writes to a cache later.
    """
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(call, options)
            while not wait([running], _POLL_SECONDS).done:
                progress.report(doing)
        finally:
            options.terminate = True
    return running.result()
