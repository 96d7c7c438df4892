"""Turn a shared or indirect KV cache back into a dynamic one, for the surgeries that can only start from that."""

from __future__ import annotations

from dataclasses import replace

from nbtools.bundle.roles import Role
from nbtools.bundle.state import CacheLayout
from nbtools.graph.values import dims_of
from nbtools.runtime.layout import find_prefill_graph
from nbtools.surgery.attention.kernels import write_multi_head
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.attention.site import GROUP_QUERY
from nbtools.surgery.draft import Draft
from nbtools.surgery.kv_cache import common
from nbtools.surgery.perform import BundleEditor


def make_cache_dynamic(editor: BundleEditor) -> None:
    """Leave one decoder, which takes any number of tokens and has a dynamic KV cache. Fused attention stays fused."""
    bundle = editor.bundle
    common.refuse_static(bundle, editor.surgery.name)
    prefill = find_prefill_graph(bundle)
    if prefill == bundle.decoder and bundle.cache.layout == CacheLayout.DYNAMIC:
        return
    with editor.editing(prefill, into=bundle.decoder) as draft:
        _unshare_buffers(draft)
    kept = [part for part in bundle if part == bundle.decoder or part != prefill]
    parts, ports = ({part: each[part] for part in kept} for each in (editor.bundle.parts, editor.bundle.ports))
    editor.bundle = replace(editor.bundle, parts=parts, ports=ports)  # type: ignore[arg-type]
    common.declare_layout(editor, CacheLayout.DYNAMIC)


def _unshare_buffers(draft: Draft) -> None:
    if draft.bundle.cache.layout == CacheLayout.DYNAMIC:
        return
    nodes, mask = Lengths(draft), draft.port(Role.MASK)
    sites = common.find_cached_sites(nodes, "Undoing the shared buffer")
    measured = nodes.op("Shape", draft.port(Role.PAST), start=LENGTH_AXIS, end=LENGTH_AXIS + 1)
    common.drop_input(nodes, Role.PAST_LENGTH, nodes.int32(measured))
    common.drop_input(nodes, Role.BEAM_WIDTH)
    common.drop_input(nodes, Role.INDIRECTION)
    common.set_length(draft, Role.PAST, "past_sequence_length")
    common.set_length(draft, Role.PRESENT, str((dims_of(mask) or [])[1]) if mask else "total_sequence_length")
    _pass_shapes_to_casts(draft)
    for site in sites:
        if site.node.op_type != GROUP_QUERY:
            write_multi_head(site, nodes)


def _pass_shapes_to_casts(draft: Draft) -> None:
    """Copy the cache's new shapes to its casts, or ONNX Runtime would give past and present the same memory."""
    entries = {entry for role in (Role.PAST, Role.PRESENT) for entry in common.find_values(draft, role)}
    for cast in draft.nodes("Cast"):
        source, result = cast.inputs[0], cast.outputs[0]
        if source is not None and source in entries:
            result.shape = source.shape
        elif source is not None and result in entries:
            source.shape = result.shape
