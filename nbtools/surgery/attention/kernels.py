"""Write a `Site` as one of ONNX Runtime's fused attention kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.bundle.roles import Role
from nbtools.graph.values import constant_of, dims_of, get_only_consumer
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.attention.masks import build_full_bias
from nbtools.surgery.attention.nodes import AttentionBuilder, shaped
from nbtools.surgery.attention.operands import BHSD, BSHD, Operand
from nbtools.surgery.attention.site import MASKED, MULTI_HEAD, NEEDS_GROUP_QUERY, Site, SiteCache, UnsupportedAttention
from nbtools.surgery.builder import annotate_value
from nbtools.surgery.draft import MICROSOFT


def install(site: Site, op_type: str, inputs: Sequence[ir.Value | None], nodes: Lengths, **attributes: Any) -> None:
    """Add a kernel that computes the site's result and, if it has a KV cache, its present key and value."""
    trimmed = list(inputs)
    while trimmed[-1] is None:
        trimmed.pop()
    outputs = 3 if site.cache else 1
    kernel = nodes.draft.add(op_type, trimmed, beside=site.node, domain=MICROSOFT, outputs=outputs, **attributes)
    replace_result(site, kernel.outputs[0], nodes)
    for old, new in zip(site.cache.present if site.cache else (), kernel.outputs[1:], strict=True):
        # A mask that reads the present's shape would otherwise depend on the kernel that it feeds, which is a cycle.
        nodes.stop_measuring(old, nodes.total)
        nodes.draft.replace(old, new)


def replace_result(site: Site, output: ir.Value, nodes: AttentionBuilder) -> None:
    """Replace the site's result with `output`, which has the shape (batch, sequence, heads x head size)."""
    old = site.result
    new = replace(old, value=shaped(output, old.value, old.flat_dims), layout=BSHD)
    if old.is_flat:
        nodes.draft.replace(old.value, output)
    elif reshape := _find_flattening_reshape(old):
        reshape.replace_input_with(0, output)
    else:
        nodes.draft.replace(old.value, new.to_layout(old.layout, nodes, site.node))


def write_multi_head(site: Site, nodes: Lengths, op_type: str = MULTI_HEAD) -> None:
    """Write the site as a multi-head kernel, for the KV cache that the graph has: dynamic, shared or indirect."""
    if site.softcap:
        raise UnsupportedAttention("it caps its scores, which only GroupQueryAttention and static_cache() can do")
    if site.sinks:
        raise UnsupportedAttention(NEEDS_GROUP_QUERY)
    site = site.rotated(nodes)
    at, heads = site.node, site.query.heads
    attributes = {"num_heads": heads, "scale": site.scale}
    past_length, beam_width, indirection = map(nodes.draft.port, (Role.PAST_LENGTH, Role.BEAM_WIDTH, Role.INDIRECTION))
    if cache := site.cache:
        site = replace(site, bias=build_full_bias(site, nodes), is_causal=False, window=None)
        site = _repeat_kv_heads(site, cache, nodes) if past_length else _keep_grouped_cache_outside(site)
    query = site.query.flat(nodes, at)
    if site.cache is None:
        layout = BHSD if site.key.layout == site.value.layout == BHSD else BSHD
        pair = [each.repeat_heads(heads, layout, nodes, at) for each in (site.key, site.value)]
        key, value = (each.value if layout == BHSD else each.flat(nodes, at) for each in pair)
        causal = {"unidirectional": 1, "mask_filter_value": float(site.dtype.min)} if site.is_causal else {}
        install(site, MULTI_HEAD, [query, key, value, None, None, site.bias], nodes, **attributes, **causal)
        return
    key, value = site.key.flat(nodes, at), site.value.flat(nodes, at)
    bias = bias_by_prompt(site.bias, heads, nodes)
    if op_type == MASKED:
        inputs = [query, key, value, None, bias, *site.cache.past, past_length, beam_width, indirection]
        install(site, MASKED, inputs, nodes, past_present_share_buffer=1, **attributes)
    else:
        inputs = [query, key, value, None, None, bias, *site.cache.past]
        shared = [past_length and _bar_older_runtimes(past_length, nodes), indirection]
        install(site, MULTI_HEAD, [*inputs, *shared], nodes, **attributes)


def _bar_older_runtimes(past_length: ir.Value, nodes: AttentionBuilder) -> ir.Value:
    """Add a zero to `past_length` that only ONNX Runtime 1.31 and later can compute, and that they fold on loading.

    Up to 1.30, `MultiHeadAttention` accepts a shared buffer and then computes wrong numbers or overwrites memory. Its
    schema did not change with the fix, so an operator that is new in 1.31 makes those releases refuse the file.
    """
    zero = nodes.op("ScaledSiLU", np.zeros(1, np.float32), domain=MICROSOFT)
    annotate_value(zero, ir.DataType.FLOAT, [1])
    return shaped(nodes.op("Add", past_length, nodes.int32(zero)), past_length, [1])


def bias_by_prompt(bias: ir.Value | None, heads: int, nodes: Lengths) -> ir.Value | None:
    """Rearrange the bias for kernels that use cache indirection, if the graph has it.

    They read the bias at row // beams, so each prompt's bias is moved to that row. Their row stride also assumes one
    bias per head, so it is expanded to that.
    """
    beam_width = nodes.draft.port(Role.BEAM_WIDTH)
    if bias is None or beam_width is None:
        return bias
    rows = nodes.op("Shape", bias, end=1)
    first_beams = nodes.op("Mul", nodes.count(rows), nodes.op("Cast", beam_width, to=ir.DataType.INT64))
    return nodes.op("Gather", nodes.op("Expand", bias, [1, heads, 1, 1]), nodes.op("Mod", first_beams, rows), axis=0)


def set_heads(cache: SiteCache, heads: int) -> None:
    """Change the number of heads in the declared shapes of a KV cache."""
    for entry in (*cache.past, *cache.present):
        dims = dims_of(entry) or []
        entry.shape = ir.Shape([dims[0], heads, *dims[LENGTH_AXIS:]])


def _keep_grouped_cache_outside(site: Site) -> Site:
    """Leave a KV cache with grouped heads to its `Concat`, as the kernel has none, and attend to the whole present."""
    if site.cache is None or site.key.heads == site.query.heads:
        return site
    key, value = (
        Operand(present, BHSD, dict(zip(BHSD, dims_of(present) or [], strict=True))) for present in site.cache.present
    )
    return replace(site, key=key, value=value, cache=None)


def _repeat_kv_heads(site: Site, cache: SiteCache, nodes: AttentionBuilder) -> Site:
    """Give each query head its own key and value. The kernel writes a shared buffer itself, so that holds copies."""
    heads = site.query.heads
    set_heads(cache, heads)
    key, value = (each.repeat_heads(heads, BSHD, nodes, site.node) for each in (site.key, site.value))
    return replace(site, key=key, value=value)


def _find_flattening_reshape(result: Operand) -> ir.Node | None:
    """Find a reshape to 2-D for a following `Gemm`, which can read the kernel's 3-D output just as well."""
    user = get_only_consumer(result.value)
    shape = constant_of(user.inputs[1]) if user and user.op_type == "Reshape" and result.layout == BSHD else None
    return user if shape is not None and 0 not in shape.numpy() else None
