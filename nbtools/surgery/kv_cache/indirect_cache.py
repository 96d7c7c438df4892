"""The indirect KV cache, which beam search reads through a table of row indices.

One of its kernels, `DecoderMaskedSelfAttention`, also does the projections and stacks each layer's keys on its values.
"""

from __future__ import annotations

from collections.abc import MutableSequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.state import CacheLayout
from nbtools.graph.analysis.attention import find_products_before
from nbtools.graph.analysis.linear_layers import get_array, match_linear
from nbtools.graph.provenance import module_of
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.attention.kernels import bias_by_prompt, replace_result, write_multi_head
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.masks import build_full_bias
from nbtools.surgery.attention.nodes import get_producer
from nbtools.surgery.attention.operands import Operand
from nbtools.surgery.attention.site import MASKED_SELF, MULTI_HEAD, NEEDS_GROUP_QUERY, Site, UnsupportedAttention
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import MICROSOFT, Draft
from nbtools.surgery.fusions.pack_qkv import pack_qkv
from nbtools.surgery.kv_cache import common
from nbtools.surgery.kv_cache.common import Size
from nbtools.surgery.kv_cache.shared_buffer import resize
from nbtools.surgery.kv_cache.split_prefill import split_prefill
from nbtools.surgery.perform import BundleEditor

Operator = Literal["MultiHeadAttention", "DecoderMaskedMultiHeadAttention", "DecoderMaskedSelfAttention"]

_NAME = "indirect_cache"


@dataclass(frozen=True)
class _Projection:
    """The input and the weights of the linear layer that makes queries, keys or values."""

    hidden: ir.Value
    matrix: np.ndarray
    bias: np.ndarray


def _write_masked_self(site: Site, nodes: Lengths) -> None:
    """Replace an attention and its three projections with one `DecoderMaskedSelfAttention`."""
    assert site.cache is not None
    if site.rotary:
        raise UnsupportedAttention("it has a rotary embedding, for which that kernel has angles of its own")
    if site.softcap:
        raise UnsupportedAttention("it caps its scores")
    if site.sinks:
        raise UnsupportedAttention(NEEDS_GROUP_QUERY)
    if site.key.heads != site.query.heads or site.value.head_size != site.query.head_size:
        raise UnsupportedAttention("its queries, keys and values differ in size")
    draft, projections = nodes.draft, [_read_projection(each) for each in (site.query, site.key, site.value)]
    if len({each.hidden for each in projections}) > 1:
        raise UnsupportedAttention("its three projections do not read the same value")
    name = module_of(site.node)
    weight = draft.constant(f"{name}.qkv.weight", np.concatenate([each.matrix for each in projections], axis=1))
    offset = draft.constant(f"{name}.qkv.bias", np.concatenate([each.bias for each in projections]))
    bias = bias_by_prompt(build_full_bias(site, nodes), site.query.heads, nodes)
    past = ir.Value()
    tables = map(draft.port, (Role.PAST_LENGTH, Role.BEAM_WIDTH, Role.INDIRECTION))
    settings = {"num_heads": site.query.heads, "scale": site.scale, "past_present_share_buffer": 1}
    inputs = [projections[0].hidden, weight, offset, None, past, bias, *tables]
    kernel = draft.add(MASKED_SELF, inputs, beside=site.node, domain=MICROSOFT, outputs=2, **settings)
    replace_result(site, kernel.outputs[0], nodes)
    _stack_key_and_value(draft, draft.graph.inputs, site.cache.past, past)
    _stack_key_and_value(draft, draft.graph.outputs, site.cache.present, kernel.outputs[1])
    for old in site.cache.past:
        old.replace_all_uses_with(past)


def _read_projection(operand: Operand) -> _Projection:
    """Read the weights of a whole linear layer, or of the columns that a `Split` cuts out of it."""
    value, start = operand.value, 0
    if split := get_producer(value, "Split"):
        earlier = split.outputs[: value.index()]
        start, value = sum((dims_of(each) or [0])[-1] for each in earlier), split.inputs[0] or value  # type: ignore[misc]
    linear = next(filter(None, map(match_linear, find_products_before(value))), None)
    if linear is None or linear.y is not value or not operand.is_flat:
        raise UnsupportedAttention("its queries, keys and values do not come straight from linear layers")
    bias = get_array(linear.bias).ravel() if linear.bias else np.zeros(linear.width, linear.matrix.dtype)
    columns = slice(start, start + operand.flat_dims[-1])
    return _Projection(linear.x, linear.matrix[:, columns], bias[columns])


