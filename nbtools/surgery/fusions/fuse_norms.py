"""The `fuse_norms` surgery."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from nbtools.base.imports import preload
from nbtools.graph.provenance import ABSORBED, module_of
from nbtools.graph.values import dims_of, is_unnamed_dim
from nbtools.surgery.definition import define
from nbtools.surgery.draft import MICROSOFT, Draft
from nbtools.surgery.shaping import fill_in_shapes

FIRST_NORM_OPSETS = {"LayerNormalization": 17, "RMSNormalization": 23}

_SKIP_NORMS = {
    "LayerNormalization": "SkipLayerNormalization",
    "RMSNormalization": "SkipSimplifiedLayerNormalization",
    "SimplifiedLayerNormalization": "SkipSimplifiedLayerNormalization",
}
_DEFAULT_EPSILON = 1e-5
_NO_ADD = "no residual add of its own comes right before it"


@define
def fuse_norms(draft: Draft) -> None:
    """Turn each norm, with the residual add before it, into one ONNX Runtime kernel.

    A block adds its result to the residual stream and then normalises the sum. `SkipLayerNormalization` (or, for an
    RMS norm, `SkipSimplifiedLayerNormalization`) does both while the numbers are still in the processor's cache, and
    also outputs the sum. A norm that is spelled out in arithmetic, as below opset 23, is first fused into one node.
    With no add before it, it stays as it is if the opset has no operator for it: below 17, or 23 for an RMS norm.
    """
    for node in draft.nodes(*_SKIP_NORMS.values()):
        draft.skip(node, f"it is already a {node.op_type}")
    fill_in_shapes(draft)
    single_nodes = set(draft.nodes(*_SKIP_NORMS))
    _fuse_decomposed_norms(draft)
    for norm in draft.nodes(*_SKIP_NORMS):
        reason = _explain_unfusable(norm)
        if reason is None:
            _fuse_with_residual(draft, norm)
            draft.done()
        elif norm in single_nodes:
            draft.skip(norm, reason)
        elif reason == _NO_ADD:
            draft.done()
        else:
            draft.skip(norm, f"it is now one node, but stays apart from its add: {reason}")
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no layer norm or RMS norm in a form that this surgery knows")


def _fuse_decomposed_norms(draft: Draft) -> None:
    """Turn each norm that is spelled out in arithmetic into one node."""
    if not (modules := {module_of(node) for node in draft.nodes("ReduceMean")}):
        return
    # A norm casts to float32 and back, which the TorchScript exporter records even in a float32 model.
    for cast in draft.nodes("Cast"):
        source, result = cast.inputs[0], cast.outputs[0]
        is_no_op = source is not None and source.dtype == cast.attributes.get_int("to") and not result.is_graph_output()
        if source and is_no_op and module_of(cast) in modules and source.dtype == ir.DataType.FLOAT:
            draft.replace(result, source)
            (cast.graph or draft.graph).remove(cast, safe=True)
    # onnxscript is slow to import, and most graphs do not need it here.
    preload("nbtools.surgery.fusions.norm_rules")
    from nbtools.surgery.fusions.norm_rules import apply_norm_rules

    taken = {_find_residual_add(norm.inputs[0], norm) for norm in draft.nodes(*_SKIP_NORMS)}
    reasons: dict[ir.Node, str] = {}

    def will_join_add(last: ir.Node, x: ir.Value, scale: ir.Value) -> bool:
        add = _find_residual_add(x, last)
        if reason := _explain_unfusable_operands(None if add in taken else add, x, [scale], -1):
            reasons[last] = f"opset {draft.opset} has no operator for this norm alone, and {reason}"
            return False
        taken.add(add)
        return True

    guards = {op_type: will_join_add if draft.opset < first else None for op_type, first in FIRST_NORM_OPSETS.items()}
    apply_norm_rules(draft.model, guards)
    for node, reason in reasons.items():
        draft.skip(node, reason)


def _find_residual_add(x: ir.Value | None, norm: ir.Node) -> ir.Node | None:
    """Find the `Add` that gives `norm` its `x`. A reshape that keeps the last axis may lie between them, as in OPT."""
    node = x.producer() if x else None
    if x and node and node.op_type == "Reshape" and (source := node.inputs[0]):
        width = (dims_of(x) or [None])[-1]
        node = source.producer() if isinstance(width, int) and (dims_of(source) or [None])[-1] == width else None
    return node if node and node.op_type == "Add" and node.graph is norm.graph else None


def _explain_unfusable(norm: ir.Node) -> str | None:
    """Return the reason why `norm` cannot be fused with the add before it, if there is one."""
    x, *parameters = norm.inputs
    reason = _explain_unfusable_operands(
        _find_residual_add(x, norm), x, parameters, norm.attributes.get_int("axis", -1)
    )
    if reason is None and any(output.uses() or output.is_graph_output() for output in norm.outputs[1:]):
        return "its mean or variance is used elsewhere"
    return reason


def _explain_unfusable_operands(
    add: ir.Node | None, x: ir.Value | None, parameters: Sequence[ir.Value | None], axis: int
) -> str | None:
    if x is None or (scale := parameters[0]) is None or add is None:
        return _NO_ADD
    shape, other = (dims_of(value) for value in add.inputs if value)
    if shape is None or other is None or any(map(is_unnamed_dim, shape + other)):
        return "the shapes around its add are not known"
    if other != shape:
        return "the add before it may broadcast, so it is no residual"
    if len(shape) not in (2, 3) or axis not in (-1, len(dims_of(x) or []) - 1):
        return "the kernel takes only two or three axes, normalised over the last"
    if any(value and dims_of(value) != shape[-1:] for value in parameters):
        return "the kernel needs a scale and bias with one number for each channel"
    if x.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or scale.dtype != x.dtype:
        return "the kernel needs float32 or float16 throughout"
    return None


def _fuse_with_residual(draft: Draft, norm: ir.Node) -> None:
    x, add = norm.inputs[0], _find_residual_add(norm.inputs[0], norm)
    assert x is not None and add is not None
    total = add.outputs[0]
    sum_is_used = any(len(value.uses()) > 1 or value.is_graph_output() for value in (total, x))
    fused = draft.add(
        _SKIP_NORMS[norm.op_type],
        [*add.inputs, *norm.inputs[1:]],
        beside=norm,
        domain=MICROSOFT,
        outputs=4 if sum_is_used else 1,
        epsilon=norm.attributes.get_float("epsilon", _DEFAULT_EPSILON),
    )
    fused.metadata_props[ABSORBED] = module_of(add)
    result = fused.outputs[0]
    if x is not total and (reshape := x.producer()):
        result.type, result.shape = total.type, total.shape
        attributes: dict[str, Any] = dict(reshape.attributes)
        result = draft.builder.op("Reshape", result, reshape.inputs[1], at=norm, **attributes)
    draft.replace(norm.outputs[0], result)
    if sum_is_used:
        draft.replace(total, fused.outputs[3])
        # The mean and the variance are optional outputs, which an empty name leaves out.
        fused.outputs[1].name = fused.outputs[2].name = ""
