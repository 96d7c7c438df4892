"""Fuse the short causal convolution in front of a recurrence. A `Conv` pays a matrix product for every channel."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.graph.values import dims_of, get_only_consumer, scalar_of
from nbtools.surgery.draft import MICROSOFT, Draft


def fuse_causal_convolutions(draft: Draft) -> None:
    """Replace each depthwise `Conv` that is padded and then cut back to its input's length with one kernel.

    The kernel gets the state and the new tokens together, as the `Conv` does. Its own state input is one position
    shorter than transformers' state, and so stays unused.
    """
    for conv in draft.nodes("Conv"):
        if cut := _match_causal_cut(conv):
            kernel = draft.add("CausalConvWithState", conv.inputs, beside=conv, domain=MICROSOFT, outputs=2)
            draft.replace(cut.outputs[0], kernel.outputs[0])
            draft.done()


def _match_causal_cut(conv: ir.Node) -> ir.Node | None:
    """Return the `Slice` that keeps only those of the results that see no later position."""
    states, weight = conv.inputs[:2]
    cut = get_only_consumer(conv.outputs[0])
    if conv.domain or not states or not weight or not cut or cut.op_type != "Slice" or len(cut.inputs) < 4:
        return None
    match dims_of(weight):
        case [int(channels), 1, int(size)] if size > 1 and states.dtype == ir.DataType.FLOAT:
            attributes = conv.attributes
            is_plain = all(list(attributes.get_ints(name, [1])) == [1] for name in ("strides", "dilations"))
            is_depthwise = attributes.get_int("group", 1) == channels == (dims_of(states) or [0, 0])[1]
            is_padded = attributes.get_ints("pads", [0])[0] == size - 1
            start, _, axis, *step = map(scalar_of, cut.inputs[1:])
            keeps_the_first = start == 0 and axis in (2, -1) and step in ([], [1])
            has_its_length = None not in (dims := dims_of(states) or [None]) and dims_of(cut.outputs[0]) == dims
            return cut if is_plain and is_depthwise and is_padded and keeps_the_first and has_its_length else None
    return None