def _stack_key_and_value(
    draft: Draft, ends: MutableSequence[ir.Value], pair: tuple[ir.Value, ir.Value], stacked: ir.Value
) -> None:
    """Replace a layer's key and value, among the graph's inputs or outputs `ends`, with the one value `stacked`."""
    key, value = pair
    port = draft.ports[name_of(key)]
    stacked.name = name_of(key).removesuffix(".key") if name_of(key).endswith(".key") else f"{key.name}_and_value"
    stacked.type, stacked.shape = key.type, ir.Shape([2, *(dims_of(key) or [])])
    ends[ends.index(key)] = stacked
    ends.remove(value)
    draft.ports[name_of(stacked)] = Port(port.role, port.layer)


@define_whole("interface")
def indirect_cache(
    editor: BundleEditor, operator: Operator = "MultiHeadAttention", max_length: Size | None = None
) -> None:
    """Let beam search reorder a table of indices, and never the keys and values.

    Each entry stays in the row of the shared buffer where it was written. A new input, `cache_indirection`, tells the
    kernel which beam's row to read at each position. These kernels have no grouped heads, so such a cache holds each
    key once for every query head.

    `MultiHeadAttention` serves prompt and steps in one graph. The other two operators take a single token, and so bring
    `split_prefill`. `DecoderMaskedSelfAttention` also does the projections, which rules out a rotary embedding. It has
    only a CUDA kernel, and it has never been run on a GPU: its numbers are tested against its specification.

    Args:
        operator: The attention kernel of the decode step.
        max_length: The number of positions in each buffer, as for `shared_buffer`.
    """
    if not common.find_cached_graphs(editor, _NAME):
        return
    bundle = editor.bundle
    common.refuse_static(bundle, _NAME)
    common.check_max_length(bundle, max_length)
    if bundle.cache.layout == CacheLayout.INDIRECT and _find_operator(editor) == operator:
        resize(editor, common.find_cached_graphs(editor, _NAME), max_length, "its cache is indirect already")
        return
    if _find_operator(editor) == MASKED_SELF:
        raise Error(f"{MASKED_SELF} has taken in the projections, and cannot be rewritten. Undo that step first.")
    if operator == MASKED_SELF:
        editor.require(pack_qkv())
    if operator != MULTI_HEAD:
        editor.require(split_prefill())
    max_length = max_length or bundle.cache.max_length
    for part in common.find_cached_graphs(editor, _NAME):
        with editor.editing(part) as draft:
            _add_indirection(draft, operator if part == bundle.decoder else MULTI_HEAD, max_length)
        common.check_only_attention_reads(editor.bundle, part, _NAME)
    common.declare_layout(editor, CacheLayout.INDIRECT, max_length=max_length)


def _find_operator(editor: BundleEditor) -> str:
    """Return the type of the node that writes the decoder's cache."""
    decoder = editor.bundle.decoder
    names = editor.bundle.named(decoder, Role.PRESENT)
    node = next(value for value in editor.bundle[decoder].graph.outputs if value.name in names).producer()
    return node.op_type if node else ""


def _add_indirection(draft: Draft, operator: str, max_length: int | None) -> None:
    nodes = Lengths(draft)
    if draft.port(Role.PAST_LENGTH) is None:
        common.add_past_length(nodes)
    if draft.port(Role.INDIRECTION) is None:
        nodes.input("beam_width", Port(Role.BEAM_WIDTH), ir.DataType.INT32, [1])
        nodes.input("cache_indirection", Port(Role.INDIRECTION), ir.DataType.INT32, ["prompts", "beams", None])
    for site in common.find_cached_sites(nodes, _NAME):
        with common.refuse_if_unsupported(_NAME, f"{module_of(site.node)} as {operator}"):
            if operator == MASKED_SELF:
                _write_masked_self(site, nodes)
            else:
                write_multi_head(site, nodes, operator)
        draft.done()
    common.set_capacity(draft, max_length)
