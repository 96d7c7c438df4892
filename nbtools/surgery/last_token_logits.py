from __future__ import annotations

import onnx_ir as ir

from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import constant_of, dims_of, name_of
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft

# What models do to their logits after the projection: a bias, a scale, a soft cap.
_PER_POSITION = ("Add", "Mul", "Div", "Tanh", "Cast", "Identity")
_TO_THE_END = 2**63 - 1


@define(promise="interface")
def last_token_logits(draft: Draft) -> None:
    """Compute logits for the last position only.

    Generation reads one row of the logits, yet the graph projects every token of the prompt onto the whole vocabulary,
    which is the largest matrix product in a small model. This cuts the hidden state down to its last position before
    that product. The logits then have the shape (batch, 1, vocabulary), so pad prompts on the left.
    """
    logits = draft.port(Role.LOGITS)
    if logits is None:
        if done := draft.port(Role.LAST_LOGITS):
            draft.skip(done.producer(), "its logits are already cut to the last position")
        else:
            draft.skip(None, "it has no decoder's logits")
        return
    head = _head(logits)
    if head is None:
        draft.skip(logits.producer(), "its logits do not come straight from a matrix product with a weight")
        return
    hidden = head[0].inputs[0]
    assert hidden is not None
    bounds = {"starts": -1, "ends": _TO_THE_END, "axes": 1}
    operands = [draft.constant(f"last_token_{name}", [bound]) for name, bound in bounds.items()]
    last = draft.add("Slice", [hidden, *operands], beside=head[0]).outputs[0]
    last.type, last.shape = hidden.type, hidden.shape
    head[0].replace_input_with(0, last)
    for value in (last, *(node.outputs[0] for node in head)):
        if dims := dims_of(value):
            value.shape = ir.Shape([dims[0], 1, *dims[2:]])
    draft.ports[name_of(logits)] = Port(Role.LAST_LOGITS)
    draft.done()


def _head(logits: ir.Value) -> list[ir.Node] | None:
    """The projection onto the vocabulary and the nodes after it, if each treats every position alone."""
    nodes: list[ir.Node] = []
    value = logits
    while (node := value.producer()) and len(value.uses()) + value.is_graph_output() == 1:
        nodes.insert(0, node)
        varying = [each for each in node.inputs if each and not _is_weight(each)]
        if len(varying) != 1 or len(dims_of(varying[0]) or []) != 3:
            return None
        if node.op_type == "MatMul" and node.inputs[0] is varying[0]:
            return nodes
        if node.op_type not in _PER_POSITION:
            return None
        value = varying[0]
    return None


def _is_weight(value: ir.Value) -> bool:
    maker = value.producer()
    is_transposed = maker is not None and maker.op_type == "Transpose"
    return constant_of(maker.inputs[0] if maker and is_transposed else value) is not None
