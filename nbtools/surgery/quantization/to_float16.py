"""The `to_float16` surgery, which decides from calibration which nodes are safe to convert."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.roles import Role
from nbtools.graph.analysis.dtypes import fill_in_dtypes, list_operator_names
from nbtools.graph.provenance import without_indices
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import is_large, name_of
from nbtools.graph.weights import literal_of
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.parameters import Calibration
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization.calibration import Samples, ValueRanges, measure_activations, measure_weights
from nbtools.surgery.quantization.float16_conversion import (
    FLOAT16,
    FLOAT16_MAX,
    convert_to_float16,
    is_float,
    supports_float16,
)
from nbtools.surgery.quantization.selection import Paths, Selection, as_list, get_module_label
from nbtools.surgery.task_hooks import find_task

# If a graph overflows on the samples, a value within this factor of the limit may do so on other inputs.
_HEADROOM = 8
_NEAR_THE_LIMIT = FLOAT16_MAX * 0.75
_MAX_LISTED_MODULES = 6


@define_whole("lossy")
def to_float16(
    editor: BundleEditor,
    exclude: Paths = None,
    op_block_list: Paths = None,
    overflow: Literal["keep", "convert", "unchecked"] = "keep",
    samples: Samples = None,
    caches: bool = False,
    calibration: Calibration = None,
) -> None:
    """Store and compute in float16, except where the numbers would not fit.

    Float16 halves the bytes, but ends at 65,504, and some models carry larger values. On a GPU those become infinity
    and then NaN, while a CPU often computes in float32 and shows nothing. So this first calibrates: it runs the float32
    graph on samples, and names the modules that would overflow.

    Args:
        exclude: Module paths or patterns, such as `"lm_head"` or `"*.mlp"`, to leave in float32.
        op_block_list: Operator types to leave in float32, such as `"Softmax"`.
        overflow: What to do with nodes that would overflow. `"keep"` leaves them in float32, `"convert"` converts them
            anyway, and `"unchecked"` skips the calibration run.
        samples: A few inputs to measure on, which the recipe stores: texts, or a dict of what `run` takes, with lists
            for arrays. By default, built-in samples.
        caches: Make the KV cache's inputs and outputs float16 too. All other inputs and outputs stay float32.
        calibration: Your own data to measure on, in place of `samples`. It is stored nowhere.
    """
    if samples is not None and calibration is not None:
        raise Error("to_float16 takes samples= or calibration=, not both. Leave samples= out.")
    excluded, blocked = Selection("exclude", exclude, editor.bundle), as_list(op_block_list)
    present = {node.op_type for model in editor.bundle.values() for node in model.graph.all_nodes()}
    if unknown := [op_type for op_type in blocked if op_type not in present | list_operator_names()]:
        raise unknown_name_error("operator", unknown[0], present | list_operator_names())
    if absent := [op_type for op_type in blocked if op_type not in present]:
        editor.notes.append(f"These graphs have no {' or '.join(absent)}, so blocking that changes nothing.")
    if any(value.dtype == FLOAT16 for model in editor.bundle.values() for value in model.graph.initializers.values()):
        editor.skip("its weights are float16 already")
        return
    ranges = _calibrate(editor, samples, calibration, overflow != "unchecked")
    for part in editor.bundle:
        with editor.editing(part) as draft:
            fill_in_dtypes(draft.model)
            # These stay in float32 anyway, so their range needs no warning.
            for cast in (node for node in _find_dequantization(draft) if node.op_type == "Cast"):
                ranges[part].abs_max.pop(name_of(cast.outputs[0]), None)
            for value in (value for node in _find_compact_scales(draft) for value in node.inputs if value):
                ranges[part].abs_max.pop(name_of(value), None)
            editor.notes += _describe_overflow(draft, ranges[part], is_kept=overflow != "convert")
            risky = {} if overflow == "convert" else _find_overflow_risks(draft, ranges[part])
            nodes = list(draft.graph.all_nodes())
            reasons = {node: f"its {node.op_type} is on the block list" for node in nodes if node.op_type in blocked}
            reasons |= {node: "it is excluded" for node in nodes if node in excluded}
            cache_names = editor.bundle.named(part, Role.PAST, Role.PRESENT, Role.CROSS) if caches else {}
            _convert(draft, {**risky, **reasons}, cache_names, ranges[part])


def _calibrate(
    editor: BundleEditor, samples: Samples, examples: Calibration, runs_samples: bool
) -> dict[str, ValueRanges]:
    """Measure the ranges of the weights and, if `runs_samples`, of the activations."""
    ranges = measure_weights(editor.bundle)
    if not runs_samples:
        if samples is not None or examples is not None:
            raise Error("overflow='unchecked' runs no samples. Leave one of the two out.")
        editor.notes.append("The activations' ranges were not measured, so the graph may overflow.")
        return ranges
    data = samples if examples is None else find_task(editor.bundle).prepare_calibration(editor.bundle, examples)
    typed = {part: snapshot(model) for part, model in editor.bundle.items()}
    for model in typed.values():
        fill_in_dtypes(model)
    try:
        measure_activations(replace(editor.bundle, parts=typed), data, ranges)
    except Error as error:
        advice = "Pass samples= that fit, or overflow='unchecked'."
        raise Error(f"to_float16 cannot measure the ranges. {error} {advice}") from error
    if any(list(model.graph.subgraphs()) for model in typed.values()):
        editor.notes.append("Values inside an If or a Loop were not measured, only what comes out of it.")
    return ranges


def _convert(draft: Draft, kept: Mapping[ir.Node, str], cache_names: Mapping[str, object], ranges: ValueRanges) -> None:
    """Convert every node that supports float16, except those in `kept`, which maps each to the reason."""
    float_nodes = [node for node in draft.nodes() if any(map(is_float, (*node.inputs, *node.outputs)))]
    exact = _find_position_arithmetic(float_nodes) | _find_dequantization(draft) | _find_node_units(draft)
    exact |= _find_compact_scales(draft)
    nodes = {
        node
        for node in float_nodes
        if node not in kept and node not in exact and literal_of(node) is None and supports_float16(node, draft.model)
    }
    if not any(map(_reads_a_weight, float_nodes)):
        draft.skip(None, "it has no float32 weight")
        return
    skipped = {get_module_label(node): node for node in float_nodes if node in kept}
    for node in skipped.values():
        draft.skip(node, kept[node])
    draft.matched += len(set(map(get_module_label, nodes)) - skipped.keys())
    convert_to_float16(draft, nodes, cache_names, ranges.masks)


def _reads_a_weight(node: ir.Node) -> bool:
    return any(value and is_float(value) and (value.is_initializer() or _is_literal(value)) for value in node.inputs)


def _is_literal(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and literal_of(node) is not None


def _find_position_arithmetic(nodes: list[ir.Node]) -> set[ir.Node]:
    """Find the nodes that turn positions into rotary angles or buckets. Float16 integers are exact only to 2,048."""
    weightless: set[ir.Node] = set()
    for node in nodes:
        floats = [value for value in node.inputs if value and is_float(value)]
        if all(value.producer() in weightless or _is_small_constant(value) for value in floats):
            weightless.add(node)
    found: set[ir.Node] = set()
    for node in reversed(nodes):
        is_end = node.op_type in ("Sin", "Cos") or not any(map(is_float, node.outputs))
        if node in weightless and (is_end or not found.isdisjoint(node.successors())):
            found.add(node)
    return found


def _find_dequantization(draft: Draft) -> set[ir.Node]:
    """Find the nodes that scale an integer product back to floats. Its sums are large, and their scales tiny."""
    casts = {cast for product in draft.nodes("MatMulInteger", "ConvInteger") for cast in product.successors()}
    products = {node for cast in casts for node in cast.successors() if node.op_type == "Mul"}
    return casts | products | {node for product in products for node in product.predecessors()}


def _find_compact_scales(draft: Draft) -> set[ir.Node]:
    """Find the `Cast` and `Div` that restore 8-bit scales. The divisors are huge, and a CPU folds no float16 `Div`."""
    readers, found = set(draft.nodes("MatMulNBits", "GatherBlockQuantized")), set()
    for node in draft.nodes("Div"):
        pads = {each for each in node.successors() if each.op_type == "Pad"}
        if any(use.node in readers and use.idx == 2 for each in (node, *pads) for use in each.outputs[0].uses()):
            found |= {*node.predecessors(), node, *pads}
    return found


def _find_node_units(draft: Draft) -> set[ir.Node]:
    """Find the nodes of a QDQ graph. A bias's scale would underflow, and a `Cast` would split an integer layer."""
    dequantizers = set(draft.nodes("DequantizeLinear"))
    readers = {node for each in dequantizers for node in each.successors()}
    units = {node for node in readers if all(x.producer() in dequantizers for x in node.inputs if x and is_float(x))}
    return dequantizers | units | set(draft.nodes("QuantizeLinear"))


