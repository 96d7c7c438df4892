"""The `last_token_logits` surgery, which slices the hidden state before the LM head projects it onto the vocabulary."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.graph.analysis.attention import PRODUCTS, find_products_before
from nbtools.graph.analysis.generation_nodes import LAST_REAL_TOKEN, find_last_token_gather
from nbtools.graph.values import constant_of, dims_of, name_of
from nbtools.surgery.builder import INT64, annotate_value
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft
from nbtools.surgery.linear_nodes import LinearWriter
from nbtools.surgery.perform import BundleEditor

# A bias, a scale or a soft cap; the reshapes around a `Gemm`; and what a quantizer puts around a product.
_PER_POSITION = ("Add", "Sub", "Mul", "Div", "Tanh", "Cast", "Identity", "Reshape", "Slice", "DynamicQuantizeLinear")
_NO_HEAD = "its logits do not come straight from a matrix product with a weight"
_TO_THE_END = 2**63 - 1
_KEPT_AXIS = "kept_length"


@dataclass(frozen=True)
class _LMHead:
    """The projection onto the vocabulary, with the nodes around it."""

    hidden: ir.Value
    """The hidden state that is projected, as (batch, length, width)."""
    product: ir.Node
    nodes: list[ir.Node]
    """All nodes between `hidden` and the logits. Each treats the positions independently."""


def _find_lm_head(logits: ir.Value) -> _LMHead | str:
    """Return the head that computes `logits`, or the reason why it cannot be isolated."""
    product = next(iter(find_products_before(logits)), None)
    hidden = None if product is None else _find_hidden_state(product)
    last = logits.producer()
    if product is None or hidden is None or last is None:
        return _NO_HEAD
    nodes = [last]
    for node in nodes:
        if not _is_per_position(node, product):
            return _NO_HEAD
        for value in node.inputs[:1] if node.op_type == "Reshape" else node.inputs:
            if value is None or value is hidden or _is_weight(value):
                continue
            if (producer := value.producer()) is None:
                return _NO_HEAD
            if producer not in nodes:
                nodes.append(producer)
    inner = [value for node in nodes for value in node.outputs]
    if any(set(value.consumers()) - set(nodes) or (value.is_graph_output() and value is not logits) for value in inner):
        return "another output needs its projection at every position"
    return _LMHead(hidden, product, nodes)


def _find_hidden_state(product: ir.Node) -> ir.Value | None:
    value = product.inputs[0]
    while value and (producer := value.producer()):
        if len(dims_of(value) or []) == 3 and producer.op_type != "DynamicQuantizeLinear":
            return value
        value = producer.inputs[0] if producer.op_type in ("Reshape", "Cast", "DynamicQuantizeLinear") else None
    return None


def _is_per_position(node: ir.Node, product: ir.Node) -> bool:
    if node.op_type == "Slice":
        axes = constant_of(node.inputs[3]) if len(node.inputs) > 3 else None
        return axes is not None and axes.numpy().tolist() == [-1]
    return node is product if node.op_type in PRODUCTS else node.op_type in _PER_POSITION


def _is_weight(value: ir.Value) -> bool:
    """Test whether `value` is a weight, possibly transposed, cast, reshaped or dequantized."""
    producer = value.producer()
    if producer is None or producer.op_type not in ("Transpose", "Cast", "DequantizeLinear", "Reshape"):
        return constant_of(value) is not None
    return all(each is None or _is_weight(each) for each in producer.inputs)


@define(promise="interface")
def last_token_logits(draft: Draft, optional: bool = False) -> None:
    """Compute logits for each row's last token only.

    Generation reads one row of the logits, yet the graph projects every token of the prompt onto the whole vocabulary,
    which is the largest matrix product in a small model. This cuts the hidden state down to one position before
    that product: each row's last token that the attention mask keeps, whichever side is padded. The logits then have
    the shape (batch, 1, vocabulary).

    Args:
        optional: Let the caller choose, through a new input `logits_to_keep`. It counts positions from the end as in
            transformers, padding included, and 0 means all. `run` feeds 0, and generation feeds 1.
    """
    logits, logits_to_keep = draft.port(Role.LOGITS), draft.port(Role.LOGITS_TO_KEEP)
    if logits is None:
        if done := draft.port(Role.LAST_LOGITS):
            draft.skip(done.producer(), "its logits are already cut to the last position")
        else:
            draft.skip(None, "it has no decoder's logits")
        return
    has_one_position = (dims_of(logits) or [])[1:2] == [1]
    if optional and (logits_to_keep or has_one_position):
        reason = "it takes logits_to_keep already" if logits_to_keep else "it has one position only"
        draft.skip(logits.producer(), reason)
        return
    if logits_to_keep:
        _remove_logits_to_keep_input(draft, logits_to_keep)
    elif not has_one_position:
        if isinstance(head := _find_lm_head(logits), str):
            draft.skip(logits.producer(), head)
            return
        _slice_before_head(draft, head, optional)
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
            draft.replace(gather.outputs[0], _slice_from(draft, gather.inputs[0], _add_last_index(draft), gather))
    return editor.bundle


def _add_last_index(draft: Draft) -> ir.Value:
    return draft.constant("last_token_starts", [-1])


def _slice_from(draft: Draft, value: ir.Value, start: ir.Value, beside: ir.Node) -> ir.Value:
    """Compute `value[:, start:]`."""
    bounds = [start, draft.constant("last_token_ends", [_TO_THE_END]), draft.constant("last_token_axes", [1])]
    return draft.builder.op("Slice", value, *bounds, at=beside)


def _take_last_token(draft: Draft, hidden: ir.Value, beside: ir.Node) -> ir.Value:
    """Gather each row of `hidden` at its last unmasked position."""
    tokens, mask = draft.port(Role.TOKENS), draft.port(Role.MASK)
    if tokens is None or mask is None:
        return _slice_from(draft, hidden, _add_last_index(draft), beside)
    rows, length = (dims_of(tokens) or [None, None])[:2]
    op = partial(draft.builder.op, at=beside)
    int32 = ir.DataType.INT32
    count = annotate_value(op("Shape", tokens, start=1, end=2), INT64, [1])
    # The mask also covers the KV cache, and the hidden state only the new tokens.
    start = annotate_value(op("Neg", count), INT64, [1])
    new_mask = annotate_value(_slice_from(draft, mask, start, beside), mask.dtype, [rows, length])
    new_mask = annotate_value(op("Cast", new_mask, to=int32), int32, [rows, length])
    # The running count first reaches its maximum at the last real token.
    seen = annotate_value(op("CumSum", new_mask, draft.constant("last_token_axis", np.int64(1))), int32, [rows, length])
    index = annotate_value(op("ArgMax", seen, axis=1), INT64, [rows, 1])
    index = annotate_value(op("Unsqueeze", index, draft.constant("last_token_axes", [1])), INT64, [rows, 1, 1])
    gather = draft.add("GatherND", [hidden, index], beside=beside, batch_dims=1)
    gather.metadata_props[LAST_REAL_TOKEN] = "1"
    return gather.outputs[0]


def _slice_before_head(draft: Draft, head: _LMHead, optional: bool) -> None:
    """Feed the head only the kept positions, and update the shapes inside it."""
    if optional:
        last = _slice_from(draft, head.hidden, _add_logits_to_keep_input(draft, head.product), head.product)
    else:
        last = _take_last_token(draft, head.hidden, head.product)
    last.type, last.shape = head.hidden.type, head.hidden.shape
    rows = (dims_of(last) or [])[0]
    length = _KEPT_AXIS if optional else 1
    merged = f"{rows}*{_KEPT_AXIS}" if optional else rows
    for value in (last, *(output for node in head.nodes for output in node.outputs)):
        if (dims := dims_of(value)) and len(dims) > 1:
            value.shape = ir.Shape([rows, length, dims[2]] if len(dims) == 3 else [merged, dims[-1]])
    for node in head.nodes:
        for index in (index for index, value in enumerate(node.inputs) if value is head.hidden):
            node.replace_input_with(index, last)
        if node.op_type == "Reshape" and len(sizes := dims_of(node.outputs[0]) or []) == 3:
            node.replace_input_with(1, LinearWriter(draft).shape_like(last, int(sizes[2] or -1), node))


def _add_logits_to_keep_input(draft: Draft, beside: ir.Node) -> ir.Value:
    """Add the input `logits_to_keep`, and return the start of the slice that it selects."""
    # It has no default: ONNX Runtime would warn of one on loading, hide the input, and refuse to bind it.
    logits_to_keep = ir.val(draft.builder.fresh("logits_to_keep"), INT64, [1])
    draft.graph.inputs.append(logits_to_keep)
    draft.ports[name_of(logits_to_keep)] = Port(Role.LOGITS_TO_KEEP)
    return annotate_value(draft.builder.op("Neg", logits_to_keep, at=beside), INT64, [1])


def _remove_logits_to_keep_input(draft: Draft, logits_to_keep: ir.Value) -> None:
    """Replace the optional slice with the last real token of each row."""
    for negation in logits_to_keep.consumers():
        for sliced in negation.outputs[0].consumers():
            assert sliced.inputs[0] is not None
            draft.replace(sliced.outputs[0], _take_last_token(draft, sliced.inputs[0], sliced))
    logits_to_keep.replace_all_uses_with(_add_last_index(draft))
    draft.graph.inputs.remove(logits_to_keep)
    for value in (output for node in draft.graph for output in node.outputs):
        if _KEPT_AXIS in (dims := dims_of(value) or []):
            value.shape = ir.Shape([1 if size == _KEPT_AXIS else size for size in dims])
