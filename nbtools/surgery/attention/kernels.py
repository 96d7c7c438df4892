"""Write a site as one of ONNX Runtime's fused kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from nbtools.bundle.roles import Role
from nbtools.graph.values import constant_of, dims_of, only_user
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.attention.masks import whole_bias
from nbtools.surgery.attention.nodes import Nodes, shaped
from nbtools.surgery.attention.operands import BY_HEAD, BY_TOKEN, Operand
from nbtools.surgery.attention.site import MASKED, MULTI_HEAD, Cache, Site, Unfit
from nbtools.surgery.draft import MICROSOFT


def install(site: Site, op_type: str, inputs: Sequence[ir.Value | None], nodes: Lengths, **attributes: Any) -> None:
    """Let a kernel give the site's result, and its present if it has a cache."""
    given = list(inputs)
    while given[-1] is None:
        given.pop()
    outputs = 3 if site.cache else 1
    kernel = nodes.draft.add(op_type, given, beside=site.node, domain=MICROSOFT, outputs=outputs, **attributes)
    replace_result(site, kernel.outputs[0], nodes)
    for old, new in zip(site.cache.present if site.cache else (), kernel.outputs[1:], strict=True):
        # A mask that measured the present would otherwise wait for the kernel that it feeds.
        nodes.stop_measuring(old, nodes.total)
        nodes.draft.replace(old, new)


def replace_result(site: Site, flat: ir.Value, nodes: Nodes) -> None:
    """`flat` is (batch, sequence, heads x head size)."""
    old = site.result
    new = replace(old, value=shaped(flat, old.value, old.flat_dims), order=BY_TOKEN)
    if old.is_flat:
        nodes.draft.replace(old.value, flat)
    elif merge := _merging_rows(old):
        merge.replace_input_with(0, flat)
    else:
        nodes.draft.replace(old.value, new.ordered(old.order, nodes, site.node))


def write_multi_head(site: Site, nodes: Lengths, op_type: str = MULTI_HEAD) -> None:
    """For the cache that the graph's ports describe: growing, shared or indirect."""
    if site.softcap:
        raise Unfit("it caps its scores, which only GroupQueryAttention and static_cache() can do")
    site = site.rotated(nodes)
    at, heads = site.node, site.query.heads
    settings = {"num_heads": heads, "scale": site.scale}
    length, width, table = map(nodes.draft.port, (Role.PAST_LENGTH, Role.BEAM_WIDTH, Role.INDIRECTION))
    if cache := site.cache:
        site = replace(site, bias=whole_bias(site, nodes), is_causal=False, window=None)
        site = _with_a_key_for_each_head(site, cache, nodes) if length else _ungrouped(site)
    query = site.query.flat(nodes, at)
    if site.cache is None:
        order = BY_HEAD if site.key.order == site.value.order == BY_HEAD else BY_TOKEN
        pair = [each.repeated(heads, order, nodes, at) for each in (site.key, site.value)]
        key, value = (each.value if order == BY_HEAD else each.flat(nodes, at) for each in pair)
        causal = {"unidirectional": 1, "mask_filter_value": float(site.dtype.min)} if site.is_causal else {}
        install(site, MULTI_HEAD, [query, key, value, None, None, site.bias], nodes, **settings, **causal)
        return
    key, value = site.key.flat(nodes, at), site.value.flat(nodes, at)
    bias = bias_by_prompt(site.bias, heads, nodes)
    if op_type == MASKED:
        inputs = [query, key, value, None, bias, *site.cache.past, length, width, table]
        install(site, MASKED, inputs, nodes, past_present_share_buffer=1, **settings)
    else:
        install(
            site, MULTI_HEAD, [query, key, value, None, None, bias, *site.cache.past, length, table], nodes, **settings
        )


def bias_by_prompt(bias: ir.Value | None, heads: int, nodes: Lengths) -> ir.Value | None:
    """With a table of beams the kernels read the bias at row // beams, so each prompt's bias is put in that row.

    They also step from row to row as if there were a bias for each head, so there has to be one.
    """
    width = nodes.draft.port(Role.BEAM_WIDTH)
    if bias is None or width is None:
        return bias
    rows = nodes.op("Shape", bias, end=1)
    firsts = nodes.op("Mul", nodes.count(rows), nodes.op("Cast", width, to=ir.DataType.INT64))
    return nodes.op("Gather", nodes.op("Expand", bias, [1, heads, 1, 1]), nodes.op("Mod", firsts, rows), axis=0)


def set_heads(cache: Cache, heads: int) -> None:
    for entry in (*cache.past, *cache.present):
        dims = dims_of(entry) or []
        entry.shape = ir.Shape([dims[0], heads, *dims[LENGTH_AXIS:]])


def _ungrouped(site: Site) -> Site:
    """The kernel has no grouped heads. A cache of them stays with its `Concat`, and is read as a whole."""
    if site.cache is None or site.key.heads == site.query.heads:
        return site
    key, value = (
        Operand(present, BY_HEAD, dict(zip(BY_HEAD, dims_of(present) or [], strict=True)))
        for present in site.cache.present
    )
    return replace(site, key=key, value=value, cache=None)


def _with_a_key_for_each_head(site: Site, cache: Cache, nodes: Nodes) -> Site:
    """A buffer is written by the kernel itself, so it has to hold the repeated heads."""
    heads = site.query.heads
    set_heads(cache, heads)
    key, value = (each.repeated(heads, BY_TOKEN, nodes, site.node) for each in (site.key, site.value))
    return replace(site, key=key, value=value)


def _merging_rows(result: Operand) -> ir.Node | None:
    """A reshape for a `Gemm` after the attention, which can as well start from three axes."""
    user = only_user(result.value)
    shape = constant_of(user.inputs[1]) if user and user.op_type == "Reshape" and result.order == BY_TOKEN else None
    return user if shape is not None and 0 not in shape.numpy() else None
