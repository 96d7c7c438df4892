from __future__ import annotations

from nbtools.bundle.roles import Role
from nbtools.graph.provenance import module_of
from nbtools.runtime.layout import room_of
from nbtools.surgery.attention import buffering
from nbtools.surgery.attention.buffering import Size
from nbtools.surgery.attention.group_query_attention import group_query_attention
from nbtools.surgery.attention.kernels import write_multi_head
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.site import GROUP_QUERY
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.perform import Rework

_NAME = "shared_buffer"


@define_whole("interface")
def shared_buffer(rework: Rework, max_length: Size | None = None) -> None:
    """Make past and present one buffer, which is allocated once and written in place.

    A growing cache is copied whole for every token. Here the kernel writes only the new entry, and a new input,
    `past_sequence_length`, says where. Attention is fused first: as `GroupQueryAttention`, unless it is
    `MultiHeadAttention` already or the head size rules that out. Beam search still moves the entries that differ.

    With `max_length` the buffers have that many positions, and a longer text is refused. Without it they have any
    length, and `generate` sizes them for each call.
    """
    if not (parts := buffering.cached_parts(rework, _NAME)):
        return
    buffering.refuse_static(rework.bundle, _NAME)
    buffering.check_max_length(rework.bundle, max_length)
    if rework.bundle.named(parts[0], Role.PAST_LENGTH):
        resize(rework, parts, max_length, "its past and present share a buffer already")
        return
    if not buffering.is_fused(rework.bundle, parts[0]):
        rework.require(group_query_attention())
    for part in parts:
        with rework.editing(part) as draft:
            _share(draft, max_length)
        buffering.check_only_attention_reads(rework.bundle, part, _NAME)


def resize(rework: Rework, parts: list[str], max_length: int | None, otherwise: str) -> None:
    """Give buffers that exist another `max_length`, or skip with the reason `otherwise`."""
    if max_length in (None, room_of(rework.bundle).length):
        rework.skip(otherwise)
        return
    for part in parts:
        with rework.editing(part) as draft:
            buffering.set_capacity(draft, max_length)
    rework.done()


def _share(draft: Draft, max_length: int | None) -> None:
    nodes = Lengths(draft)
    buffering.add_past_length(nodes)
    for site in buffering.cached_sites(nodes, _NAME):
        if site.node.op_type != GROUP_QUERY:
            with buffering.refusing(_NAME, module_of(site.node)):
                write_multi_head(site, nodes)
        draft.done()
    buffering.set_capacity(draft, max_length)
