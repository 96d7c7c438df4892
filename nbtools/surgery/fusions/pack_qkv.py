"""The `pack_qkv` surgery."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from nbtools.base.mapped_arrays import map_array
from nbtools.graph.analysis.attention import Operands, find_attention_operands, find_products_before
from nbtools.graph.analysis.linear_layers import Linear, get_array, get_stored_matrix, list_readers, match_linear
from nbtools.graph.provenance import MODULE, MODULE_CLASS, SOURCE, common_module, module_of, source_of
from nbtools.graph.values import name_of
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft
from nbtools.surgery.linear_nodes import LinearWriter

_PACKED = "its queries, keys and values come from one projection already"


@define
def pack_qkv(draft: Draft) -> None:
    """Compute an attention's queries, keys and values with one matrix product in place of three.

    All three read the same hidden state, so their weights are concatenated, and a `Split` divides the result. One
    wide product keeps the threads busier than three narrow ones. The new weight is named after the three, as in
    `self_attn.q_proj+k_proj+v_proj.weight`.
    """
    attentions: dict[tuple[ir.Value, ...], list[tuple[ir.Node, list[Linear]]]] = {}
    for node in draft.nodes():
        if (operands := find_attention_operands(node)) is None:
            continue
        if isinstance(found := _find_projections(operands), str):
            draft.skip(node, found)
        else:
            weights = tuple(value for linear in found for value in (linear.weight, linear.bias) if value)
            attentions.setdefault(weights, []).append((node, found))
    writer = LinearWriter(draft)
    for same_weights in attentions.values():
        _pack(draft, writer, same_weights)
    if not draft.matched and not draft.skipped:
        draft.skip(None, "it has no attention")


def _find_projections(operands: Operands) -> list[Linear] | str:
    """Return the query, key and value projections, or the reason why they cannot be packed."""
    if operands[1] is None:
        return _PACKED
    query, key, value = (next(filter(_has_weight, find_products_before(each)), None) for each in operands)
    if query is None:
        return "its queries come from no linear layer"
    if key is None or value is None:
        return "its keys and values are computed in advance, from another sequence"
    if len({query, key, value}) < 3:
        return _PACKED if query is key is value else "two of its three projections are one already"
    linears = [linear for product in (query, key, value) if (linear := match_linear(product))]
    if len(linears) < 3:
        return "its projections are quantized, or no plain matrix products; pack before quantizing"
    if len({linear.x for linear in linears}) > 1:
        return "its three projections do not read the same value"
    if len({(linear.product.graph, linear.matrix.dtype) for linear in linears}) > 1:
        return "its three projections differ in type, or lie in different subgraphs"
    return linears


def _has_weight(product: ir.Node) -> bool:
    """Tell a projection from the product of positions and frequencies behind a rotary embedding."""
    return product.op_type != "MatMul" or get_stored_matrix(product.inputs[1]) is not None


def _pack(draft: Draft, writer: LinearWriter, attentions: Sequence[tuple[ir.Node, list[Linear]]]) -> None:
    """Pack the projections of attentions that share their weights, as in ALBERT or a merged decoder's branches."""
    products = {linear.product for _, linears in attentions for linear in linears}
    if any(list_readers(linear.weight) - products for linear in attentions[0][1]):
        for node, _ in attentions:
            draft.skip(node, "another layer shares one of its weights, which would then be stored twice")
        return
    weight, bias = _concatenate_weights(draft, attentions[0][1])
    for node, linears in attentions:
        first = linears[0]
        write = writer.gemm if first.product.op_type == "Gemm" else writer.matmul
        anchor = _create_anchor(node, linears)
        pieces = writer.split(write(first.x, weight, bias, anchor), [linear.width for linear in linears], anchor)
        for linear, piece in zip(linears, pieces, strict=True):
            draft.replace(linear.y, piece)
        draft.done()


def _create_anchor(attention: ir.Node, linears: Sequence[Linear]) -> ir.Node:
    """Add a dead node in the innermost module around the three projections, for the new nodes to be placed beside."""
    first = linears[0].product
    module = common_module(module_of(linear.product) for linear in linears)
    node = ir.node("Identity", [linears[0].x], metadata_props={MODULE: module, SOURCE: source_of(first)})
    if module_of(attention) == module and MODULE_CLASS in attention.metadata_props:
        node.metadata_props[MODULE_CLASS] = attention.metadata_props[MODULE_CLASS]
    first.append(node)
    return node


def _concatenate_weights(draft: Draft, linears: Sequence[Linear]) -> tuple[ir.Value, ir.Value | None]:
    """Add the packed weight, and the packed bias if any projection has one."""
    paths = [module_of(linear.product) or name_of(linear.weight) for linear in linears]
    parent = common_module(paths)
    name = ".".join(filter(None, [parent, "+".join(path[len(parent) :].lstrip(".") for path in paths).strip("+")]))
    matrix = np.ascontiguousarray(np.concatenate([linear.matrix for linear in linears], axis=1))
    weight = draft.constant(f"{name}.weight", ir.Tensor(map_array(matrix)))
    if all(linear.bias is None for linear in linears):
        return weight, None
    # In some models the keys have no bias, though the queries and values do.
    biases = [get_array(each.bias).ravel() if each.bias else np.zeros(each.width, matrix.dtype) for each in linears]
    return weight, draft.constant(f"{name}.bias", np.concatenate(biases))
