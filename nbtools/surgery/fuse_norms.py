from __future__ import annotations

import onnx_ir as ir

from nbtools.graph.values import dims_of
from nbtools.surgery.definition import define
from nbtools.surgery.draft import MICROSOFT, Draft

_WITH_RESIDUAL = {
    "LayerNormalization": "SkipLayerNormalization",
    "RMSNormalization": "SkipSimplifiedLayerNormalization",
    "SimplifiedLayerNormalization": "SkipSimplifiedLayerNormalization",
}
_DEFAULT_EPSILON = 1e-5


@define
def fuse_norms(draft: Draft) -> None:
    """Turn each norm, with the residual add before it, into one ONNX Runtime kernel.

    A block adds its result to the residual stream and then normalises the sum. `SkipLayerNormalization` (or, for an
    RMS norm, `SkipSimplifiedLayerNormalization`) does both while the numbers are still in the processor's cache, and
    also hands on the sum. A norm that is spelled out in arithmetic, as below opset 23, is first gathered into a node.
    """
    for node in draft.nodes(*_WITH_RESIDUAL.values()):
        draft.skip(node, f"it is already a {node.op_type}")
    present = set(draft.nodes(*_WITH_RESIDUAL))
    _gather_spelled_out(draft)
    for norm in draft.nodes(*_WITH_RESIDUAL):
        obstacle = _obstacle(norm)
        if obstacle is None:
            _fuse_with_residual(draft, norm)
        if obstacle and norm in present:
            draft.skip(norm, obstacle)
        else:
            draft.done()
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no layer norm or RMS norm in a form that this surgery knows")


def _gather_spelled_out(draft: Draft) -> None:
    if not list(draft.nodes("ReduceMean")):
        return
    # onnxscript takes seconds to import, and most graphs do not need it here.
    from nbtools.surgery.norm_rules import gather_norms

    gather_norms(draft.model)


def _obstacle(norm: ir.Node) -> str | None:
    total, scale = norm.inputs[:2]
    add = total.producer() if total else None
    if total is None or scale is None or add is None or add.op_type != "Add" or add.graph is not norm.graph:
        return "no residual add of its own comes right before it"
    shape, *operands = (dims_of(value) for value in (total, *add.inputs) if value)
    if shape is None or None in shape or any(operand is None or None in operand for operand in operands):
        return "the shapes around its add are not known"
    if any(operand != shape for operand in operands):
        return "the add before it broadcasts, so it is no residual"
    if len(shape) not in (2, 3) or norm.attributes.get_int("axis", -1) not in (-1, len(shape) - 1):
        return "the kernel takes only two or three axes, normalised over the last"
    if any(value and len(dims_of(value) or []) != 1 for value in norm.inputs[1:]):
        return "the kernel needs a scale and bias with one axis"
    if total.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or scale.dtype != total.dtype:
        return "the kernel needs float32 or float16 throughout"
    if any(output.uses() or output.is_graph_output() for output in norm.outputs[1:]):
        return "its mean or variance is used elsewhere"
    return None


def _fuse_with_residual(draft: Draft, norm: ir.Node) -> None:
    total = norm.inputs[0]
    add = total.producer() if total else None
    assert total is not None and add is not None
    sum_is_used = len(total.uses()) > 1 or total.is_graph_output()
    fused = draft.add(
        _WITH_RESIDUAL[norm.op_type],
        [*add.inputs, *norm.inputs[1:]],
        beside=norm,
        domain=MICROSOFT,
        outputs=4 if sum_is_used else 1,
        epsilon=norm.attributes.get_float("epsilon", _DEFAULT_EPSILON),
    )
    draft.replace(norm.outputs[0], fused.outputs[0])
    if sum_is_used:
        draft.replace(total, fused.outputs[3])
        # The mean and the variance are optional outputs, which an empty name leaves out.
        fused.outputs[1].name = fused.outputs[2].name = ""
