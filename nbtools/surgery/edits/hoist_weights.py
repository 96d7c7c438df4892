from __future__ import annotations

from nbtools.graph.values import is_large, large_weights, name_of
from nbtools.graph.weights import Contents, literal_of
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft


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
                draft.skip(value.producer(), f"{value.name} is an output of its subgraph, and has to be made there")
                continue
            number = contents.number(tensor)
            if number not in hoisted:
                hoisted[number] = draft.constant(name_of(value), tensor)
            draft.replace(value, hoisted[number])
            graph.initializers.pop(name_of(value), None)
            draft.done()
    if not draft.matched and not draft.skipped:
        draft.skip(None, "no subgraph of it holds a weight")
