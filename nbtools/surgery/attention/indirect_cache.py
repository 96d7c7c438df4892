from __future__ import annotations

from typing import Literal

import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.roles import Port, Role
from nbtools.graph.provenance import module_of
from nbtools.runtime.layout import room_of
from nbtools.surgery.attention import buffering
from nbtools.surgery.attention.buffering import Size
from nbtools.surgery.attention.kernels import write_multi_head
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.masked_self import write_masked_self
from nbtools.surgery.attention.shared_buffer import resize
from nbtools.surgery.attention.site import MASKED_SELF, MULTI_HEAD
from nbtools.surgery.attention.split_prefill import split_prefill
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.pack_qkv import pack_qkv
from nbtools.surgery.perform import Rework

Operator = Literal["MultiHeadAttention", "DecoderMaskedMultiHeadAttention", "DecoderMaskedSelfAttention"]

_NAME = "indirect_cache"


@define_whole("interface")
def indirect_cache(rework: Rework, operator: Operator = "MultiHeadAttention", max_length: Size | None = None) -> None:
    """Let beam search reorder a table of indices, and never the keys and values.

    Each entry stays in the row of the shared buffer where it was written. A new input, `cache_indirection`, tells the
    kernel which beam's row to read at each position. These kernels have no grouped heads, so such a cache holds each
    key once for every query head. `max_length` is as for `shared_buffer`.

    `MultiHeadAttention` serves prompt and steps in one graph. The other two operators take a single token, and so bring
    `split_prefill`. `DecoderMaskedSelfAttention` also does the projections, which rules out a rotary embedding. It has
    only a CUDA kernel, and this form has never been run on a GPU: its numbers are tested against its specification.
    """
    if not buffering.cached_parts(rework, _NAME):
        return
    bundle = rework.bundle
    buffering.refuse_static(bundle, _NAME)
    buffering.check_max_length(bundle, max_length)
    if bundle.named(bundle.decoder, Role.INDIRECTION) and _operator(rework) == operator:
        resize(rework, buffering.cached_parts(rework, _NAME), max_length, "its cache is indirect already")
        return
    if _operator(rework) == MASKED_SELF:
        raise Error(f"{MASKED_SELF} has taken in the projections, and cannot be rewritten. Undo that step first.")
    if operator == MASKED_SELF:
        rework.require(pack_qkv())
    if operator != MULTI_HEAD:
        rework.require(split_prefill())
    for part in buffering.cached_parts(rework, _NAME):
        with rework.editing(part) as draft:
            _redirect(draft, operator if part == bundle.decoder else MULTI_HEAD, max_length or room_of(bundle).length)
        buffering.check_only_attention_reads(rework.bundle, part, _NAME)


def _operator(rework: Rework) -> str:
    decoder = rework.bundle.decoder
    names = rework.bundle.named(decoder, Role.PRESENT)
    node = next(value for value in rework.bundle[decoder].graph.outputs if value.name in names).producer()
    return node.op_type if node else ""


def _redirect(draft: Draft, operator: str, max_length: int | None) -> None:
    nodes = Lengths(draft)
    if draft.port(Role.PAST_LENGTH) is None:
        buffering.add_past_length(nodes)
    if draft.port(Role.INDIRECTION) is None:
        nodes.input("beam_width", Port(Role.BEAM_WIDTH), ir.DataType.INT32, [1])
        nodes.input("cache_indirection", Port(Role.INDIRECTION), ir.DataType.INT32, ["prompts", "beams", None])
    for site in buffering.cached_sites(nodes, _NAME):
        with buffering.refusing(_NAME, f"{module_of(site.node)} as {operator}"):
            if operator == MASKED_SELF:
                write_masked_self(site, nodes)
            else:
                write_multi_head(site, nodes, operator)
        draft.done()
    buffering.set_capacity(draft, max_length)
