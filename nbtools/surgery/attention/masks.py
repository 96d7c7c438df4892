"""Attention masks in additive form, as a bias on the scores, which is how the fused kernels take them."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.graph.values import dims_of, scalar_of
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.nodes import AttentionBuilder, get_producer, shaped
from nbtools.surgery.attention.site import Site


def get_mask_value(dtype: ir.DataType) -> np.ndarray:
    """Return the bias that masks a key. Minus infinity would turn a padding row, which sees no key, into NaN."""
    return np.array(dtype.min, dtype.numpy())


def is_masking_value(numbers: np.ndarray | float, dtype: ir.DataType) -> Any:
    """Test which `numbers` are low enough to mask a key. Some models scale the lowest number before they add it."""
    return numbers <= dtype.min / (4 if dtype.itemsize < 4 else 1e4)


def to_additive_mask(mask: ir.Value, dtype: ir.DataType, nodes: AttentionBuilder) -> ir.Value:
    """Convert a boolean mask or a bias to a finite bias. Layers that shared a mask still share the result."""
    where = get_producer(mask, "Where")
    if where and (fill := scalar_of(where.inputs[2])) is not None and is_masking_value(fill, dtype):
        visible, bias = where.inputs[0], None if scalar_of(where.inputs[1]) == 0 else where.inputs[1]
        result = select_bias(visible, bias, dtype, nodes, where if bias or not visible else visible.producer())
    elif mask.dtype == ir.DataType.BOOL:
        result = select_bias(mask, None, dtype, nodes, mask.producer())
    else:
        result = nodes.op("Max", mask, get_mask_value(dtype), at=mask.producer())
    result.type, result.shape = ir.TensorType(dtype), mask.shape
    return result


def select_bias(
    visible: ir.Value | None,
    bias: ir.Value | None,
    dtype: ir.DataType,
    nodes: AttentionBuilder,
    at: ir.Node | None = None,
) -> ir.Value:
    """Compute `bias`, or 0, where `visible` is true, and the mask value elsewhere."""
    return nodes.op("Where", visible, bias or np.zeros((), dtype.numpy()), get_mask_value(dtype), at=at)


def build_padding_bias(mask: ir.Value, dtype: ir.DataType, nodes: Lengths) -> ir.Value:
    """Compute a bias that masks only the padding, for a kernel that applies the causal mask itself."""
    is_real = nodes.op("Unsqueeze", nodes.op("Cast", mask, to=ir.DataType.BOOL), [1, 2])
    shape = nodes.op("Concat", [1, 1], nodes.new, [1], axis=0)
    return nodes.op("Expand", select_bias(is_real, None, dtype, nodes), shape)


def build_full_bias(site: Site, nodes: Lengths) -> ir.Value | None:
    """Compute the full bias of a site with a KV cache, including any causal mask and window that its kernel applied."""
    if not site.is_causal:
        return site.bias
    positions = nodes.op("Unsqueeze", nodes.op("Add", nodes.count(nodes.new), nodes.past), [0, 1, 3])
    distances = nodes.op("Sub", positions, nodes.count(nodes.total))
    visible = nodes.op("GreaterOrEqual", distances, 0)
    if site.window:
        visible = nodes.op("And", visible, nodes.op("Less", distances, site.window))
    return select_bias(visible, site.bias, site.dtype, nodes)


def expand_bias(bias: ir.Value, site: Site, key_length: int | str | None, nodes: Lengths) -> ir.Value:
    """Expand `bias` over the queries and the keys. The kernels broadcast only over the batch and the heads."""
    dims, wanted = dims_of(bias) or [], [site.query.sizes["s"], key_length]
    if len(dims) == 4 and dims[2:] == wanted:
        return bias
    if site.cache:
        sizes = [nodes.new, nodes.total]
    else:
        axes = [(each.value, each.layout.index("s")) for each in (site.query, site.key)]
        sizes = [nodes.op("Shape", value, at=site.node, start=axis, end=axis + 1) for value, axis in axes]
    expanded = nodes.op("Expand", bias, nodes.op("Concat", [1, 1], *sizes, at=site.node, axis=0), at=site.node)
    return shaped(expanded, bias, [None, None, *wanted])
