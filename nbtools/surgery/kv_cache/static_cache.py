"""The static KV cache: a fixed number of slots of a fixed length, each of which is at its own position."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.state import CacheLayout
from nbtools.data.inputs import LONGEST_SOURCE
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.layout import Capacity, get_capacity
from nbtools.surgery.attention.kernels import install, replace_result
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.attention.nodes import AttentionBuilder, shaped
from nbtools.surgery.attention.site import GROUP_QUERY, Site
from nbtools.surgery.attention.sizes import axis_name, fix_sizes
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.kv_cache import common
from nbtools.surgery.kv_cache.causal_mask import MaskAnalyzer
from nbtools.surgery.kv_cache.common import Size
from nbtools.surgery.kv_cache.dynamic import make_cache_dynamic
from nbtools.surgery.kv_cache.per_row import PerRowBuilder
from nbtools.surgery.kv_cache.split_prefill import PREFILL
from nbtools.surgery.perform import BundleEditor

_NAME = "static_cache"
_MAX_SLOTS = 1024
_DEFAULT_LENGTH = 512
# What Pix2Struct's processor makes of any image.
_DEFAULT_PATCHES = 2048
# The first with TensorScatter. No operator that a decoder uses has changed its meaning since opset 18.
_OPSET = 24


@define_whole("interface")
def static_cache(
    editor: BundleEditor, slots: Size = 8, max_length: Size | None = None, max_input_length: Size | None = None
) -> None:
    """Give the cache a fixed number of rows of a fixed length, so that every shape in the step graph is a number.

    Each row, or slot, has its own entry in the new input `cache_position`. The standard `TensorScatter` writes there,
    and the mask and any position bias are worked out for each row. So sequences of different ages share a step, which
    `generate_many` uses for continuous batching. The step graph moves to opset 24, and gains no vendor's operator.
    Only a `GroupQueryAttention` stays, as after `optimize()`: it writes in place too, and reads no unfilled entry.

    A decoder-only model keeps its present graph as `prefill`, for prompts. An encoder reads one input at a time, and
    writes its cross-attention cache into the slot that it is told.

    Args:
        slots: The number of sequences that the cache holds at once. Each beam is one.
        max_length: The most tokens in a slot, prompt and new ones together. By default 512, or the model's own limit
            if that is lower.
        max_input_length: The length to which an encoder's input is padded. By default `max_length`, or 2,048 patches.
    """
    if not common.find_cached_graphs(editor, _NAME):
        return
    capacity = _choose_capacity(editor.bundle, slots, max_length, max_input_length)
    if capacity == get_capacity(editor.bundle):
        editor.skip("its cache is static already")
        return
    make_cache_dynamic(editor)
    bundle = editor.bundle
    if bundle.named(bundle.decoder, Role.CROSS):
        with editor.editing(bundle.part_with(Role.ENCODER_INPUT)) as draft:
            _make_encoder_write_to_slot(draft, capacity)
    else:
        with editor.editing(bundle.decoder, into=PREFILL):
            pass
    with editor.editing(bundle.decoder) as draft, common.refuse_if_unsupported(_NAME, f"the {draft.part}"):
        _make_step_static(draft, slots, capacity.length or 1, capacity.source_length)
    _check_fixed(editor.bundle)
    common.declare_layout(
        editor, CacheLayout.STATIC, slots=slots, max_length=capacity.length, encoder_max_length=capacity.source_length
    )


def _choose_capacity(bundle: Bundle, slots: int, max_length: int | None, max_input_length: int | None) -> Capacity:
    """Validate the sizes, and fill in their defaults."""
    if slots > _MAX_SLOTS:
        raise Error(f"slots={slots} is more than the limit of {_MAX_SLOTS}. Lower it.")
    common.check_max_length(bundle, max_length)
    length = max_length or min(_DEFAULT_LENGTH, common.get_max_positions(bundle))
    source = bundle.text_spec.encoder_input
    if source is None or not source.is_masked:
        if max_input_length:
            raise Error("This model has no encoder whose input varies in length. Leave max_input_length out.")
        return Capacity(slots, length)
    longest = source.longest or LONGEST_SOURCE
    if max_input_length and max_input_length > longest:
        raise Error(f"max_input_length={max_input_length} is more than the {longest} that the encoder reads. Lower it.")
    return Capacity(
        slots, length, max_input_length or min(length if source.kind == "text" else _DEFAULT_PATCHES, longest)
    )


def _make_step_static(draft: Draft, slots: int, length: int, source_length: int | None) -> None:
    """Rewrite the decoder for one token per slot, and fix all its shapes."""
    nodes, tokens, old_mask = Lengths(draft), draft.port(Role.TOKENS), draft.port(Role.MASK)
    assert old_mask is not None
    analyzer, sites = MaskAnalyzer(nodes), common.find_cached_sites(nodes, _NAME)
    masks = [analyzer.analyze(site) for site in sites]
    cache_positions = nodes.input("cache_position", Port(Role.CACHE_POSITIONS), ir.DataType.INT64, [slots])
    mask = nodes.input("mask_of_the_slots", Port(Role.MASK), ir.DataType.INT64, [slots, length])
    per_row = PerRowBuilder(nodes, cache_positions, mask, length)
    draft.model.opset_imports[""] = max(draft.opset, _OPSET)
    for site, causal in zip(sites, masks, strict=True):
        bias = per_row.bias(causal, site.dtype)
        if site.node.op_type == GROUP_QUERY:
            _write_group_query(site.rotated(nodes), cache_positions, bias, length, nodes)
        elif site.sinks:
            raise common.Refusal(f"{_NAME} cannot rewrite attention sinks. Apply group_query_attention() first.")
        else:
            _write_scatter_and_attention(site.rotated(nodes), cache_positions, bias, causal.is_plain, nodes)
        draft.done()
    per_row.look_up_positions()
    # The new mask was a value apart only so that what still reads the old one could be told from it.
    draft.graph.inputs.remove(mask)
    mask.replace_all_uses_with(old_mask)
    old_mask.shape = mask.shape
    common.drop_input(nodes, Role.LOGITS_TO_KEEP, nodes.constant([0]))
    common.set_capacity(draft, length)
    sizes = {axis_name(tokens, 0): slots, axis_name(tokens, 1): 1}
    if source_length:
        sizes[axis_name(draft.port(Role.ENCODER_MASK), 1)] = source_length
    fix_sizes(draft, sizes, all_of_them=True)
    if draft.bundle.spec.length_rules.rope_changes_after:
        _add_largest_position(draft)


def _add_largest_position(draft: Draft) -> None:
    """Add an input for the whole batch's largest position, which sets RoPE's frequencies. A run may hold fewer rows."""
    positions = draft.port(Role.POSITIONS)
    maxima = [node for node in positions.consumers() if node.op_type == "ReduceMax"] if positions else []
    if not maxima:
        return
    # An initializer that is also an input is that input's default.
    nodes, largest = AttentionBuilder(draft), draft.constant("largest_position", np.zeros(1, np.int64))
    draft.graph.inputs.append(largest)
    draft.ports[name_of(largest)] = Port(Role.LARGEST_POSITION)
    for node in maxima:
        node.replace_input_with(0, nodes.op("Max", positions, largest, at=node))


def _make_encoder_write_to_slot(draft: Draft, capacity: Capacity) -> None:
    """Let the encoder take one input, and scatter its cross-attention cache into one row of the buffers."""
    nodes, source, bundle = AttentionBuilder(draft), draft.port(Role.ENCODER_INPUT), draft.bundle
    sizes = {axis_name(source, 0): 1} | (
        {axis_name(source, 1): capacity.source_length} if capacity.source_length else {}
    )
    fix_sizes(draft, sizes, all_of_them=True)
    slot = nodes.input("slot", Port(Role.SLOT), ir.DataType.INT64, [1])
    row = shaped(nodes.op("Unsqueeze", slot, [1]), slot, [1, 1])
    names = {port: name for name, port in bundle.named(bundle.decoder, Role.CROSS).items()}
    for computed in list(common.find_values(draft, Role.CROSS)):
        port, dims = draft.ports[name_of(computed)], [capacity.slots, *(dims_of(computed) or [])[1:]]
        buffer = nodes.input(names[port], port, computed.dtype or ir.DataType.FLOAT, dims)
        written = shaped(nodes.op("ScatterND", buffer, row, computed, at=computed.producer()), computed, dims)
        draft.graph.outputs[draft.graph.outputs.index(computed)] = written
        written.name, computed.name = computed.name, written.name


def _check_fixed(bundle: Bundle) -> None:
    """Refuse a decoder that still has a dynamic input or output."""
    graph = bundle[bundle.decoder].graph
    for value in (*graph.inputs, *graph.outputs):
        if not all(isinstance(size, int) for size in dims_of(value) or [None]):
            raise common.cannot_rewrite_error(
                _NAME, f"the {bundle.decoder}: the shape of {value.name} depends on its inputs' values"
            )


def _write_group_query(site: Site, cache_positions: ir.Value, bias: ir.Value, length: int, nodes: Lengths) -> None:
    """Keep a `GroupQueryAttention`, and tell it each row's position. `bias` spans the whole buffer."""
    assert site.cache is not None
    operands = [each.flat(nodes, site.node) for each in (site.query, site.key, site.value)]
    inputs = [
        *operands,
        *site.cache.past,
        nodes.int32(cache_positions),
        nodes.constant(np.int32(length)),
        None,
        None,
        None,
        bias,
        site.sinks,
    ]
    install(site, GROUP_QUERY, inputs, nodes, num_heads=site.query.heads, kv_num_heads=site.key.heads, **site.scaling)


