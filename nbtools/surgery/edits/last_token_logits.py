"""The end of a decoder: the projection onto the vocabulary, and what is done to its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.graph.analysis.attention import PRODUCTS, products_before
from nbtools.graph.analysis.last_token import LAST_REAL_TOKEN, find_last_token_gather
from nbtools.graph.values import constant_of, dims_of, name_of
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft
from nbtools.surgery.linear_nodes import LinearWriter
from nbtools.surgery.perform import BundleEditor

# A bias, a scale or a soft cap; the reshapes around a `Gemm`; and what a quantizer puts around a product.
_PER_POSITION = ("Add", "Sub", "Mul", "Div", "Tanh", "Cast", "Identity", "Reshape", "Slice", "DynamicQuantizeLinear")
_NO_HEAD = "its logits do not come straight from a matrix product with a weight"


@dataclass(frozen=True)
class Head:
    hidden: ir.Value
    """What is projected, as (batch, length, width)."""
    product: ir.Node
    nodes: list[ir.Node]
    """All that lie between `hidden` and the logits. Each treats every position alone."""


def head_of(logits: ir.Value) -> Head | str:
    """The head that gives `logits`, or why there is none."""
    product = next(iter(products_before(logits)), None)
    hidden, last = None if product is None else _projected_by(product), logits.producer()
    if product is None or hidden is None or last is None:
        return _NO_HEAD
    nodes = [last]
    for node in nodes:
        if not _is_per_position(node, product):
            return _NO_HEAD
        for value in node.inputs[:1] if node.op_type == "Reshape" else node.inputs:
            if value is None or value is hidden or _is_fixed(value):
                continue
            if (maker := value.producer()) is None:
                return _NO_HEAD
            nodes += [maker] * (maker not in nodes)
    inner = [value for node in nodes for value in node.outputs]
    if any(set(value.consumers()) - set(nodes) or (value.is_graph_output() and value is not logits) for value in inner):
        return "another output needs its projection at every position"
    return Head(hidden, product, nodes)


def _projected_by(product: ir.Node) -> ir.Value | None:
    value = product.inputs[0]
    while value and (maker := value.producer()):
        if len(dims_of(value) or []) == 3 and maker.op_type != "DynamicQuantizeLinear":
            return value
        value = maker.inputs[0] if maker.op_type in ("Reshape", "Cast", "DynamicQuantizeLinear") else None
    return None


def _is_per_position(node: ir.Node, product: ir.Node) -> bool:
    if node.op_type == "Slice":
        axes = constant_of(node.inputs[3]) if len(node.inputs) > 3 else None
        return axes is not None and axes.numpy().tolist() == [-1]
    return node is product if node.op_type in PRODUCTS else node.op_type in _PER_POSITION


def _is_fixed(value: ir.Value) -> bool:
    """A weight, also after it has been transposed, cast or dequantized."""
    maker = value.producer()
    if maker is None or maker.op_type not in ("Transpose", "Cast", "DequantizeLinear", "Reshape"):
        return constant_of(value) is not None
    return all(each is None or _is_fixed(each) for each in maker.inputs)


_TO_THE_END = 2**63 - 1
_KEPT = "kept_length"


@define(promise="interface")
def last_token_logits(draft: Draft, optional: bool = False) -> None:
    """Compute logits for each row's last token only.

    Generation reads one row of the logits, yet the graph projects every token of the prompt onto the whole vocabulary,
    which is the largest matrix product in a small model. This cuts the hidden state down to one position before
    that product: each row's last token that the attention mask keeps, whichever side is padded. The logits then have
    the shape (batch, 1, vocabulary).

    With `optional=True` the graph gets an input, `logits_to_keep`, which counts positions from the end as in
    transformers, padding included. Its default of 0 means all. Generation sets it to 1, and `run` returns every row.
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


def cut_to_last_position(bundle: Bundle) -> Bundle:
    """Compute only the logits that a search reads: as in transformers, the last position's, even if it is padding."""
    surgery = last_token_logits()
    editor = BundleEditor(surgery, bundle)
    editor.require(surgery)
    if find_last_token_gather(editor.bundle[bundle.decoder].graph):
        with editor.editing(bundle.decoder) as draft:
            gather = find_last_token_gather(draft.graph)
            assert gather is not None and gather.inputs[0] is not None
            draft.replace(gather.outputs[0], _slice_from(draft, gather.inputs[0], _minus_one(draft), gather))
    return editor.bundle


def _minus_one(draft: Draft) -> ir.Value:
    return draft.constant("last_token_starts", [-1])


def _slice_from(draft: Draft, value: ir.Value, start: ir.Value, beside: ir.Node) -> ir.Value:
    bounds = [start, draft.constant("last_token_ends", [_TO_THE_END]), draft.constant("last_token_axes", [1])]
    return draft.add("Slice", [value, *bounds], beside=beside).outputs[0]


def _take_last_token(draft: Draft, hidden: ir.Value, beside: ir.Node) -> ir.Value:
    """Each row of `hidden` at its last unmasked position."""
    tokens, mask = draft.port(Role.TOKENS), draft.port(Role.MASK)
    if tokens is None or mask is None:
        return _slice_from(draft, hidden, _minus_one(draft), beside)
    rows, length = (dims_of(tokens) or [None, None])[:2]

    def typed(value: ir.Value, dtype: ir.DataType | None, *dims: int | str | None) -> ir.Value:
        value.type, value.shape = None if dtype is None else ir.TensorType(dtype), ir.Shape(dims)
        return value

    def add(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return draft.add(op_type, inputs, beside=beside, **attributes).outputs[0]

    int32, int64 = ir.DataType.INT32, ir.DataType.INT64
    count = typed(add("Shape", tokens, start=1, end=2), int64, 1)
    # The mask also covers the KV cache, and the hidden state only the new tokens.
    own = typed(_slice_from(draft, mask, typed(add("Neg", count), int64, 1), beside), mask.dtype, rows, length)
    own = typed(add("Cast", own, to=int32), int32, rows, length)
    # The running count first reaches its maximum at the last real token.
    seen = typed(add("CumSum", own, draft.constant("last_token_axis", np.int64(1))), int32, rows, length)
    index = typed(add("ArgMax", seen, axis=1), int64, rows, 1)
    index = typed(add("Unsqueeze", index, draft.constant("last_token_axes", [1])), int64, rows, 1, 1)
    gather = draft.add("GatherND", [hidden, index], beside=beside, batch_dims=1)
    gather.metadata_props[LAST_REAL_TOKEN] = "1"
    return gather.outputs[0]


def _cut(draft: Draft, head: Head, optional: bool) -> None:
    if optional:
        last = _slice_from(draft, head.hidden, _switched_start(draft, head.product), head.product)
    else:
        last = _take_last_token(draft, head.hidden, head.product)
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
        for cut in negation.outputs[0].consumers():
            assert cut.inputs[0] is not None
            draft.replace(cut.outputs[0], _take_last_token(draft, cut.inputs[0], cut))
    draft.graph.inputs.remove(switch)
    for value in (output for node in draft.graph for output in node.outputs):
        if _KEPT in (dims := dims_of(value) or []):
            value.shape = ir.Shape([1 if size == _KEPT else size for size in dims])
