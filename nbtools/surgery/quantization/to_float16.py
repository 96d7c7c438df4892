from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.roles import Role
from nbtools.graph.analysis.dtypes import fill_in_dtypes, operator_names
from nbtools.graph.provenance import without_indices
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import is_large, name_of
from nbtools.graph.weights import literal_of
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.quantization import calibration
from nbtools.surgery.quantization.calibration import Ranges, Samples
from nbtools.surgery.quantization.float16_conversion import HALF, LARGEST, can_halve, halve, is_float
from nbtools.surgery.quantization.selection import Paths, Selection, as_list, label_of

# In a graph that overflows on the samples, a value this close to the limit will do so on other inputs.
_HEADROOM = 8
_NEAR_THE_LIMIT = LARGEST * 0.75
_MOST_NAMED = 6


@define_whole("lossy")
def to_float16(
    editor: BundleEditor,
    exclude: Paths = None,
    op_block_list: Paths = None,
    overflow: Literal["keep", "convert", "unchecked"] = "keep",
    samples: Samples = None,
    caches: bool = False,
) -> None:
    """Store and compute in float16, except where the numbers would not fit.

    Float16 halves the bytes, but ends at 65,504, and some models carry larger values. On a GPU those become infinity
    and then NaN, while a CPU often computes in float32 and shows nothing. So this runs the float32 graph on samples,
    names the modules that would overflow, and judges by that.

    `exclude` takes module paths or patterns, such as "lm_head" or "*.mlp", to leave in float32. `op_block_list` takes
    operator types to leave, such as "Softmax". `overflow` says whether to keep in float32 what would overflow, to
    convert it anyway, or not to run the graph at all. `samples` takes texts, or a dict of what `run` takes, in lists;
    by default they are built in. `caches` makes the cache's inputs and outputs float16 too; all others stay float32.
    """
    excluded, blocked = Selection("exclude", exclude, editor.bundle), as_list(op_block_list)
    present = {node.op_type for model in editor.bundle.values() for node in model.graph.all_nodes()}
    if stray := [op_type for op_type in blocked if op_type not in present | operator_names()]:
        raise unknown_name_error("operator", stray[0], present | operator_names())
    if absent := [op_type for op_type in blocked if op_type not in present]:
        editor.notes.append(f"These graphs have no {' or '.join(absent)}, so blocking that changes nothing.")
    if any(value.dtype == HALF for model in editor.bundle.values() for value in model.graph.initializers.values()):
        editor.skip("its weights are float16 already")
        return
    ranges = _ranges(editor, samples, overflow != "unchecked")
    for part in editor.bundle:
        with editor.editing(part) as draft:
            fill_in_dtypes(draft.model)
            # These stay in float32 anyway, so their size is no news.
            for cast in (node for node in _rescaling(draft) if node.op_type == "Cast"):
                ranges[part].peaks.pop(name_of(cast.outputs[0]), None)
            editor.notes += _warnings(draft, ranges[part], is_kept=overflow != "convert")
            risky = {} if overflow == "convert" else _at_risk(draft, ranges[part])
            nodes = list(draft.graph.all_nodes())
            reasons = {node: f"its {node.op_type} is on the block list" for node in nodes if node.op_type in blocked}
            reasons |= {node: "it is excluded" for node in nodes if node in excluded}
            ports = editor.bundle.named(part, Role.PAST, Role.PRESENT, Role.CROSS) if caches else {}
            _convert(draft, {**risky, **reasons}, ports, ranges[part])