def _write_scatter_and_attention(
    site: Site, cache_positions: ir.Value, bias: ir.Value, is_plain: bool, nodes: AttentionBuilder
) -> None:
    """Replace an attention with `TensorScatter` and `Attention`. With `is_plain`, all heads have the same `bias`."""
    assert site.cache is not None
    at = site.node
    heads, group = site.key.heads, site.query.heads // site.key.heads
    # With a single token, splitting the heads is only a reshape. The queries that share a key stand in for a sequence,
    # so that the kernel reads that key once for all of them.
    query, *new = (
        nodes.op("Reshape", each.flat(nodes, at), [0, heads, -1, each.head_size], at=at)
        for each in (site.query, site.key, site.value)
    )
    if group > 1:
        bias = _group_bias(bias, 1 if is_plain else heads, group, nodes)
    buffers = [
        nodes.op("TensorScatter", past, entry, cache_positions, at=at, axis=LENGTH_AXIS)
        for past, entry in zip(site.cache.past, new, strict=True)
    ]
    attended = nodes.op("Attention", query, *buffers, bias, at=at, **site.scaling)
    replace_result(site, nodes.op("Reshape", attended, [0, 1, -1], at=at), nodes)
    for present, buffer in zip(site.cache.present, buffers, strict=True):
        nodes.draft.replace(present, buffer)


def _group_bias(bias: ir.Value, heads: int, group: int, nodes: AttentionBuilder) -> ir.Value:
    return nodes.op("Reshape", nodes.op("Expand", bias, [1, heads * group, 1, 1]), [0, heads, group, -1])
