"""Carry a hand edit's effect on types and shapes through the graph, and refuse the edit where they no longer fit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

import onnx
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.graph.analysis.dtypes import fill_in_dtypes
from nbtools.graph.cutting import find_dependents
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import dims_of, is_unnamed_dim, name_of
from nbtools.graph.weights import bodies_of, dtype_name
from nbtools.surgery.draft import Draft
from nbtools.surgery.hand_edits.lookup import describe_node
from nbtools.surgery.shaping import infer_model_shapes

_UNCHANGED = "The session is unchanged."


@dataclass(frozen=True)
class _Declaration:
    """What a value was known to be before the edit."""

    type: ir.TypeProtocol | None
    shape: ir.Shape | None


def propagate_edit(draft: Draft, changed: Iterable[ir.Value], retyped: Iterable[ir.Value] = ()) -> list[str]:
    """Infer anew all that is computed from the `changed` values, and return notes on the outputs that changed.

    Only the outputs among `retyped` may get another type. An export's outputs keep both type and shape, since the code
    that runs it depends on them.
    """
    draft.graph.sort()
    affected = {value for value in find_dependents(draft.graph, changed) if value.producer() is not None and value.name}
    declared = {value: _Declaration(value.type, value.shape) for value in affected}
    for value in affected:
        value.shape = None
        if _can_infer_type(value):
            value.type = None
    faults = _find_faults(draft.model)
    if new := [node for node in faults if not affected.isdisjoint(node.outputs)]:
        # ONNX Runtime takes some nodes that ONNX's inference rejects, and those are not this edit's fault.
        known = {_identify(node) for node in _find_faults(snapshot(draft.bundle[draft.part]))}
        if (node := next((node for node in new if _identify(node) not in known), None)) is not None:
            raise Error(_describe_fault(node, faults[node]))
    for value in affected:
        value.type = value.type or declared[value].type
    notes, may_change = list[str](), set(retyped)
    for graph in draft.model.graphs():
        for value in (value for value in dict.fromkeys(graph.outputs) if value in affected):
            notes += _settle_output(draft, value, declared[value], value in may_change)
    return notes


def _can_infer_type(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and onnx.defs.has(node.op_type, node.domain) and not bodies_of(node)


def _identify(node: ir.Node) -> tuple[object, ...]:
    return node.op_type, *map(name_of, node.outputs)


def _find_faults(model: ir.Model) -> dict[ir.Node, str]:
    """Infer types and shapes in place, and map each node that cannot take its inputs to the reason, in graph order."""
    if any(node.domain for node in model.graph.all_nodes()):
        # ONNX's inference stops at a contrib operator whose output has no type.
        _fill_in_contrib_types(model)
    errors = infer_model_shapes(model).errors
    faults = ((node, errors.get(node) or _check_reshape(node)) for node in model.graph.all_nodes())
    return {node: fault for node, fault in faults if fault}


def _fill_in_contrib_types(model: ir.Model) -> None:
    untyped = [value for node in model.graph.all_nodes() for value in node.outputs if value.type is None]
    fill_in_dtypes(model)
    for value in filter(_can_infer_type, untyped):
        value.type = None


def _check_reshape(node: ir.Node) -> str:
    """ONNX's inference takes a `Reshape`'s target on trust, and the graph would fail only when it runs."""
    if node.op_type != "Reshape" or node.domain or node.inputs[0] is None:
        return ""
    shapes = [value.shape for value in (node.inputs[0], node.outputs[0])]
    counts = [prod(shape.numpy()) for shape in shapes if shape is not None and shape.is_static()]
    if len(counts) < 2 or counts[0] == counts[1] or min(counts) < 0:
        return ""
    return f"its input has {counts[0]:,} elements, and the new shape {counts[1]:,}."


def _describe_fault(node: ir.Node, fault: str) -> str:
    inputs = " and ".join(f"{value.name!r} ({describe_value(value)})" for value in node.inputs if value is not None)
    return f"After this edit, {describe_node(node)} would not be valid on {inputs or 'no input'}: {fault} {_UNCHANGED}"


def describe_value(value: ir.Value) -> str:
    """Format a value's type and shape, such as `float32[batch, 4]`."""
    if not isinstance(value.type, ir.TensorType):
        return "of unknown type" if value.type is None else str(value.type)
    dims = dims_of(value)
    shape = "" if dims is None else f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"
    return f"{dtype_name(value.type.dtype)}{shape}"


def _settle_output(draft: Draft, value: ir.Value, declared: _Declaration, may_change_type: bool) -> Iterator[str]:
    """Keep the output's declaration if it still holds. Otherwise take the inferred one, or refuse."""
    before = ir.Value(name=value.name, type=declared.type, shape=declared.shape)
    is_main, is_export = value.graph is draft.graph, draft.bundle.spec.is_exported
    has_new_type = declared.type is not None and value.type != declared.type
    if not has_new_type and not _has_new_shape(draft, before, value):
        value.shape = value.shape if declared.shape is None else declared.shape
        return
    change = f"{value.name!r} from {describe_value(before)} to {describe_value(value)}"
    if has_new_type and (is_export or not is_main or not may_change_type):
        advice = " S.cast_ports changes an output's type." if is_main else ""
        raise Error(f"This edit would change the type of the output {change}. {_UNCHANGED}{advice}")
    if is_main and is_export:
        raise Error(
            f"This edit would change the output {change}, and the code that runs this model depends on it. "
            f"To edit it freely, apply S.cut(part={draft.part!r}) first, which leaves a plain graph."
        )
    if value.shape is None and isinstance(value.type, ir.TensorType):
        value.shape = declared.shape
    if is_main:
        yield f"This changes the output {change}."


def _has_new_shape(draft: Draft, before: ir.Value, after: ir.Value) -> bool:
    """Tell whether two shapes contradict each other. Two different formulas may still mean the same size."""
    old, new = dims_of(before), dims_of(after)
    if old is None or new is None:
        return False
    inputs = () if draft.bundle.spec.is_exported else draft.graph.inputs
    axes = {dim for value in inputs for dim in dims_of(value) or []}

    def is_known(dim: int | str | None) -> bool:
        return not is_unnamed_dim(dim) and (isinstance(dim, int) or dim in axes)

    return len(old) != len(new) or any(a != b and is_known(a) and is_known(b) for a, b in zip(old, new, strict=True))
