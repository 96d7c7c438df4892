"""`DecoderMaskedSelfAttention`, which does the projections itself and stacks each layer's keys on its values."""

from __future__ import annotations

from collections.abc import MutableSequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Port, Role
from nbtools.graph.attentions import products_before
from nbtools.graph.linears import array_of, linear_at
from nbtools.graph.provenance import module_of
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.attention.kernels import bias_by_prompt, replace_result
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.masks import whole_bias
from nbtools.surgery.attention.nodes import made_by
from nbtools.surgery.attention.operands import Operand
from nbtools.surgery.attention.site import MASKED_SELF, Site, Unfit
from nbtools.surgery.draft import MICROSOFT, Draft


@dataclass(frozen=True)
class _Projection:
    hidden: ir.Value
    matrix: np.ndarray
    bias: np.ndarray


def write_masked_self(site: Site, nodes: Lengths) -> None:
    assert site.cache is not None
    if site.rotary:
        raise Unfit("it has a rotary embedding, for which that kernel has angles of its own")
    if site.softcap:
        raise Unfit("it caps its scores")
    if site.key.heads != site.query.heads or site.value.head_size != site.query.head_size:
        raise Unfit("its queries, keys and values differ in size")
    draft, projections = nodes.draft, [_projection(each) for each in (site.query, site.key, site.value)]
    if len({each.hidden for each in projections}) > 1:
        raise Unfit("its three projections do not read the same value")
    name = module_of(site.node)
    weight = draft.constant(f"{name}.qkv.weight", np.concatenate([each.matrix for each in projections], axis=1))
    offset = draft.constant(f"{name}.qkv.bias", np.concatenate([each.bias for each in projections]))
    bias = bias_by_prompt(whole_bias(site, nodes), site.query.heads, nodes)
    past = ir.Value()
    tables = map(draft.port, (Role.PAST_LENGTH, Role.BEAM_WIDTH, Role.INDIRECTION))
    settings = {"num_heads": site.query.heads, "scale": site.scale, "past_present_share_buffer": 1}
    inputs = [projections[0].hidden, weight, offset, None, past, bias, *tables]
    kernel = draft.add(MASKED_SELF, inputs, beside=site.node, domain=MICROSOFT, outputs=2, **settings)
    replace_result(site, kernel.outputs[0], nodes)
    _stack(draft, draft.graph.inputs, site.cache.past, past)
    _stack(draft, draft.graph.outputs, site.cache.present, kernel.outputs[1])
    for old in site.cache.past:
        old.replace_all_uses_with(past)


def _projection(operand: Operand) -> _Projection:
    """A whole linear layer, or its columns that a `Split` cuts out."""
    value, start = operand.value, 0
    if split := made_by(value, "Split"):
        earlier = split.outputs[: value.index()]
        start, value = sum((dims_of(each) or [0])[-1] for each in earlier), split.inputs[0] or value  # type: ignore[misc]
    linear = next(filter(None, map(linear_at, products_before(value))), None)
    if linear is None or linear.y is not value or not operand.is_flat:
        raise Unfit("its queries, keys and values do not come straight from linear layers")
    bias = array_of(linear.bias).ravel() if linear.bias else np.zeros(linear.width, linear.matrix.dtype)
    columns = slice(start, start + operand.flat_dims[-1])
    return _Projection(linear.x, linear.matrix[:, columns], bias[columns])


def _stack(draft: Draft, ends: MutableSequence[ir.Value], pair: tuple[ir.Value, ir.Value], stacked: ir.Value) -> None:
    """Let one port stand for a layer's two."""
    key, value = pair
    port = draft.ports[name_of(key)]
    stacked.name = name_of(key).removesuffix(".key") if name_of(key).endswith(".key") else f"{key.name}_and_value"
    stacked.type, stacked.shape = key.type, ir.Shape([2, *(dims_of(key) or [])])
    ends[ends.index(key)] = stacked
    ends.remove(value)
    draft.ports[name_of(stacked)] = Port(port.role, port.layer)
