"""The shared KV cache, in which past and present are one buffer."""

from __future__ import annotations

from nbtools.bundle.roles import Role
from nbtools.bundle.state import CacheLayout
from nbtools.graph.provenance import module_of
from nbtools.surgery.attention.kernels import write_multi_head
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.attention.site import GROUP_QUERY
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.kv_cache import common
from nbtools.surgery.kv_cache.common import Size
from nbtools.surgery.kv_cache.group_query_attention import group_query_attention
from nbtools.surgery.perform import BundleEditor

_NAME = "shared_buffer"


@define_whole("interface")
def shared_buffer(editor: BundleEditor, max_length: Size | None = None) -> None:
    """Make past and present one buffer, which is allocated once and written in place.

    A dynamic KV cache is copied whole for every token. Here the kernel writes only the new entry, and a new input,
    `past_sequence_length`, says where. Attention is fused first: as `GroupQueryAttention`, unless it is
    `MultiHeadAttention` already or the head size rules that out. Beam search still moves the entries that differ.

    Args:
        max_length: The number of positions in each buffer. A longer text is then refused. By default the buffers may
            have any length, and `generate` sizes them for each call.
    """
    if not (parts := common.find_cached_graphs(editor, _NAME)):
        return
    common.refuse_static(editor.bundle, _NAME)
    common.check_max_length(editor.bundle, max_length)
    if editor.bundle.cache.layout != CacheLayout.DYNAMIC:
        resize(editor, parts, max_length, "its past and present share a buffer already")
        return
    if not common.is_fused(editor.bundle, parts[0]):
        editor.require(group_query_attention())
    for part in parts:
        with editor.editing(part) as draft:
            _share_buffers(draft, max_length)
        common.check_only_attention_reads(editor.bundle, part, _NAME, may_share=True)
        presents = editor.bundle.named(part, Role.PRESENT)
        if any(value.uses() for value in editor.bundle[part].graph.outputs if value.name in presents):
            with editor.editing(part) as draft:
                _trim_for_later_layers(draft)
    common.declare_layout(editor, CacheLayout.SHARED, max_length=max_length)


def resize(editor: BundleEditor, parts: list[str], max_length: int | None, otherwise: str) -> None:
    """Give existing buffers another `max_length`, or skip with the reason `otherwise`."""
    if max_length in (None, editor.bundle.cache.max_length):
        editor.skip(otherwise)
        return
    for part in parts:
        with editor.editing(part) as draft:
            common.set_capacity(draft, max_length)
    common.declare_layout(editor, editor.bundle.cache.layout, max_length=max_length)
    editor.done()


def _share_buffers(draft: Draft, max_length: int | None) -> None:
    nodes = Lengths(draft)
    common.add_past_length(nodes)
    for site in common.find_cached_sites(nodes, _NAME):
        if site.node.op_type != GROUP_QUERY:
            with common.refuse_if_unsupported(_NAME, module_of(site.node)):
                write_multi_head(site, nodes)
        draft.done()
    common.set_capacity(draft, max_length)


def _trim_for_later_layers(draft: Draft) -> None:
    """Give a layer that shares an earlier one's keys and values, as in Gemma 3n, only the filled part of the buffer."""
    nodes = Lengths(draft)
    for present in common.find_values(draft, Role.PRESENT):
        for node, index in list(present.uses()):
            node.replace_input_with(index, nodes.op("Slice", present, [0], nodes.total, [LENGTH_AXIS], at=node))
            draft.done()
