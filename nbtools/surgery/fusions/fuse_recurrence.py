"""The `fuse_recurrence` surgery."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.graph.analysis.recurrence import Rule, decays_by_channel, get_rule
from nbtools.graph.values import dims_of
from nbtools.surgery.builder import annotate_value
from nbtools.surgery.definition import define
from nbtools.surgery.draft import MICROSOFT, Draft
from nbtools.surgery.fusions.causal_convolution import fuse_causal_convolutions


@define
def fuse_recurrence(draft: Draft) -> None:
    """Replace the `Scan` of each Mamba-2 or Gated DeltaNet layer with ONNX Runtime's `LinearAttention`.

    A `Scan` runs a dozen small nodes for every token, and each of them copies the whole state. The kernel updates the
    state in one pass. The first Mamba's scan stays, since its decay differs for every element of the state.

    The convolution of such a layer becomes `CausalConvWithState`, which is several times faster in a decode step.
    """
    fuse_causal_convolutions(draft)
    for scan in draft.nodes("Scan"):
        if (rule := get_rule(scan)) == Rule.SELECTIVE:
            draft.skip(scan, "it is Mamba's selective scan, for which ONNX Runtime has no kernel")
        elif rule == Rule.RUNNING_MAXIMUM:
            draft.skip(scan, "it is a running maximum, for which ONNX Runtime has no kernel")
        elif rule is not None:
            _fuse(draft, scan, rule)
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no recurrence as a Scan")


def _fuse(draft: Draft, scan: ir.Node, rule: Rule) -> None:
    state, query, key, value, *gates = scan.inputs
    _, heads, _, value_size = dims_of(scan.outputs[0]) or [None] * 4
    if not isinstance(heads, int) or not isinstance(value_size, int):
        draft.skip(scan, "the shape of its state is not known")
        return
    packed = [draft.builder.op("Reshape", each, [0, 0, -1], at=scan) for each in (query, key, value)]
    if gates[0] and decays_by_channel(gates[0]):
        gates[0] = draft.builder.op("Reshape", gates[0], [0, 0, -1], at=scan)
    # The query is scaled already.
    attributes = {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": rule.value, "scale": 1.0}
    inputs = [*packed, state, *gates]
    kernel = draft.add("LinearAttention", inputs, beside=scan, domain=MICROSOFT, outputs=2, **attributes)
    rows_and_tokens = (dims_of(scan.outputs[1]) or [None, None])[:2]
    outputs = annotate_value(kernel.outputs[0], scan.outputs[1].dtype, [*rows_and_tokens, heads * value_size])
    draft.replace(scan.outputs[0], kernel.outputs[1])
    draft.replace(scan.outputs[1], draft.builder.op("Reshape", outputs, [0, 0, heads, value_size], at=scan))
    draft.done()
