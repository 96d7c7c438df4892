"""The `pooled_token_only` surgery."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from nbtools.graph.analysis.packing import Mark, set_mark
from nbtools.graph.analysis.token_wise import LINEAR_LAYERS, TokenAxes
from nbtools.graph.values import constant_of, dims_of, is_unnamed_dim, name_of, scalar_of
from nbtools.surgery.attention.nodes import AttentionBuilder, shaped
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft

# These two indices mean the same token once it is the only one left.
_FIRST_OR_LAST = (0, -1)


@define
def pooled_token_only(draft: Draft) -> None:
    """Finish the last block for the pooled token alone, in a model whose head reads only its first or last token.

    A classifier such as ViT or BERT reads the `[CLS]` token. After the last attention no token affects another, so the
    output projection, the MLP and the norms that follow it need only that one. They are three quarters of a block.
    """
    nodes = AttentionBuilder(draft)
    for pick in [node for node in draft.graph if picks_an_end_token(node)]:
        hidden = pick.inputs[0]
        assert hidden is not None
        axes = TokenAxes(*(size for size in (dims_of(hidden) or [])[:2] if size is not None))
        feeding = _find_feeding_nodes(draft.graph, pick, axes)
        if axes.length == 1:
            draft.skip(pick, "it picks from one token only")
        elif any(node.op_type in LINEAR_LAYERS for node in feeding):
            _narrow_nodes(feeding, pick, axes, nodes)
            draft.done()
        else:
            draft.skip(pick, "no linear layer computes for this token alone; an output may need all of them")
    if not draft.matched and not draft.skipped:
        draft.skip(None, "nothing in it picks the first or the last token")


def picks_an_end_token(node: ir.Node) -> bool:
    """Tell whether `node` gathers the first or the last token of a value of the shape (batch, length, width)."""
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 1 or node.inputs[0] is None:
        return False
    dims = dims_of(node.inputs[0]) or []
    return len(dims) == 3 and not any(map(is_unnamed_dim, dims)) and scalar_of(node.inputs[1]) in _FIRST_OR_LAST


def _find_feeding_nodes(graph: ir.Graph, pick: ir.Node, axes: TokenAxes) -> dict[ir.Node, list[int]]:
    """Find the token-wise nodes whose results reach nothing but `pick`, each with the indices of its token inputs."""
    found = {pick: [0]}
    for node in reversed(graph):
        results = [value for value in node.outputs if name_of(value)]
        uses = [use for value in results for use in value.uses()]
        is_private = uses and all(index in found.get(reader, ()) for reader, index in uses)
        if is_private and not any(value.is_graph_output() for value in results):
            indices = axes.find_token_inputs(node)
            if indices and all(axes.count_leading(value) == 2 for value in (results[0], node.inputs[indices[0]])):
                found[node] = indices
    del found[pick]
    return found


def _narrow_nodes(
    feeding: Mapping[ir.Node, list[int]], pick: ir.Node, axes: TokenAxes, nodes: AttentionBuilder
) -> None:
    index = constant_of(pick.inputs[1])
    assert index is not None
    for node, positions in feeding.items():
        for position in positions:
            if (value := node.inputs[position]) and value.producer() not in feeding:
                token = nodes.op("Gather", value, index.numpy().reshape(1), at=value.producer() or node, axis=1)
                node.replace_input_with(position, set_mark(_keep_one_token(token, value), Mark.POOL))
        if node.op_type == "Reshape":
            node.attributes.pop("allowzero", None)
            node.replace_input_with(1, nodes.constant([0, 0, *axes.get_feature_sizes(node.outputs[0])]))
    for value in (value for node in feeding for value in node.outputs if name_of(value)):
        _keep_one_token(value, value)


def _keep_one_token(value: ir.Value, like: ir.Value) -> ir.Value:
    batch, _, *features = dims_of(like) or []
    return shaped(value, like, [batch, 1, *features])