def _ranges(editor: BundleEditor, samples: Samples, is_measured: bool) -> dict[str, Ranges]:
    ranges = calibration.stored_ranges(editor.bundle)
    if not is_measured:
        if samples is not None:
            raise Error("overflow='unchecked' runs no samples. Leave one of the two out.")
        editor.notes.append("The activations' ranges were not measured, so the graph may overflow.")
        return ranges
    typed = {part: snapshot(model) for part, model in editor.bundle.items()}
    for model in typed.values():
        fill_in_dtypes(model)
    try:
        calibration.measure(replace(editor.bundle, parts=typed), samples, ranges)
    except Error as error:
        advice = "Pass samples= that fit, or overflow='unchecked'."
        raise Error(f"to_float16 cannot measure the ranges. {error} {advice}") from error
    if any(list(model.graph.subgraphs()) for model in typed.values()):
        editor.notes.append("Values inside an If or a Loop were not measured, only what comes out of it.")
    return ranges


def _convert(draft: Draft, kept: Mapping[ir.Node, str], ports: Mapping[str, object], ranges: Ranges) -> None:
    computing = [node for node in draft.nodes() if any(map(is_float, (*node.inputs, *node.outputs)))]
    exact = _counting_positions(computing) | _rescaling(draft)
    nodes = {
        node
        for node in computing
        if node not in kept and node not in exact and literal_of(node) is None and can_halve(node, draft.model)
    }
    if not any(map(_reads_a_weight, computing)):
        draft.skip(None, "it has no float32 weight")
        return
    skipped = {label_of(node): node for node in computing if node in kept}
    for node in skipped.values():
        draft.skip(node, kept[node])
    draft.matched += len(set(map(label_of, nodes)) - skipped.keys())
    halve(draft, nodes, ports, ranges.masks)


def _reads_a_weight(node: ir.Node) -> bool:
    return any(value and is_float(value) and (value.is_initializer() or _is_literal(value)) for value in node.inputs)


def _is_literal(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and literal_of(node) is not None


def _counting_positions(nodes: list[ir.Node]) -> set[ir.Node]:
    """What makes rotary angles or bucket numbers out of positions. Float16 cannot even count past 2,048."""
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


def _rescaling(draft: Draft) -> set[ir.Node]:
    """What turns the sums of an integer product back into floats. The sums are large, and their scales tiny."""
    casts = {cast for product in draft.nodes("MatMulInteger", "ConvInteger") for cast in product.successors()}
    products = {node for cast in casts for node in cast.successors() if node.op_type == "Mul"}
    return casts | products | {node for product in products for node in product.predecessors()}


def _is_small_constant(value: ir.Value) -> bool:
    return value.const_value is not None and not is_large(value.const_value)


def _at_risk(draft: Draft, ranges: Ranges) -> dict[ir.Node, str]:
    """Every node that makes or reads a value that is too large."""
    if max(ranges.peaks.values(), default=0) <= LARGEST:
        return {}
    reason = "its values would overflow float16, or come close, so it stays in float32"
    return {node: reason for node in draft.graph.all_nodes() if _peak(node, ranges) > LARGEST / _HEADROOM}


def _peak(node: ir.Node, ranges: Ranges) -> float:
    return max((ranges.peaks.get(name_of(value), 0) for value in (*node.inputs, *node.outputs) if value), default=0)


def _warnings(draft: Draft, ranges: Ranges, is_kept: bool) -> Iterator[str]:
    peaks: dict[str, float] = defaultdict(float)
    for node in draft.graph.all_nodes():
        peaks[label_of(node)] = max(peaks[label_of(node)], _peak(node, ranges))
    worst = max(peaks, key=peaks.__getitem__, default="")
    fact = f"{worst} reaches {peaks[worst]:,.0f}, and float16 ends at {LARGEST:,.0f}"
    if over := [label for label, peak in peaks.items() if peak > LARGEST]:
        names = over if len(over) <= _MOST_NAMED else list(dict.fromkeys(map(without_indices, over)))
        outcome = "They stay in float32." if is_kept else "They were converted anyway: expect NaN on a GPU."
        yield f"In the {draft.part}, these would overflow: {', '.join(names)}. {fact}. {outcome}"
    elif peaks[worst] > _NEAR_THE_LIMIT:
        yield f"The {draft.part} fits, with little room: {fact}. Try samples= of your own."