def _is_small_constant(value: ir.Value) -> bool:
    return value.const_value is not None and not is_large(value.const_value)


def _find_overflow_risks(draft: Draft, ranges: ValueRanges) -> dict[ir.Node, str]:
    """If anything overflows, return each node that reads or writes a value near the limit, with the reason."""
    if max(ranges.abs_max.values(), default=0) <= FLOAT16_MAX:
        return {}
    reason = "its values would overflow float16, or come close, so it stays in float32"
    return {node: reason for node in draft.graph.all_nodes() if _get_abs_max(node, ranges) > FLOAT16_MAX / _HEADROOM}


def _get_abs_max(node: ir.Node, ranges: ValueRanges) -> float:
    return max((ranges.abs_max.get(name_of(value), 0) for value in (*node.inputs, *node.outputs) if value), default=0)


def _describe_overflow(draft: Draft, ranges: ValueRanges, is_kept: bool) -> Iterator[str]:
    """Yield a note if the graph's values exceed the float16 range, or come close to it."""
    peaks: dict[str, float] = defaultdict(float)
    for node in draft.graph.all_nodes():
        peaks[get_module_label(node)] = max(peaks[get_module_label(node)], _get_abs_max(node, ranges))
    worst = max(peaks, key=peaks.__getitem__, default="")
    finding = f"{worst} reaches {peaks[worst]:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}"
    if over := [label for label, peak in peaks.items() if peak > FLOAT16_MAX]:
        names = over if len(over) <= _MAX_LISTED_MODULES else list(dict.fromkeys(map(without_indices, over)))
        outcome = "They stay in float32." if is_kept else "They were converted anyway: expect NaN on a GPU."
        yield f"In the {draft.part}, these would overflow: {', '.join(names)}. {finding}. {outcome}"
    elif peaks[worst] > _NEAR_THE_LIMIT:
        yield f"The {draft.part} fits, with little headroom: {finding}. Try calibration= with your own data."
