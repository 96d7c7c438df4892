"""Fuse a decoder's self-attention and its cache update into `GroupQueryAttention`."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.roles import Role
from nbtools.bundle.state import CacheLayout
from nbtools.graph.analysis.attention import find_products_before
from nbtools.graph.analysis.linear_layers import match_linear
from nbtools.graph.provenance import module_of
from nbtools.surgery.attention.kernels import install, set_heads
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.masks import build_full_bias, build_padding_bias
from nbtools.surgery.attention.nodes import get_producer
from nbtools.surgery.attention.reading import find_attention_sites
from nbtools.surgery.attention.site import GROUP_QUERY, Site, SiteCache, UnsupportedAttention
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.fusions.pack_qkv import pack_qkv
from nbtools.surgery.kv_cache.causal_mask import MaskAnalyzer
from nbtools.surgery.kv_cache.common import Size, has_text_cache
from nbtools.surgery.perform import BundleEditor

_HEAD_MULTIPLE = 8


@define_whole("exact")
def group_query_attention(editor: BundleEditor, world_size: Size = 1) -> None:
    """Replace a decoder's self-attention with ONNX Runtime's `GroupQueryAttention`.

    Query heads that share a key read it in place, and the kernel appends to the cache, and hides later tokens by
    itself. Only the padding, a sliding window, or a position bias such as alibi or T5's is left of the mask.
    Attention sinks go into the kernel. The three projections are packed first. The head size must be a multiple of 8.

    The kernel does not take several rows of several tokens on a filled cache. nbtools runs such a step row by row.

    Args:
        world_size: Divides the head counts, for a graph whose weights are one of this many shards.
    """
    start = editor.bundle
    if not has_text_cache(editor, "; multi_head_attention() fuses any attention"):
        return
    if start.cache.layout in (CacheLayout.INDIRECT, CacheLayout.STATIC):
        raise Error("group_query_attention cannot follow indirect_cache or static_cache. Undo that step first.")
    editor.require(pack_qkv())
    for part in (part for part in start if start.named(part, Role.PAST)):
        with editor.editing(part) as draft:
            warnings = _rewrite_all(draft, world_size)
        editor.notes += [each for each in dict.fromkeys(warnings) if each not in editor.notes]
    if not editor.matched:
        editor.bundle = start


def _rewrite_all(draft: Draft, world_size: int) -> list[str]:
    """Rewrite each self-attention that has a cache. Return the warnings for the user."""
    nodes, warnings = Lengths(draft), []
    analyzer = MaskAnalyzer(nodes)
    for node, site in find_attention_sites(nodes):
        try:
            if isinstance(site, UnsupportedAttention):
                raise site
            if site.cache:
                is_unsharded = world_size > 1 and _holds_all_heads(site)
                _rewrite(site, site.cache, analyzer, nodes, world_size)
                if is_unsharded:
                    warnings.append(f"The weights still hold all {site.query.heads} heads. It runs only once sharded.")
        except UnsupportedAttention as unsupported:
            draft.skip(node, str(unsupported))
    if not draft.matched and not draft.skipped:
        draft.skip(None, "none of its attentions reads its cache straight from a Concat of past and new entries")
    return warnings


def _rewrite(site: Site, cache: SiteCache, analyzer: MaskAnalyzer, nodes: Lengths, world_size: int) -> None:
    _check_supported(site)
    seen, mask = analyzer.analyze(site), nodes.draft.port(Role.MASK)
    bias = (mask and build_padding_bias(mask, site.dtype, nodes)) if seen.is_plain else site.bias
    if seen.window:
        # The kernel of ONNX Runtime 1.23 takes the window to be one token longer, so the bias has it too.
        bias = build_full_bias(site, nodes)
    if world_size > 1:
        site = _shard_heads(site, cache, world_size)
    # Before ONNX Runtime 1.32, the kernel's own rotation gives every row of a prompt the positions of the first row.
    site = site.rotated(nodes)
    settings = {**site.scaling, **({"local_window_size": seen.window} if seen.window else {})}
    total = nodes.int32(nodes.total)
    last_positions = nodes.op("Expand", nodes.int32(nodes.op("Sub", nodes.total, 1)), nodes.rows)
    no_rotary = [None] * 3
    inputs = [*_find_qkv_inputs(site, nodes), *cache.past, last_positions, nodes.op("Squeeze", total), *no_rotary, bias]
    inputs.append(site.sinks)
    settings |= {"num_heads": site.query.heads, "kv_num_heads": site.key.heads}
    install(site, GROUP_QUERY, inputs, nodes, **settings)
    nodes.draft.done()


def _check_supported(site: Site) -> None:
    if site.node.op_type == GROUP_QUERY:
        raise UnsupportedAttention(f"it is {GROUP_QUERY} already")
    if (size := site.query.head_size) % _HEAD_MULTIPLE:
        raise UnsupportedAttention(
            f"its head size is {size}, and ONNX Runtime needs a multiple of {_HEAD_MULTIPLE}. "
            "multi_head_attention() and static_cache() have no such limit"
        )
    if site.value.head_size != size:
        raise UnsupportedAttention(
            "its keys and values differ in size, which multi_head_attention() and static_cache() allow"
        )


def _find_qkv_inputs(site: Site, nodes: Lengths) -> list[ir.Value | None]:
    """Return the queries, keys and values, or the one packed value that they were split from."""
    pieces = [each.flat(nodes, site.node) for each in (site.query, site.key, site.value)]
    split = get_producer(pieces[0], "Split")
    is_packed = split and list(split.outputs) == pieces and split.attributes.get_int("axis", 0) in (-1, 2)
    return [split.inputs[0], None, None] if split and is_packed else [*pieces]


def _holds_all_heads(site: Site) -> bool:
    """Whether the value projection is still as wide as the unsharded model's."""
    widths = [linear.width for node in find_products_before(site.value.value) if (linear := match_linear(node))]
    alone, packed = site.key.heads, site.query.heads + 2 * site.key.heads
    return widths[:1] in ([alone * site.value.head_size], [packed * site.value.head_size])


def _shard_heads(site: Site, cache: SiteCache, world_size: int) -> Site:
    """Return the site with the head counts of one shard, and declare them on the cache's inputs and outputs."""
    heads, kv_heads = site.query.heads, site.key.heads
    if kv_heads % world_size:
        raise Error(
            f"world_size={world_size} does not divide the {heads} query heads and {kv_heads} key heads of "
            f"{module_of(site.node)}. Choose one that divides both."
        )
    set_heads(cache, kv_heads // world_size)
    query, key, value, result = (
        replace(each, sizes={**each.sizes, "h": each.heads // world_size})
        for each in (site.query, site.key, site.value, site.result)
    )
    return replace(site, query=query, key=key, value=value, result=result)
