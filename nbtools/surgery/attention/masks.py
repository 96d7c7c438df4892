"""Masks as numbers that are added to the scores, which is how the fused kernels take them."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.graph.values import dims_of, scalar_of
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.nodes import Nodes, made_by, shaped
from nbtools.surgery.attention.site import Site


def lowest(dtype: ir.DataType) -> np.ndarray:
    """What hides a key. Minus infinity would turn a row of padding, which sees no key at all, into NaN."""
    return np.array(dtype.min, dtype.numpy())


def hides(numbers: Any, dtype: ir.DataType) -> Any:
    """Some models scale their lowest number before they add it."""
    return numbers <= dtype.min / (4 if dtype.itemsize < 4 else 1e4)


def additive(mask: ir.Value, dtype: ir.DataType, nodes: Nodes) -> ir.Value:
    """A boolean mask or a bias, as a finite bias. Masks that were alike stay one value."""
    choice = made_by(mask, "Where")
    if choice and (fill := scalar_of(choice.inputs[2])) is not None and hides(fill, dtype):
        visible, bias = choice.inputs[0], None if scalar_of(choice.inputs[1]) == 0 else choice.inputs[1]
        result = where_visible(visible, bias, dtype, nodes, choice if bias or not visible else visible.producer())
    elif mask.dtype == ir.DataType.BOOL:
        result = where_visible(mask, None, dtype, nodes, mask.producer())
    else:
        result = nodes.op("Max", mask, lowest(dtype), at=mask.producer())
    result.type, result.shape = ir.TensorType(dtype), mask.shape
    return result


def where_visible(
    visible: ir.Value | None, bias: ir.Value | None, dtype: ir.DataType, nodes: Nodes, at: ir.Node | None = None
) -> ir.Value:
    return nodes.op("Where", visible, bias or np.zeros((), dtype.numpy()), lowest(dtype), at=at)


def padding_bias(mask: ir.Value, dtype: ir.DataType, nodes: Lengths) -> ir.Value:
    """All that is left of the mask for a kernel that knows the rest."""
    is_real = nodes.op("Unsqueeze", nodes.op("Cast", mask, to=ir.DataType.BOOL), [1, 2])
    each_query = nodes.op("Concat", [1, 1], nodes.new, [1], axis=0)
    return nodes.op("Expand", where_visible(is_real, None, dtype, nodes), each_query)


def whole_bias(site: Site, nodes: Lengths) -> ir.Value | None:
    """The bias of a site with a cache, with what its kernel hid by itself."""
    if not site.is_causal:
        return site.bias
    places = nodes.op("Unsqueeze", nodes.op("Add", nodes.count(nodes.new), nodes.past), [0, 1, 3])
    distances = nodes.op("Sub", places, nodes.count(nodes.total))
    visible = nodes.op("GreaterOrEqual", distances, 0)
    if site.window:
        visible = nodes.op("And", visible, nodes.op("Less", distances, site.window))
    return where_visible(visible, site.bias, site.dtype, nodes)


def with_every_score(bias: ir.Value, site: Site, keys: Any, nodes: Lengths) -> ir.Value:
    """The kernels broadcast over rows and heads, but not over the queries, nor over the `keys`."""
    dims, wanted = dims_of(bias) or [], [site.query.sizes["s"], keys]
    if len(dims) == 4 and dims[2:] == wanted:
        return bias
    if site.cache:
        sizes = [nodes.new, nodes.total]
    else:
        axes = [(each.value, each.order.index("s")) for each in (site.query, site.key)]
        sizes = [nodes.op("Shape", value, at=site.node, start=axis, end=axis + 1) for value, axis in axes]
    whole = nodes.op("Expand", bias, nodes.op("Concat", [1, 1], *sizes, at=site.node, axis=0), at=site.node)
    return shaped(whole, bias, [None, None, *wanted])
