"""One attention over a static cache. `places` holds each row's position, and `bias` spans the whole buffer."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nbtools.surgery.attention.kernels import install, replace_result
from nbtools.surgery.attention.lengths import LENGTH_AXIS, Lengths
from nbtools.surgery.attention.nodes import Nodes
from nbtools.surgery.attention.site import GROUP_QUERY, Site


def attend_in_the_kernel(site: Site, places: ir.Value, bias: ir.Value, length: int, nodes: Lengths) -> None:
    assert site.cache is not None
    operands = [each.flat(nodes, site.node) for each in (site.query, site.key, site.value)]
    inputs = [
        *operands,
        *site.cache.past,
        nodes.int32(places),
        nodes.constant(np.int32(length)),
        None,
        None,
        None,
        bias,
    ]
    install(site, GROUP_QUERY, inputs, nodes, num_heads=site.query.heads, kv_num_heads=site.key.heads, **site.scaling)


def scatter_and_attend(site: Site, places: ir.Value, bias: ir.Value, is_plain: bool, nodes: Nodes) -> None:
    """A plain `bias` is the same for all heads."""
    assert site.cache is not None
    at = site.node
    heads, group = site.key.heads, site.query.heads // site.key.heads
    # With a single token, parting the heads moves no number. The queries that share a key stand in for a sequence,
    # so that the kernel reads that key once for all of them.
    query, *new = (
        nodes.op("Reshape", each.flat(nodes, at), [0, heads, -1, each.head_size], at=at)
        for each in (site.query, site.key, site.value)
    )
    if group > 1:
        bias = _by_group(bias, 1 if is_plain else heads, group, nodes)
    buffers = [
        nodes.op("TensorScatter", past, entry, places, at=at, axis=LENGTH_AXIS)
        for past, entry in zip(site.cache.past, new, strict=True)
    ]
    attended = nodes.op("Attention", query, *buffers, bias, at=at, **site.scaling)
    replace_result(site, nodes.op("Reshape", attended, [0, 1, -1], at=at), nodes)
    for present, buffer in zip(site.cache.present, buffers, strict=True):
        nodes.draft.replace(present, buffer)


def _by_group(bias: ir.Value, heads: int, group: int, nodes: Nodes) -> ir.Value:
    return nodes.op("Reshape", nodes.op("Expand", bias, [1, heads * group, 1, 1]), [0, heads, group, -1])
