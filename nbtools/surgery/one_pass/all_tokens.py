"""Compute all tokens again, for the surgeries that need a graph's values in the shapes that PyTorch gives them."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.graph.analysis.packing import Mark, count_packed_axes, find_marked, find_mask
from nbtools.graph.tidy import tidy
from nbtools.graph.values import dims_of
from nbtools.surgery.attention.nodes import AttentionBuilder, get_producer, shaped
from nbtools.surgery.builder import Dims
from nbtools.surgery.draft import Draft
from nbtools.surgery.one_pass.packing import SWAP_HEADS, TokenSizes
from nbtools.surgery.one_pass.pooled_token_only import picks_an_end_token
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import fill_in_shapes


def restore_all_tokens(editor: BundleEditor, part: str) -> None:
    """Revert `remove_padding` and `pooled_token_only` in one graph, with a note. Without them it stays as it is."""
    graph = editor.bundle[part].graph
    if find_mask(graph) or find_marked(graph, Mark.POOL):
        with editor.editing(part) as draft:
            restore_padding(draft)
            _restore_unpooled_tokens(draft)
        editor.notes.append("All tokens are computed again, padding included, so that values have PyTorch's shapes.")


def restore_padding(draft: Draft) -> None:
    """Compute every position again. Outputs keep their zeros at the padding."""
    graph = draft.graph
    if (mask := find_mask(graph)) is None:
        return
    fill_in_shapes(draft)
    sizes = TokenSizes(draft, mask)
    padded = {2: [sizes.axes.batch, sizes.axes.length], 1: [sizes.axes.merged[0]]}
    for node in list(graph):
        for value, count in ((value, count) for value in node.outputs if (count := count_packed_axes(value))):
            dims = [*padded[count], *(dims_of(value) or [])[count:]]
            value.shape = ir.Shape(dims)
            if node.op_type == "Reshape" and sizes.can_compute_shape(dims):
                node.replace_input_with(1, sizes.compute_shape(dims))
    for mark in (Mark.PACK, Mark.PACK_HEADS, Mark.UNPACK, Mark.UNPACK_HEADS):
        for gather in find_marked(graph, mark):
            draft.replace(gather.outputs[0], _rearrange(gather, mark in (Mark.PACK_HEADS, Mark.UNPACK_HEADS), sizes))
    for node in find_marked(graph, Mark.BIAS):
        _bypass_node(node, 1)
    tidy(draft.model)


def _restore_unpooled_tokens(draft: Draft) -> None:
    """Remove each early pick, and widen the values from there to the model's own pick."""
    nodes, picks = AttentionBuilder(draft), find_marked(draft.graph, Mark.POOL)
    # For each value of one token, a value that has the batch and the length that it is to get.
    wide = {pick.outputs[0]: pick.inputs[0] for pick in picks}
    fill_in_shapes(draft)
    for node in list(draft.graph):
        like = next((wide[value] for value in node.inputs if value in wide), None)
        if like is None or node.op_type == "Shape" or picks_an_end_token(node):
            continue
        for value in node.outputs:
            wide[value], dims = like, dims_of(value) or []
            has_token_axes = len(dims) > 2 and dims[1] == 1
            value.shape = ir.Shape([*(dims_of(like) or [])[:2], *dims[2:]]) if has_token_axes else None
            if node.op_type == "Reshape" and len(dims) > 1:
                leading = nodes.op("Gather", nodes.op("Shape", like, at=node), [0, 1], at=node)
                features = [size if isinstance(size, int) else -1 for size in dims[1 + has_token_axes :]]
                node.replace_input_with(
                    1, nodes.op("Concat", leading if has_token_axes else [-1], features, at=node, axis=0)
                )
    for pick in picks:
        _bypass_node(pick, 0)


def _bypass_node(node: ir.Node, index: int) -> None:
    source = node.inputs[index]
    assert source is not None
    node.outputs[0].replace_all_uses_with(source)


def _rearrange(gather: ir.Node, swaps_heads: bool, sizes: TokenSizes) -> ir.Value:
    """Write what `gather` does when no token is left out, as a reshape and perhaps a transpose."""
    rows, dims = gather.inputs[0], dims_of(gather.outputs[0]) or []
    assert rows is not None
    wanted: Dims = [dims[axis] for axis in SWAP_HEADS] if swaps_heads else dims
    flatten = get_producer(rows, "Reshape")
    value = flatten.inputs[0] if flatten else None
    if value is None or dims_of(value) != wanted:
        value = shaped(sizes.op("Reshape", rows, sizes.compute_shape(wanted), at=gather), rows, wanted)
    return shaped(sizes.op("Transpose", value, at=gather, perm=SWAP_HEADS), rows, dims) if swaps_heads else value
