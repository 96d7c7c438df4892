"""Find the attentions of a graph, in whichever form they are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from nbtools.graph.analysis.attention import operands_of
from nbtools.graph.values import dims_of
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.attention.masks import additive, with_every_score
from nbtools.surgery.attention.nodes import Nodes, input_of, made_by, shaped
from nbtools.surgery.attention.operands import BY_HEAD, Operand, destination, flat_operand, origin
from nbtools.surgery.attention.rotary import Rotary, unrotated
from nbtools.surgery.attention.site import GROUP_QUERY, MASKED, MULTI_HEAD, Cache, Site, Unfit
from nbtools.surgery.attention.spelled_out import formula_around

# Where each kernel takes its bias, its past key and its table of beams.
_INPUTS = {MULTI_HEAD: (5, 6, 9), MASKED: (4, 5, 9), GROUP_QUERY: (10, 3, None)}
# What each can do beyond a `Site`: add a projection's bias, take a mask apart, sink or normalize heads.
_FURTHER_INPUTS = {MULTI_HEAD: (3, 4), MASKED: (3, 10), GROUP_QUERY: (11, 12, 13, 14, 15)}
_UNKNOWN_HEADS = "its heads cannot be made out from the reshapes around it; if shapes are missing, try infer_shapes()"


def attentions(nodes: Lengths) -> Iterator[tuple[ir.Node, Site | Unfit]]:
    """Each attention, or why it cannot be read. Reading adds nodes, which go again unless the site is rewritten."""
    for node in [node for node in nodes.draft.nodes() if operands_of(node)]:
        try:
            yield node, _site(node, nodes)
        except Unfit as unfit:
            yield node, unfit


def _site(node: ir.Node, nodes: Lengths) -> Site:
    if node.op_type == "Softmax":
        return _spelled_out(node, nodes)
    if node.domain and node.op_type not in _INPUTS:
        raise Unfit(f"it is {node.op_type} already")
    if any(value.uses() or value.is_graph_output() for value in node.outputs[3:]):
        raise Unfit("its attention weights are an output")
    site = _fused(node, nodes) if node.domain else _standard(node, nodes)
    return replace(site, softcap=node.attributes.get_float("softcap", 0.0))


def _standard(node: ir.Node, nodes: Lengths) -> Site:
    if any(node.inputs[4:]) or any(len(dims_of(each) or []) == 3 for each in node.inputs[:3] if each):
        raise Unfit("it is an Attention node that parts the heads or keeps the cache by itself")
    query, key = (origin(each, BY_HEAD, scalable=True) for each in node.inputs[:2])
    site = _joined(node, query, key, origin(node.inputs[2], BY_HEAD), node.outputs[0])
    scale = node.attributes.get_float("scale") or site.query.head_size**-0.5
    site = replace(site, scale=site.scale * scale, is_causal=bool(node.attributes.get_int("is_causal", 0)))
    site = _completed(site, input_of(node, 3), nodes)
    if site.is_causal and (site.cache or site.query.sizes["s"] != site.key.sizes["s"]):
        raise Unfit("its is_causal counts from the first key, and the fused kernels count from the last")
    return site


def _spelled_out(softmax: ir.Node, nodes: Lengths) -> Site:
    formula = formula_around(softmax, nodes)
    query, key = formula.scores.inputs
    operands = origin(query, BY_HEAD, scalable=True), origin(key, "bhds", scalable=True)
    site = _joined(softmax, *operands, origin(formula.mix.inputs[1], BY_HEAD), formula.mix.outputs[0])
    site = replace(site, scale=site.scale * formula.scale, softcap=formula.softcap)
    return _completed(site, formula.bias(site.query.heads, nodes), nodes)


def _joined(node: ir.Node, query: Operand | None, key: Operand | None, value: Operand | None, output: ir.Value) -> Site:
    if not (query and key and value) or not (result := destination(output, {**query.sizes, "d": value.head_size})):
        raise Unfit(_UNKNOWN_HEADS)
    if query.value.dtype == ir.DataType.DOUBLE:
        raise Unfit("it computes in double precision, for which there is no fused kernel")
    if key.heads != value.heads or query.heads % key.heads or query.sizes["b"] != key.sizes["b"]:
        raise Unfit("its queries, keys and values do not have matching rows and heads")
    return Site(node, query, key, value, result, query.scale * key.scale)


def _completed(site: Site, mask: ir.Value | None, nodes: Lengths) -> Site:
    keys = site.key.sizes["s"]
    site = _with_cache_and_rotary(site, nodes)
    bias = mask and with_every_score(additive(mask, site.dtype, nodes), site, keys, nodes)
    return replace(site, bias=bias)


def _with_cache_and_rotary(site: Site, nodes: Lengths) -> Site:
    key, value = _appended(site.key), _appended(site.value)
    if key and value:
        site = replace(
            site, key=key[1], value=value[1], cache=Cache((key[0], value[0]), (site.key.value, site.value.value))
        )
    if site.cache:
        nodes.learn(site.query.flat(nodes, site.node), site.cache.past[0])
    if site.rotary:
        return site
    query, new_key, rotary = unrotated(site.query, site.key)
    return replace(site, query=query, key=new_key, rotary=rotary)


def _appended(whole: Operand) -> tuple[ir.Value, Operand] | None:
    """The past and the new entries, if `whole` joins them and leaves the graph as the present."""
    join = made_by(whole.value, "Concat")
    if join is None or whole.order != BY_HEAD or len(join.inputs) != 2 or not whole.value.is_graph_output():
        return None
    past, new = join.inputs[0], origin(join.inputs[1], BY_HEAD)
    is_along_time = join.attributes.get_int("axis", 0) % 4 == LENGTH_AXIS
    return (past, new) if past and new and new.heads == whole.heads and is_along_time else None


def _fused(node: ir.Node, nodes: Lengths) -> Site:
    if any(input_of(node, index) for index in _FURTHER_INPUTS[node.op_type]):
        raise Unfit(f"it is {node.op_type} already, with inputs that the other kernels lack")
    settings, (bias_at, past_at, table_at) = node.attributes, _INPUTS[node.op_type]
    query, key, value = _fused_operands(node, nodes)
    if not (query and key and value) or not (result := flat_operand(node.outputs[0], query.heads)):
        raise Unfit(_UNKNOWN_HEADS)
    bias, past_key, past_value = (input_of(node, index) for index in (bias_at, past_at, past_at + 1))
    if table_at and input_of(node, table_at) and (by_prompt := made_by(bias, "Gather")):
        bias = by_prompt.inputs[0]
    cache = Cache((past_key, past_value), (node.outputs[1], node.outputs[2])) if past_key and past_value else None
    is_grouped, window = node.op_type == GROUP_QUERY, settings.get_int("local_window_size", -1)
    site = Site(
        *(node, query, key, value, result),
        scale=settings.get_float("scale") or query.head_size**-0.5,
        bias=bias,
        is_causal=bool(settings.get_int("causal", 1) if is_grouped else settings.get_int("unidirectional", 0)),
        window=window if window > 0 else None,
        rotary=_fused_rotary(node) if settings.get_int("do_rotary", 0) else None,
        cache=cache,
    )
    return _with_cache_and_rotary(site, nodes)


def _fused_operands(node: ir.Node, nodes: Nodes) -> list[Operand | None]:
    heads = node.attributes.get_int("num_heads", 1)
    counts = [heads, *[node.attributes.get_int("kv_num_heads", heads)] * 2]
    values = [input_of(node, index) for index in range(3)]
    if values[1] is None and values[0] and (packed := flat_operand(values[0], sum(counts))):
        widths = [count * packed.head_size for count in counts]
        split = nodes.draft.add("Split", [packed.value, nodes.constant(widths)], beside=node, outputs=3, axis=-1)
        pieces = zip(split.outputs, widths, strict=True)
        values = [shaped(piece, packed.value, [*packed.flat_dims[:2], width]) for piece, width in pieces]
    pairs = zip(values, counts, strict=True)
    return [(flat_operand(value, count) if value else None) or origin(value, BY_HEAD) for value, count in pairs]


def _fused_rotary(node: ir.Node) -> Rotary:
    cos, sin, positions = (input_of(node, index) for index in (7, 8, 9))
    half = (dims_of(cos) or [None])[-1] if cos else None
    if not (cos and sin and positions and isinstance(half, int)):
        raise Unfit(f"it is {node.op_type} already, and counts the positions by itself")
    interleaved, own_cos, own_sin = node.attributes.get_int("rotary_interleaved", 0), *map(_own_angles, (cos, sin))
    if own_cos and own_sin and (places := made_by(positions, "Reshape")) and made_by(places.inputs[0], "Range"):
        return Rotary(own_cos, own_sin, None, interleaved, 2 * half)
    return Rotary(cos, sin, positions, interleaved, 2 * half)


def _own_angles(table: ir.Value) -> ir.Value | None:
    """The model's angles for each token, of which `group_query_attention` made `table`."""
    padding = made_by(table, "Pad")
    rows = made_by(padding.inputs[0], "Reshape") if padding else None
    return rows.inputs[0] if rows else None
