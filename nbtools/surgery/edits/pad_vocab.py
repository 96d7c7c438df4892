"""The `pad_vocab` surgery."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
import onnx_ir as ir
from pydantic import Field

from nbtools.bundle.roles import Role
from nbtools.graph.analysis.attention import find_products_before
from nbtools.graph.analysis.linear_layers import Linear, get_array, list_readers, match_linear
from nbtools.graph.values import dims_of, name_of
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.perform import BundleEditor

# By the id of a weight's storage: that storage, kept alive so that its id stays unique, and the padded tensor.
PaddedWeights = dict[int, tuple[object, ir.Tensor]]


@define_whole("exact")
def pad_vocab(editor: BundleEditor, multiple: Annotated[int, Field(ge=1, le=4096)] = 8) -> None:
    """Pad the weight of the LM head with zeros, until the vocabulary size is a multiple of 8.

    GPUs multiply half-precision matrices fastest when each size is a multiple of 8, and GPT-2 has 50,257 tokens. A
    `Slice` right after the product drops the extra columns, so those tokens can never be chosen, and the logits keep
    their shape. A tied embedding is padded too, and stays one array.

    Args:
        multiple: The number that the padded vocabulary size is a multiple of.
    """
    padded: PaddedWeights = {}
    bundle = editor.bundle
    with_logits = [part for part in bundle if bundle.named(part, Role.LOGITS, Role.LAST_LOGITS)]
    for part in with_logits:
        with editor.editing(part) as draft:
            _pad_logits(draft, multiple, padded)
    for part in (part for part in bundle if padded and part not in with_logits):
        with editor.editing(part) as draft:
            _share_padded_embedding(draft, padded)
    if not with_logits:
        editor.skip("it has no decoder's logits")


def _pad_logits(draft: Draft, multiple: int, padded: PaddedWeights) -> None:
    logits = draft.port(Role.LOGITS) or draft.port(Role.LAST_LOGITS)
    assert logits is not None
    products = _find_head_products(logits)
    linears = [linear for product in products if (linear := match_linear(product))]
    if not products or len(linears) < len(products) or not all(each.weight.is_initializer() for each in linears):
        reason = "its logits come from no plain matrix product with a weight; pad before quantizing"
        draft.skip(products[0] if products else logits.producer(), reason)
        return
    first = linears[0]
    size, extra = first.width, -first.width % multiple
    others = {node for linear in linears for node in list_readers(linear.weight)} - set(products)
    if not extra:
        draft.skip(first.product, f"its vocabulary of {size:,} is a multiple of {multiple} already")
    elif not all(first.is_transposed and _is_lookup(node, first.weight) for node in others):
        draft.skip(first.product, "another layer shares its weight, which would then be stored twice")
    else:
        for weight, is_transposed in {(linear.weight, linear.is_transposed) for linear in linears}:
            _pad_weight(weight, 0 if is_transposed else 1, extra, padded)
        for linear in linears:
            _slice_off_padding(draft, linear, size, extra)
        draft.done()


def _find_head_products(logits: ir.Value) -> list[ir.Node]:
    """Find the matrix product that computes the logits. A merged decoder has one in each branch."""
    producer = logits.producer()
    if producer is None or producer.op_type != "If":
        return find_products_before(logits)[:1]
    branches = [attribute.as_graph() for attribute in producer.attributes.values()]
    return [product for branch in branches for product in _find_head_products(branch.outputs[logits.index() or 0])]


def _is_lookup(node: ir.Node, table: ir.Value) -> bool:
    return node.op_type == "Gather" and node.inputs[0] is table and node.attributes.get_int("axis", 0) == 0


def _pad_weight(weight: ir.Value, axis: int, extra: int, padded: PaddedWeights) -> None:
    assert weight.const_value is not None
    storage = weight.const_value.raw
    if id(storage) not in padded:
        array = np.ascontiguousarray(np.pad(get_array(weight), [(0, extra * (each == axis)) for each in (0, 1)]))
        padded[id(storage)] = storage, ir.Tensor(array)
    _set_tensor(weight, padded[id(storage)][1])


def _set_tensor(weight: ir.Value, tensor: ir.Tensor) -> None:
    weight.const_value, weight.shape = ir.Tensor(tensor.raw, name=weight.name), ir.Shape(tensor.shape)
    for node in (node for node in weight.consumers() if node.op_type == "Transpose"):
        node.outputs[0].shape = ir.Shape(tensor.shape.numpy()[::-1])


def _slice_off_padding(draft: Draft, linear: Linear, size: int, extra: int) -> None:
    """Replace the product with one of the padded width, followed by a `Slice` to the real vocabulary."""
    product = linear.product
    if linear.bias is not None and linear.bias in product.inputs:
        bias = np.pad(get_array(linear.bias).ravel(), (0, extra))
        product.replace_input_with(2, draft.constant(f"{name_of(linear.bias)}_padded", bias))
    attributes: dict[str, Any] = dict(product.attributes)
    wide = draft.builder.op(product.op_type, *product.inputs, at=product, **attributes)
    bounds = [draft.constant(f"vocabulary_{name}", [at]) for name, at in (("starts", 0), ("ends", size), ("axes", -1))]
    dims = dims_of(product.outputs[0])
    wide.type, wide.shape = product.outputs[0].type, ir.Shape([*dims[:-1], size + extra]) if dims else None
    draft.replace(product.outputs[0], draft.builder.op("Slice", wide, *bounds, at=product))


def _share_padded_embedding(draft: Draft, padded: PaddedWeights) -> None:
    """Give an encoder the padded tied embedding too, so that it is stored once. It never reads the new rows."""
    for weight in draft.graph.initializers.values():
        found = padded.get(id(weight.const_value.raw)) if weight.const_value is not None else None
        has_more_rows = found is not None and found[1].shape[1] == get_array(weight).shape[1]
        if found and has_more_rows and all(_is_lookup(node, weight) for node in weight.consumers()):
            _set_tensor(weight, found[1])
