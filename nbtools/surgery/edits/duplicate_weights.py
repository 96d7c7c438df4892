"""The `share_weights` and `hoist_weights` surgeries, which remove copies of a weight."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.graph.values import is_large, large_weights, name_of
from nbtools.graph.weights import Contents, literal_of, share_storage
from nbtools.surgery.definition import define, define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.perform import BundleEditor


@define_whole("exact")
def share_weights(editor: BundleEditor) -> None:
    """Store equal weights once, within a graph and across the graphs of a model.

    Other exporters often write a tied embedding twice, once as it is and once transposed for the logits, and give an
    encoder and a decoder a copy each. Copies in one graph become one initializer, with a `Transpose` where needed.
    Copies in different graphs become one array, which is saved once. A fresh `nb.export` has no such copies.
    """
    finished: list[ir.Model] = []
    for part in editor.bundle:
        with editor.editing(part) as draft:
            for graph in draft.model.graphs():
                _merge_copies(draft, graph)
            draft.matched += len(share_storage([*finished, draft.model]))
        finished.append(draft.model)
    if not editor.matched:
        editor.skip("each of its weights is stored once already")


def _merge_copies(draft: Draft, graph: ir.Graph) -> None:
    """Merge the weights of one graph that are equal, or transposes of each other."""
    contents = Contents()
    originals: dict[int, ir.Value] = {}
    # Embeddings come first and are the copies that stay, so that a lookup never needs a transpose.
    weights = sorted(large_weights(graph), key=lambda pair: all(n.op_type != "Gather" for n in pair[0].consumers()))
    for value, tensor in weights:
        if value.is_graph_input() or value.is_graph_output() or not value.uses():
            continue
        same = originals.get(contents.number(tensor))
        if same is None and len(tensor.shape) == 2:
            transposed = originals.get(contents.number(ir.Tensor(tensor.numpy().T, tensor.dtype)))
            same = transposed and _add_transpose(graph, transposed)
        if same is None:
            originals[contents.number(tensor)] = value
        else:
            draft.replace(value, same)
            del graph.initializers[str(value.name)]
            draft.done()


def _add_transpose(graph: ir.Graph, weight: ir.Value) -> ir.Value:
    node = ir.node("Transpose", [weight], {"perm": [1, 0]})
    graph.append(node)
    return node.outputs[0]


@define
def hoist_weights(draft: Draft) -> None:
    """Move the weights of subgraphs to the main graph, where equal ones become one.

    The branches of an `If` and the body of a `Loop` can each hold their own copy of a weight, as merged decoders from
    other exporters do. A subgraph can read from the graph around it, so one copy there serves them all.
    """
    contents = Contents()
    hoisted = {
        contents.number(tensor): value for value, tensor in large_weights(draft.graph) if not value.is_graph_input()
    }
    for graph in list(draft.graph.subgraphs()):
        constants = [(node.outputs[0], literal_of(node)) for node in graph]
        for value, tensor in (*large_weights(graph), *constants):
            if tensor is None or not is_large(tensor) or value.is_graph_input():
                continue
            if value.is_graph_output():
                draft.skip(value.producer(), f"{value.name} is an output of its subgraph, and has to be defined there")
                continue
            number = contents.number(tensor)
            if number not in hoisted:
                hoisted[number] = draft.constant(name_of(value), tensor)
            draft.replace(value, hoisted[number])
            graph.initializers.pop(name_of(value), None)
            draft.done()
    if not draft.matched and not draft.skipped:
        draft.skip(None, "no subgraph of it holds a weight")
