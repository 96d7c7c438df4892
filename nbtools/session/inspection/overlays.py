"""The numbers behind each overlay, for the runs of one step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.graph.numbers.flops import count_flops
from nbtools.graph.numbers.results import Deviation, Overlay
from nbtools.graph.numbers.statistics import is_float
from nbtools.graph.numbers.weights import find_tensor
from nbtools.graph.weights import bodies_of, list_reads
from nbtools.runtime.recording.graph_run import GraphRun
from nbtools.runtime.recording.segments import is_branch, list_results
from nbtools.runtime.recording.timing import time_nodes

_MASK_SHARE = 0.25
"""A number below this share of its type's lowest is taken for an attention mask."""


def measure_time(runs: Sequence[GraphRun], source: str) -> Overlay:
    timed = [time_nodes(run) for run in runs]
    seconds = {node: each for by_node in timed for node, each in by_node.items() if node is not None}
    note = "A kernel that ONNX Runtime fused from several nodes counts for one of them."
    if other := sum(by_node.get(None, 0) for by_node in timed):
        note += (
            f" Kernels that it added, with {other / (other + sum(seconds.values())):.0%} of the time, count for none."
        )
    return Overlay("time", "Time in ONNX Runtime", "s", "sum", seconds, source, note)


def measure_flops(runs: Sequence[GraphRun], source: str) -> Overlay:
    flops: dict[ir.Node, float] = {}
    uncounted = 0
    for run in runs:
        for node in run.nodes:
            if node.op_identifier() in run.model.functions or (bodies_of(node) and not is_branch(node)):
                uncounted += 1
            else:
                flops[node] = count_flops(node, run)
    note = "A multiply-add counts as two, and attention counts in full under any mask."
    if uncounted:
        note += f" What runs inside {format_count(uncounted, 'loop or function call')} is not counted."
    return Overlay("flops", "Floating-point operations", "FLOP", "sum", flops, source, note)


def measure_bytes(runs: Sequence[GraphRun], source: str) -> Overlay:
    sizes: dict[ir.Node, float] = {}
    for run in runs:
        counted: set[ir.Value] = set()
        for node in run.nodes:
            own = () if is_branch(node) else (node, *run.plan.list_constant_nodes(list_reads(node)))
            weights = {value for each in own for value in list_reads(each) if value in run.plan.constants}
            weights = {value for value in weights - counted if find_tensor(value) is not None}
            counted |= weights
            sizes[node] = sum(map(run.get_bytes, (*weights, *(list_results(node) if own else ()))))
    note = "A shared weight counts for the first node that needs it."
    return Overlay("bytes", "Bytes of weights and outputs", "B", "sum", sizes, source, note)


def measure_range(runs: Sequence[GraphRun], source: str) -> Overlay:
    def measure(run: GraphRun, value: ir.Value) -> float | None:
        dtype = run.get_dtype(value)
        return _find_largest_magnitude(run.fetch(value)) if dtype is not None and is_float(dtype) else None

    note = "The lowest numbers of a type, and minus infinity, are taken for attention masks and left out."
    return Overlay("range", "Largest magnitude of an output", "", "worst", _take_worst(runs, measure), source, note)


def measure_error(
    runs: Sequence[GraphRun],
    source: str,
    measure_deviation: Callable[[ir.Value], Deviation | None],
    reference: str,
    note: str,
) -> Overlay:
    errors = _take_worst(runs, lambda _, value: found.relative if (found := measure_deviation(value)) else None)
    if not errors:
        raise Error(f"No value has a counterpart in {reference}. Pass the model that this came from as reference=.")
    return Overlay("error", f"Relative error against {reference}", "", "worst", errors, source, note)


def _take_worst(
    runs: Sequence[GraphRun], measure: Callable[[GraphRun, ir.Value], float | None]
) -> dict[ir.Node, float]:
    worst = {}
    for run in runs:
        for node in run.nodes:
            progress.report(f"reading the values of the {run.part}")
            if numbers := [each for value in list_results(node) if (each := measure(run, value)) is not None]:
                worst[node] = max(numbers)
    return worst


def _find_largest_magnitude(array: np.ndarray) -> float:
    array = array if array.dtype.kind == "f" and array.dtype.isbuiltin == 1 else array.astype(np.float32)
    highest, lowest = float(array.max(initial=0)), float(array.min(initial=0))
    if math.isnan(highest):
        return math.inf
    # float16's activations come close to its lowest number, so there only that itself is a mask.
    floor = float(np.finfo(array.dtype).min) * (1 if array.itemsize == 2 else _MASK_SHARE)
    return max(highest, -(lowest if lowest > floor else float(array.min(initial=0, where=array > floor))))
