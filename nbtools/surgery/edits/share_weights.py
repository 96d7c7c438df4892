from __future__ import annotations

import onnx_ir as ir

from nbtools.graph.values import large_weights
from nbtools.graph.weights import Contents, share_storage
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.perform import BundleEditor


@define_whole("exact")
def share_weights(editor: BundleEditor) -> None:
    """Store equal weights once, within a graph and across the parts of a model.

    Other exporters often write a tied embedding twice, once as it is and once transposed for the logits, and give an
    encoder and a decoder a copy each. Copies in one graph become one initializer, with a `Transpose` where needed.
    Copies in different parts become one array, which is saved once. A fresh export of ours has no such copies.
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
    contents, firsts = Contents(), dict[int, ir.Value]()
    # An embedding comes first, so that its lookup never waits on a transpose.
    weights = sorted(large_weights(graph), key=lambda pair: all(n.op_type != "Gather" for n in pair[0].consumers()))
    for value, tensor in weights:
        if value.is_graph_input() or value.is_graph_output() or not value.uses():
            continue
        same = firsts.get(contents.number(tensor))
        if same is None and len(tensor.shape) == 2:
            flipped = firsts.get(contents.number(ir.Tensor(tensor.numpy().T, tensor.dtype)))
            same = flipped and _transposed(graph, flipped)
        if same is None:
            firsts[contents.number(tensor)] = value
        else:
            draft.replace(value, same)
            del graph.initializers[str(value.name)]
            draft.done()


def _transposed(graph: ir.Graph, weight: ir.Value) -> ir.Value:
    node = ir.node("Transpose", [weight], {"perm": [1, 0]})
    graph.append(node)
    return node.outputs[0]
