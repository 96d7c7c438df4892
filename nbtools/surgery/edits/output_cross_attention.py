"""The `output_cross_attention` surgery."""

from __future__ import annotations

from functools import partial
from typing import Any

import onnx_ir as ir

from nbtools.bundle.roles import Port, Role
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.builder import FLOAT, annotate_value
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft

# The operators between the keys and the softmax of an unfused attention.
_KEYS_TO_SOFTMAX = ("Transpose", "Reshape", "Mul", "Div", "MatMul", "Add", "Cast", "Max", "Identity")
# The `qk_matmul_output_mode` in which `Attention` outputs its weights.
_AFTER_SOFTMAX = 3


@define(promise="interface")
def output_cross_attention(draft: Draft) -> None:
    """Add each decoder layer's cross-attention weights as outputs, `cross_attentions.0` and so on.

    They say which encoder positions the decoder attended to for each token, as (batch, heads, tokens, encoder length).
    A speech recognition model's token timestamps are computed from them. The weights then have to be written out in
    full, which costs time and memory, so an export leaves them out.
    """
    if done := draft.port(Role.CROSS_ATTENTION):
        draft.skip(done.producer(), "its cross-attention is an output already")
        return
    tokens = draft.port(Role.TOKENS)
    for layer, key in sorted(_find_cross_keys(draft).items()) if tokens else []:
        node = _find_attention(key)
        if tokens is None or node is None:
            draft.skip(next(iter(key.consumers()), None), "no Attention or Softmax follows from its keys")
            continue
        rows, heads, encoder_length, _ = dims_of(key) or []
        weights = _output_weights(draft, node) if node.op_type == "Attention" else _reshape_weights(draft, node, key)
        if node.outputs[0].dtype not in (None, FLOAT):
            weights = draft.builder.op("Cast", weights, at=node, to=FLOAT)
        weights.name = f"cross_attentions.{layer}"
        annotate_value(weights, FLOAT, [rows, heads, (dims_of(tokens) or [])[1], encoder_length])
        draft.graph.outputs.append(weights)
        draft.ports[name_of(weights)] = Port(Role.CROSS_ATTENTION, layer)
        draft.done()
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it is no decoder with a cross-attention cache")


def _find_cross_keys(draft: Draft) -> dict[int, ir.Value]:
    """Map each layer to its cross-attention keys. A merged decoder has them twice, and attention reads the output."""
    ports = [(draft.ports.get(name_of(value)), value) for value in (*draft.graph.inputs, *draft.graph.outputs)]
    return {port.layer or 0: value for port, value in ports if port and (port.role, port.entry) == (Role.CROSS, "key")}


def _find_attention(key: ir.Value) -> ir.Node | None:
    """Find the `Attention` or `Softmax` that `key` leads to."""
    reached = list(key.consumers())
    for node in reached:
        if node.op_type in ("Attention", "Softmax") and not node.domain:
            return node
        if node.op_type in _KEYS_TO_SOFTMAX:
            reached += [each for each in node.outputs[0].consumers() if each not in reached]
    return None


def _output_weights(draft: Draft, node: ir.Node) -> ir.Value:
    """Replace an `Attention` with one that also outputs its weights, and return those."""
    attributes: dict[str, Any] = {**node.attributes, "qk_matmul_output_mode": _AFTER_SOFTMAX}
    wider = draft.add("Attention", node.inputs, beside=node, outputs=4, **attributes)
    draft.replace(node.outputs[0], wider.outputs[0])
    wider.outputs[1].name = wider.outputs[2].name = ""
    return wider.outputs[3]


def _reshape_weights(draft: Draft, node: ir.Node, key: ir.Value) -> ir.Value:
    """Give a softmax's output the batch and head axes of the keys, since some models fold the two into one."""
    weights = node.outputs[0]
    op = partial(draft.builder.op, at=node)
    return op("Reshape", weights, op("Concat", op("Shape", key, end=2), op("Shape", weights, start=-2), axis=0))
