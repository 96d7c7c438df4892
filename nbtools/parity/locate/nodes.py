"""Locate without PyTorch: the first node that departs from another graph, or that gives a NaN or an infinity."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import dropwhile, repeat
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base import progress
from nbtools.bundle.bundle import Bundle
from nbtools.data.metrics import compute_tolerance, max_error
from nbtools.graph.numbers.statistics import is_float, is_numeric
from nbtools.graph.numbers.weights import find_tensor
from nbtools.graph.provenance import module_of, source_of
from nbtools.graph.values import name_of
from nbtools.graph.weights import list_reads, same_bits, stored_tensors
from nbtools.parity.case import Pair, ParityCase, select_real_tokens
from nbtools.parity.locate.counterparts import RunComparison
from nbtools.parity.locate.location import Depth, Location, name_node
from nbtools.parity.port_rounding import compute_cast_tolerance
from nbtools.runtime.engine import Engine
from nbtools.runtime.recording.graph_run import GraphRun
from nbtools.runtime.recording.recorder import Recorder
from nbtools.runtime.recording.segments import list_results

# An error is followed upstream while it stays above the tolerance, and below that for as long as it does not jump.
_TOLERANCE = 1e-4
_NOISE = 3e-6
_JUMP = 10
# In a lossy graph everything differs a little. Past this error, a cosine of 0.99, the place where it grows is sought.
_DAMAGE = 0.14
_SHARE_OF_DAMAGE = 0.25
_REARRANGING = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast", "Shape", "Concat")


def locate_between(
    test_case: ParityCase, engine: Engine, baseline: Engine | None, reference: str, is_lossy: bool
) -> Location | None:
    """Run a test case on one graph and on its `baseline`, and locate. Without a baseline, look for NaNs alone."""

    def record(each: Engine) -> GraphRun:
        test_case.actual(recorder := Recorder(each.bundle, each.runtime_options))
        return recorder.steps[-1].runs[-1]

    with progress.task("Locating"):
        run = record(engine)
        comparison = None if baseline is None else RunComparison(run, record(baseline))
        return locate_node(engine.bundle, run, comparison, reference, is_lossy)


def locate_node(
    bundle: Bundle, run: GraphRun, comparison: RunComparison | None = None, reference: str = "", is_lossy: bool = False
) -> Location | None:
    """Find where `run` goes wrong: against the reference in `comparison`, which is called `reference`, or by itself."""
    origin, reaches_outputs = _find_first_non_finite(run)
    departure = _find_departure(comparison, is_lossy, not bundle.spec.is_exported) if comparison else None
    if departure is None or (is_lossy and reaches_outputs):
        if origin is None:
            return None
        node, allowed = origin, _TOLERANCE
    else:
        node, allowed = departure
    depths = {} if comparison is None else dict(_measure_depths(comparison))
    later = list(dropwhile(lambda each: each is not node, run.nodes))
    return Location(
        module_of(node),
        source_of(node),
        run.part,
        next((depths[each] for each in later if each in depths and depths[each].error > _NOISE), None)
        if departure
        else None,
        tuple(depths.values()),
        allowed,
        bundle,
        name_node(node),
        node.op_type,
        reference=reference if departure else "",
        first_nan=None if origin is None else name_node(origin),
        non_finite="" if origin is None else _describe_non_finite(run, origin, reaches_outputs),
    )


def _measure_depths(comparison: RunComparison) -> Iterator[tuple[ir.Node, Depth]]:
    for node in comparison.run.nodes:
        if gaps := [gap for value in list_results(node) if (gap := comparison.measure(value))]:
            yield node, Depth(module_of(node), max(gap.severity for gap in gaps), node.name or name_of(node.outputs[0]))


def _find_departure(comparison: RunComparison, is_lossy: bool, has_fixed_outputs: bool) -> tuple[ir.Node, float] | None:
    """Follow the errors of the wrong outputs upstream. Return the first node reached, and the error that counted.

    A value that differs and leads to no wrong output is passed over: it only resembles its counterpart.
    """
    run = comparison.run
    if not (wrong := dict(_find_wrong_outputs(comparison, has_fixed_outputs))):
        return None
    # Measured in the order of the run, since that computes each segment only once.
    errors = {
        value: gap.severity for node in run.nodes for value in list_results(node) if (gap := comparison.measure(value))
    }
    is_damaged = is_lossy and max(wrong.values()) > _DAMAGE
    tolerance = _SHARE_OF_DAMAGE * min(max(wrong.values()), 1) if is_damaged else _TOLERANCE
    reached, first = dict(wrong), None
    for node in reversed(run.nodes):
        if not (outputs := [value for value in node.outputs if value in reached]):
            continue
        first = node if any(value in errors or value in wrong for value in outputs) else first
        error = min(reached[value] for value in outputs)
        least = tolerance if is_damaged else min(tolerance, max(error / _JUMP, _NOISE))
        for source in run.list_sources(node):
            if errors.get(source, math.inf) > least:
                reached[source] = errors.get(source, min(error, reached.get(source, error)))
    # An output that is a constant is in no run.
    culprit = _choose_culprit(comparison, first) if first else next(filter(None, map(ir.Value.producer, wrong)), None)
    return None if culprit is None else (culprit, tolerance)


def _find_wrong_outputs(comparison: RunComparison, has_fixed_outputs: bool) -> Iterator[tuple[ir.Value, float]]:
    """Judge the outputs as parity does. A step on an export may change shapes by design, as those of the cache."""
    run, reference = comparison.run, comparison.reference
    for value in run.model.graph.outputs:
        if (other := comparison.counterparts.get(value) or comparison.find_namesake(value)) is None:
            continue
        if not has_fixed_outputs and comparison.get_shape(value) != reference.get_shape(other):
            continue
        if not _is_within_tolerance(comparison.fetch(value), reference.fetch(other), reference.masks):
            yield value, gap.severity if (gap := comparison.measure(value)) else math.inf


def _is_within_tolerance(ours: Any, theirs: Any, masks: list[np.ndarray]) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        ours, theirs = (np.array([each[key] for key in ours]) for each in (ours, theirs))
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_is_within_tolerance, ours, theirs, repeat(masks)))
    if not (is_numeric(ours) and is_numeric(theirs) and ours.shape == theirs.shape):
        return np.array_equal(ours, theirs)
    pair = select_real_tokens(Pair("", theirs, ours), masks)
    tolerance = compute_tolerance(pair.expected) + compute_cast_tolerance(pair.expected, pair.actual)
    return max_error(pair.actual, pair.expected) <= tolerance


def _choose_culprit(comparison: RunComparison, first: ir.Node) -> ir.Node:
    """Choose between `first` and the nodes just before it, which have no counterpart and so may be the real cause."""
    run, counterparts = comparison.run, comparison.counterparts
    unmatched, suspects = set(first.outputs), list[ir.Node]()
    for node in reversed(run.nodes):
        if unmatched.intersection(node.outputs):
            suspects.insert(0, node)
            unmatched.update(source for source in run.list_sources(node) if source not in counterparts)
    changed_shape = (
        node for node in suspects if any(map(comparison.find_namesake, set(list_results(node)) - counterparts.keys()))
    )
    changed_weight = (node for node in suspects if _reads_new_weight(comparison, node))
    computing = (node for node in suspects if node.op_type not in _REARRANGING)
    return next(changed_shape, None) or next(changed_weight, None) or next(computing, first)


def _reads_new_weight(comparison: RunComparison, node: ir.Node) -> bool:
    """Tell whether the node depends on a weight that the reference does not have. Sizes and axes do not count."""
    makers = comparison.run.plan.list_constant_nodes(list_reads(node))
    tensors = [find_tensor(value) for each in (node, *makers) for value in list_reads(each)]
    known = [tensor for _, tensor in stored_tensors(comparison.reference.model)]
    return any(
        not any(
            ours.dtype == each.dtype and ours.shape == each.shape and same_bits(ours.numpy(), each.numpy())
            for each in known
        )
        for ours in tensors
        if ours is not None and ours.dtype != ir.DataType.INT64
    )


def _find_first_non_finite(run: GraphRun) -> tuple[ir.Node | None, bool]:
    """Find the node where a NaN or an infinity arises, and tell whether it reaches the outputs.

    One that does is preferred. Passing on an infinite constant, as a mask does, is not counted as making one. Nor is
    one that a model makes on purpose and drops: T5 takes the logarithm of position 0, and attention tests for NaN.
    """
    nans, infinities = set[ir.Value](), set[ir.Value]()
    for value in (value for node in run.nodes for value in list_results(node)):
        progress.report("looking for NaNs")
        has_nan, has_infinity = _detect_non_finite(run.fetch(value))
        nans.update([value] * has_nan)
        infinities.update([value] * has_infinity)
    reaching = (nans | infinities) & set(run.model.graph.outputs)
    for node in reversed(run.nodes):
        if reaching.intersection(node.outputs):
            reaching.update(source for source in run.list_sources(node) if source in nans or source in infinities)

    def is_origin(node: ir.Node) -> bool:
        sources = run.list_sources(node)
        if nans.intersection(node.outputs):
            return not nans.intersection(sources)
        return not infinities.intersection(sources) and not any(
            _detect_non_finite(run.fetch(each))[1] for each in sources
        )

    tainted = [node for node in run.nodes if any(value in nans or value in infinities for value in node.outputs)]
    if harmful := [node for node in tainted if reaching.intersection(node.outputs)]:
        return next(filter(is_origin, harmful), harmful[0]), True
    activations = _find_activations(run) if tainted else set()
    unguarded = (node for node in tainted if not {"IsNaN", "IsInf"} & {each.op_type for each in node.successors()})
    return next((node for node in unguarded if node.outputs[0] in activations and is_origin(node)), None), False


def _find_activations(run: GraphRun) -> set[ir.Value]:
    """Find the values that depend on a float input or a float matrix, and not on positions and sizes alone."""

    def is_source(value: ir.Value) -> bool:
        is_matrix = value in run.plan.constants and len(run.get_shape(value) or ()) > 1
        return (is_matrix or value in run.inputs) and (dtype := run.get_dtype(value)) is not None and is_float(dtype)

    found: set[ir.Value] = set()
    for node in (node for node in run.nodes if node.op_type not in ("Shape", "Size")):
        if any(source in found or is_source(source) for source in run.list_sources(node)):
            found.update(node.outputs)
    return found


def _detect_non_finite(array: object) -> tuple[bool, bool]:
    """Tell whether the value has a NaN, and whether it has an infinity."""
    if isinstance(array, list):
        found = list(map(_detect_non_finite, array))
        return any(each[0] for each in found), any(each[1] for each in found)
    if not isinstance(array, np.ndarray) or not is_float(array.dtype) or np.isfinite(array).all():
        return False, False
    return bool(np.isnan(array).any()), bool(np.isinf(array).any())


def _describe_non_finite(run: GraphRun, node: ir.Node, reaches_outputs: bool) -> str:
    def name_kinds(values: Iterable[ir.Value]) -> dict[str, str]:
        found = {name_of(value): _detect_non_finite(run.fetch(value)) for value in values}
        return {name: "NaN" if kinds[0] else "infinity" for name, kinds in found.items() if any(kinds)}

    kind = next(iter(name_kinds(list_results(node)).values()))
    causes = "".join(
        f" It reads {name}, which holds {each}." for name, each in name_kinds(run.list_sources(node)).items()
    )
    effect = "which reaches the outputs" if reaches_outputs else "though the outputs are finite"
    return f"{name_node(node)} ({node.op_type}) is the first node that gives {kind}, {effect}.{causes}"
