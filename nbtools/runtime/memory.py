"""How much memory one pass through a graph takes beside its weights, from the shapes that the graph declares.

What keeps a long pass from taking the kernel with it: a look at the memory first, and an ear for interrupts.
"""

from __future__ import annotations

import math
import re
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
from nbtools.graph.values import dims_of, name_of

Shapes = Mapping[str, Sequence[int]]

CACHE_COPIES = 3
"""A cache is copied as it grows, and the allocator cannot put the longer one where a shorter one was."""

# Inputs of so few numbers in all are not worth the estimate, which takes some milliseconds.
_FEW = 2048
_ATTENTIONS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_SCORE_BYTES = 4
# The exporter loses some sizes in a spelled-out attention, and these get them back from their inputs.
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Where", "Softmax", "IsNaN", "Cast")
_SIZELESS = (ir.DataType.STRING, ir.DataType.UNDEFINED)
# Kernels make copies of their own, and the allocator leaves gaps. docs/limits.md has the measurements.
_SLACK = 2
# A size's name comes from a file, and a power could take any time to work out.
_FORMULA = re.compile(r"(?!.*\*\*)[\w\s()+\-*/%,]{1,400}")


def peak_bytes(graph: ir.Graph, shapes: Shapes) -> int:
    """For inputs of `shapes`. A value whose size does not follow from them counts for nothing."""
    if sum(map(math.prod, shapes.values())) <= _FEW:
        return 0
    return _SLACK * _Pass(graph, shapes).peak(graph)


class _Pass:
    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self._given = {
            dim: size
            for value in graph.inputs
            for dim, size in zip(dims_of(value) or [], shapes.get(name_of(value), ()), strict=False)
            if isinstance(dim, str)
        }
        self._sizes = dict(self._given)
        self._broadcast: dict[ir.Value | None, list[int]] = {}

    def peak(self, graph: ir.Graph) -> int:
        """Each value lives from its node to its last reader."""
        readers = Counter(value for node in graph for value in node.inputs) + Counter(graph.outputs)
        held: dict[ir.Value, int] = {}
        alive = peak = 0
        for node in graph:
            if node.op_type in _ELEMENTWISE:
                self._fill_in(node)
            held |= {value: self._bytes(value) for value in node.outputs}
            alive += sum(held[value] for value in node.outputs)
            peak = max(peak, alive + self._scratch(node))
            readers.subtract(node.inputs)
            alive -= sum(held.pop(value, 0) for value in (*node.inputs, *node.outputs) if value and not readers[value])
        return peak

    def _fill_in(self, node: ir.Node) -> None:
        own = self._shape(node.outputs[0])
        alike = [shape for shape in map(self._shape, node.inputs) if len(shape) == len(own)]
        self._broadcast[node.outputs[0]] = [
            size or max(others, default=0) for size, *others in zip(own, *alike, strict=True)
        ]

    def _scratch(self, node: ir.Node) -> int:
        if node.op_type == "If":
            return max(self.peak(branch.as_graph()) for branch in node.attributes.values())
        return _SCORE_BYTES * self._scores(node) if node.op_type in _ATTENTIONS else 0

    def _scores(self, node: ir.Node) -> int:
        """The kernels hold a score for each head, query and key at once. The grouped one holds only their mask."""
        query, key, *_ = (*map(self._shape, node.inputs[:2]), [])
        if len(query) not in (3, 4):
            return 0
        stated = node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads") or 1
        heads = 1 if node.op_type == "GroupQueryAttention" else query[1] if len(query) == 4 else stated
        # Keys that are packed with the queries, or that are the weight which projects them, are as many.
        return query[0] * heads * query[-2] * (key if len(key) > 2 else query)[-2]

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


T = TypeVar("T")

_SECONDS_PER_LOOK = 0.1
# ONNX Runtime keeps its working memory for the next pass. After one that took more, it is told to hand it back.
_MOST_KEPT_BYTES = 1e9


class Guard:
    """It costs about 0.2 ms a pass, so the steps of a generation go without."""

    def __init__(self, graph: ir.Graph, part: str, device: str) -> None:
        self._graph, self._part, self._device = graph, part, device
        self._shapes: Shapes = {}
        self._needed = self._granted = 0

    def run(self, call: Callable[[ort.RunOptions], T], feeds: Mapping[str, np.ndarray]) -> T:
        options = ort.RunOptions()
        # A GPU that runs out says so.
        if self._device == "cpu":
            self._check({name: np.shape(array) for name, array in feeds.items()})
        if self._needed > _MOST_KEPT_BYTES:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        return _interruptibly(call, options, f"running the {self._part}")

    def _check(self, shapes: Shapes) -> None:
        if shapes != self._shapes:
            self._shapes, self._needed = shapes, peak_bytes(self._graph, shapes)
        # What an earlier pass got may still be held for this one, and then does not count as free.
        if self._needed > self._granted:
            name, shape = next(iter(shapes.items()))
            asked = f"One pass of the {self._part} on {name} of shape {tuple(shape)}"
            check_memory(self._needed, asked, "Pass fewer rows at a time, or shorter ones.")
            self._granted = self._needed


def _interruptibly(call: Callable[[ort.RunOptions], T], options: ort.RunOptions, doing: str) -> T:
    """Python hears of an interrupt only between calls, so `call` gets a thread of its own and this one stays free.

    ONNX Runtime stops before its next node. That is waited for, so nothing writes into a cache afterwards.
    """
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(call, options)
            while not wait([running], _SECONDS_PER_LOOK).done:
                progress.report(doing)
        finally:
            options.terminate = True
    return running.result()
