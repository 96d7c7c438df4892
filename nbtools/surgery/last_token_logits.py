from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft
from nbtools.surgery.head import Head, head_of
from nbtools.surgery.linear_nodes import LinearWriter

_TO_THE_END = 2**63 - 1
_KEPT = "kept_length"


@define(promise="interface")
def last_token_logits(draft: Draft, optional: bool = False) -> None:
    """Compute logits for the last position only.

    Generation reads one row of the logits, yet the graph projects every token of the prompt onto the whole vocabulary,
    which is the largest matrix product in a small model. This cuts the hidden state down to its last position before
    that product. The logits then have the shape (batch, 1, vocabulary), so pad prompts on the left.

    With `optional=True` the graph gets an input, `logits_to_keep`, whose default of 0 means all positions. Generation
    sets it to 1, and `run` still returns every row.
    """
    logits, switch = draft.port(Role.LOGITS), draft.port(Role.LOGITS_TO_KEEP)
    if logits is None:
        if done := draft.port(Role.LAST_LOGITS):
            draft.skip(done.producer(), "its logits are already cut to the last position")
        else:
            draft.skip(None, "it has no decoder's logits")
        return
    is_single = (dims_of(logits) or [])[1:2] == [1]
    if optional and (switch or is_single):
        draft.skip(logits.producer(), "it takes logits_to_keep already" if switch else "it has one position only")
        return
    if switch:
        _fix_at_one(draft, switch)
    elif not is_single:
        if isinstance(head := head_of(logits), str):
            draft.skip(logits.producer(), head)
            return
        _cut(draft, head, optional)
    if not optional:
        draft.ports[name_of(logits)] = Port(Role.LAST_LOGITS)
    draft.done()


def _cut(draft: Draft, head: Head, optional: bool) -> None:
    start = _switched_start(draft, head.product) if optional else draft.constant("last_token_starts", [-1])
    bounds = [start, draft.constant("last_token_ends", [_TO_THE_END]), draft.constant("last_token_axes", [1])]
    last = draft.add("Slice", [head.hidden, *bounds], beside=head.product).outputs[0]
    last.type, last.shape = head.hidden.type, head.hidden.shape
    rows, length = (dims_of(last) or [])[0], _KEPT if optional else 1
    merged = f"{rows}*{_KEPT}" if optional else rows
    for value in (last, *(output for node in head.nodes for output in node.outputs)):
        if (dims := dims_of(value)) and len(dims) > 1:
            value.shape = ir.Shape([rows, length, dims[2]] if len(dims) == 3 else [merged, dims[-1]])
    for node in head.nodes:
        for index in (index for index, value in enumerate(node.inputs) if value is head.hidden):
            node.replace_input_with(index, last)
        if node.op_type == "Reshape" and len(sizes := dims_of(node.outputs[0]) or []) == 3:
            node.replace_input_with(1, LinearWriter(draft).shape_like(last, int(sizes[2] or -1), node))


def _switched_start(draft: Draft, beside: ir.Node) -> ir.Value:
    """An initializer that is also an input is that input's default."""
    switch = draft.constant("logits_to_keep", np.zeros(1, np.int64))
    draft.graph.inputs.append(switch)
    draft.ports[name_of(switch)] = Port(Role.LOGITS_TO_KEEP)
    start = draft.add("Neg", [switch], beside=beside).outputs[0]
    start.type, start.shape = ir.TensorType(ir.DataType.INT64), ir.Shape([1])
    return start


def _fix_at_one(draft: Draft, switch: ir.Value) -> None:
    for negation in switch.consumers():
        draft.replace(negation.outputs[0], draft.constant("last_token_starts", [-1]))
    draft.graph.inputs.remove(switch)
    for value in (output for node in draft.graph for output in node.outputs):
        if _KEPT in (dims := dims_of(value) or []):
            value.shape = ir.Shape([1 if size == _KEPT else size for size in dims])
