"""Read each attention of a graph as a `Site`, be it unfused, a standard `Attention` node or a fused kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from nbtools.graph.analysis.attention import find_attention_operands
from nbtools.graph.values import dims_of
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.attention.masks import expand_bias, to_additive_mask
from nbtools.surgery.attention.nodes import AttentionBuilder, get_producer, input_of, shaped
from nbtools.surgery.attention.operands import BHSD, Operand, parse_flat_operand, trace_back, trace_forward
from nbtools.surgery.attention.rotary import Rotary, strip_rotary
from nbtools.surgery.attention.site import GROUP_QUERY, MASKED, MULTI_HEAD, Site, SiteCache, UnsupportedAttention
from nbtools.surgery.attention.unfused import match_unfused_attention

# The positions of each kernel's inputs for the bias, the past key and the cache indirection.
_INPUT_INDICES = {MULTI_HEAD: (5, 6, 9), MASKED: (4, 5, 9), GROUP_QUERY: (10, 3, None)}
# Inputs that a `Site` cannot express: a projection's bias, a key padding mask, and head norms.
_UNSUPPORTED_INPUTS = {MULTI_HEAD: (3, 4), MASKED: (3, 10), GROUP_QUERY: (12, 13, 14, 15)}
_SINKS_INDEX = 11
_UNKNOWN_HEADS = "its heads cannot be determined from the reshapes around it; if shapes are missing, try infer_shapes()"


def find_attention_sites(nodes: Lengths) -> Iterator[tuple[ir.Node, Site | UnsupportedAttention]]:
    """Yield each attention's node with its site, or with the reason why it cannot be read.

    Reading may add nodes. They are removed as dead code unless the site is rewritten.
    """
    for node in [node for node in nodes.draft.nodes() if find_attention_operands(node)]:
        try:
            yield node, _read_site(node, nodes)
        except UnsupportedAttention as error:
            yield node, error


def _read_site(node: ir.Node, nodes: Lengths) -> Site:
    if node.op_type == "Softmax":
        return _read_unfused(node, nodes)
    if node.domain and node.op_type not in _INPUT_INDICES:
        raise UnsupportedAttention(f"it is {node.op_type} already")
    if any(value.uses() or value.is_graph_output() for value in node.outputs[3:]):
        raise UnsupportedAttention("its attention weights are an output")
    site = _read_fused(node, nodes) if node.domain else _read_standard(node, nodes)
    return replace(site, softcap=node.attributes.get_float("softcap", 0.0))


def _read_standard(node: ir.Node, nodes: Lengths) -> Site:
    if any(node.inputs[4:]) or any(len(dims_of(each) or []) == 3 for each in node.inputs[:3] if each):
        raise UnsupportedAttention("it is an Attention node that splits the heads or keeps the cache by itself")
    query, key = (trace_back(each, BHSD, through_scale=True) for each in node.inputs[:2])
    site = _create_site(node, query, key, trace_back(node.inputs[2], BHSD), node.outputs[0])
    scale = node.attributes.get_float("scale") or site.query.head_size**-0.5
    site = replace(site, scale=site.scale * scale, is_causal=bool(node.attributes.get_int("is_causal", 0)))
    site = _complete_site(site, input_of(node, 3), nodes)
    if site.is_causal and (site.cache or site.query.sizes["s"] != site.key.sizes["s"]):
        raise UnsupportedAttention("its is_causal counts from the first key, and the fused kernels count from the last")
    return site


def _read_unfused(softmax: ir.Node, nodes: Lengths) -> Site:
    unfused = match_unfused_attention(softmax, nodes)
    query, key = unfused.scores.inputs
    operands = trace_back(query, BHSD, through_scale=True), trace_back(key, "bhds", through_scale=True)
    value = trace_back(unfused.value_product.inputs[1], BHSD)
    site = _create_site(softmax, *operands, value, unfused.value_product.outputs[0])
    site = replace(site, scale=site.scale * unfused.scale, softcap=unfused.softcap, sinks=unfused.sinks)
    return _complete_site(site, unfused.build_bias(site.query.heads, nodes), nodes)


def _create_site(
    node: ir.Node, query: Operand | None, key: Operand | None, value: Operand | None, output: ir.Value
) -> Site:
    if not (query and key and value) or not (result := trace_forward(output, {**query.sizes, "d": value.head_size})):
        raise UnsupportedAttention(_UNKNOWN_HEADS)
    if query.value.dtype == ir.DataType.DOUBLE:
        raise UnsupportedAttention("it computes in double precision, for which there is no fused kernel")
    if key.heads != value.heads or query.heads % key.heads or query.sizes["b"] != key.sizes["b"]:
        raise UnsupportedAttention("its queries, keys and values do not have matching rows and heads")
    return Site(node, query, key, value, result, query.scale * key.scale)


def _complete_site(site: Site, mask: ir.Value | None, nodes: Lengths) -> Site:
    """Add the KV cache, the rotary embedding and the mask to a site."""
    key_length = site.key.sizes["s"]
    site = _detect_cache_and_rotary(site, nodes)
    bias = mask and expand_bias(to_additive_mask(mask, site.dtype, nodes), site, key_length, nodes)
    return replace(site, bias=bias)


def _detect_cache_and_rotary(site: Site, nodes: Lengths) -> Site:
    """Move the operands back past a KV cache's `Concat` and a rotary embedding, and record those in the site."""
    key, value = _match_cache_concat(site.key), _match_cache_concat(site.value)
    if key and value:
        (past_key, new_key), (past_value, new_value) = key, value
        cache = SiteCache(past=(past_key, past_value), present=(site.key.value, site.value.value))
        site = replace(site, key=new_key, value=new_value, cache=cache)
    if site.cache:
        nodes.set_size_sources(site.query.flat(nodes, site.node), site.cache.past[0])
    if site.rotary:
        return site
    query, new_key, rotary = strip_rotary(site.query, site.key)
    return replace(site, query=query, key=new_key, rotary=rotary)


