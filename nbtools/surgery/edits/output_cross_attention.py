from __future__ import annotations

from typing import Any

import onnx_ir as ir

from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft

# What lies between the keys and the softmax where attention is spelled out.
_ON_THE_WAY = ("Transpose", "Reshape", "Mul", "Div", "MatMul", "Add", "Cast", "Max", "Identity")
_AFTER_SOFTMAX = 3
_FLOAT = ir.DataType.FLOAT


@define(promise="interface")
def output_cross_attention(draft: Draft) -> None:
    """Add each decoder layer's cross-attention weights as outputs, `cross_attentions.0` and so on.

    They say where in the source the decoder looked for each token, as (batch, heads, tokens, source length).
    Whisper's token timestamps are read from them. The weights then have to be written out in full, which costs time
    and memory, so an export leaves them out.
    """
    if done := draft.port(Role.CROSS_ATTENTION):
        draft.skip(done.producer(), "its cross-attention is an output already")
        return
    tokens = draft.port(Role.TOKENS)
    for layer, key in sorted(_cross_keys(draft).items()) if tokens else []:
        node = _attention_over(key)
        if tokens is None or node is None:
            draft.skip(next(iter(key.consumers()), None), "no Attention or Softmax follows from its keys")
            continue
        rows, heads, source_length, _ = dims_of(key) or []
        weights = _from_attention(draft, node) if node.op_type == "Attention" else _from_softmax(draft, node, key)
        if node.outputs[0].dtype not in (None, _FLOAT):
            weights = draft.add("Cast", [weights], beside=node, to=_FLOAT).outputs[0]
        weights.name, weights.type = f"cross_attentions.{layer}", ir.TensorType(_FLOAT)
        weights.shape = ir.Shape([rows, heads, (dims_of(tokens) or [])[1], source_length])
        draft.graph.outputs.append(weights)
        draft.ports[name_of(weights)] = Port(Role.CROSS_ATTENTION, layer)
        draft.done()
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it is no decoder with a cross-attention cache")


def _cross_keys(draft: Draft) -> dict[int, ir.Value]:
    """Where a key is both an input and an output, as in a merged decoder, attention reads the output."""
    ports = [(draft.ports.get(name_of(value)), value) for value in (*draft.graph.inputs, *draft.graph.outputs)]
    return {port.layer or 0: value for port, value in ports if port and (port.role, port.entry) == (Role.CROSS, "key")}


def _attention_over(key: ir.Value) -> ir.Node | None:
    reached = list(key.consumers())
    for node in reached:
        if node.op_type in ("Attention", "Softmax") and not node.domain:
            return node
        if node.op_type in _ON_THE_WAY:
            reached += [each for each in node.outputs[0].consumers() if each not in reached]
    return None


def _from_attention(draft: Draft, node: ir.Node) -> ir.Value:
    attributes: dict[str, Any] = {**node.attributes, "qk_matmul_output_mode": _AFTER_SOFTMAX}
    wider = draft.add("Attention", node.inputs, beside=node, outputs=4, **attributes)
    draft.replace(node.outputs[0], wider.outputs[0])
    wider.outputs[1].name = wider.outputs[2].name = ""
    return wider.outputs[3]


def _from_softmax(draft: Draft, node: ir.Node, key: ir.Value) -> ir.Value:
    """Some models fold the heads into the batch, so the weights get their first two axes from the keys."""
    weights = node.outputs[0]
    sizes = [draft.add("Shape", [key], beside=node, end=2), draft.add("Shape", [weights], beside=node, start=-2)]
    shape = draft.add("Concat", [size.outputs[0] for size in sizes], beside=node, axis=0)
    return draft.add("Reshape", [weights, shape.outputs[0]], beside=node).outputs[0]