def _match_cache_concat(present: Operand) -> tuple[ir.Value, Operand] | None:
    """Return the past and the new entries, if `present` concatenates them and is a graph output."""
    concat = get_producer(present.value, "Concat")
    if concat is None or present.layout != BHSD or len(concat.inputs) != 2 or not present.value.is_graph_output():
        return None
    past, new = concat.inputs[0], trace_back(concat.inputs[1], BHSD)
    is_on_length_axis = concat.attributes.get_int("axis", 0) % 4 == LENGTH_AXIS
    return (past, new) if past and new and new.heads == present.heads and is_on_length_axis else None


def _read_fused(node: ir.Node, nodes: Lengths) -> Site:
    if any(input_of(node, index) for index in _UNSUPPORTED_INPUTS[node.op_type]):
        raise UnsupportedAttention(f"it is {node.op_type} already, with inputs that the other kernels lack")
    attributes = node.attributes
    bias_index, past_index, indirection_index = _INPUT_INDICES[node.op_type]
    query, key, value = _read_fused_operands(node, nodes)
    if not (query and key and value) or not (result := parse_flat_operand(node.outputs[0], query.heads)):
        raise UnsupportedAttention(_UNKNOWN_HEADS)
    bias, past_key, past_value = (input_of(node, index) for index in (bias_index, past_index, past_index + 1))
    if indirection_index and input_of(node, indirection_index) and (by_prompt := get_producer(bias, "Gather")):
        bias = by_prompt.inputs[0]
    cache = SiteCache((past_key, past_value), (node.outputs[1], node.outputs[2])) if past_key and past_value else None
    is_grouped = node.op_type == GROUP_QUERY
    window = attributes.get_int("local_window_size", -1)
    site = Site(
        *(node, query, key, value, result),
        scale=attributes.get_float("scale") or query.head_size**-0.5,
        bias=bias,
        is_causal=bool(attributes.get_int("causal", 1) if is_grouped else attributes.get_int("unidirectional", 0)),
        window=window if window > 0 else None,
        rotary=_read_fused_rotary(node) if attributes.get_int("do_rotary", 0) else None,
        cache=cache,
        sinks=input_of(node, _SINKS_INDEX) if is_grouped else None,
    )
    return _detect_cache_and_rotary(site, nodes)


def _read_fused_operands(node: ir.Node, nodes: AttentionBuilder) -> list[Operand | None]:
    """Read a kernel's query, key and value, and split them if they come packed in one input."""
    heads = node.attributes.get_int("num_heads", 1)
    counts = [heads, *[node.attributes.get_int("kv_num_heads", heads)] * 2]
    values = [input_of(node, index) for index in range(3)]
    if values[1] is None and values[0] and (packed := parse_flat_operand(values[0], sum(counts))):
        widths = [count * packed.head_size for count in counts]
        split = nodes.draft.add("Split", [packed.value, nodes.constant(widths)], beside=node, outputs=3, axis=-1)
        pieces = zip(split.outputs, widths, strict=True)
        values = [shaped(piece, packed.value, [*packed.flat_dims[:2], width]) for piece, width in pieces]
    pairs = zip(values, counts, strict=True)
    return [(parse_flat_operand(value, count) if value else None) or trace_back(value, BHSD) for value, count in pairs]


def _read_fused_rotary(node: ir.Node) -> Rotary:
    cos, sin, positions = (input_of(node, index) for index in (7, 8, 9))
    half = (dims_of(cos) or [None])[-1] if cos else None
    if not (cos and sin and positions and isinstance(half, int)):
        raise UnsupportedAttention(f"it is {node.op_type} already, and counts the positions by itself")
    interleaved = node.attributes.get_int("rotary_interleaved", 0)
    model_cos, model_sin = _find_model_angles(cos), _find_model_angles(sin)
    if (
        model_cos
        and model_sin
        and (reshape := get_producer(positions, "Reshape"))
        and get_producer(reshape.inputs[0], "Range")
    ):
        return Rotary(model_cos, model_sin, None, interleaved, 2 * half)
    return Rotary(cos, sin, positions, interleaved, 2 * half)


def _find_model_angles(table: ir.Value) -> ir.Value | None:
    """Find the model's per-token cosines or sines, from which `group_query_attention` built `table`."""
    padding = get_producer(table, "Pad")
    rows = get_producer(padding.inputs[0], "Reshape") if padding else None
    return rows.inputs[0] if rows else None
