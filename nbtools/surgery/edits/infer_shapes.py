"""The `infer_shapes` surgery."""

from __future__ import annotations

from nbtools.graph.provenance import INFERRED, count_inferred_modules
from nbtools.graph.values import is_described
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft
from nbtools.surgery.shaping import run_shape_inference


@define
def infer_shapes(draft: Draft) -> None:
    """Infer the type and shape of every value that lacks one.

    Many files describe only their inputs and outputs, so Netron shows bare arrows and a fusion cannot tell a residual
    add from a broadcast. Sizes are given in terms of the inputs' own names, such as `batch*length`. One that depends
    on the data gets a new name. Nothing is guessed, and no node changes.
    """
    improved = set(run_shape_inference(draft).improved)
    for node in draft.nodes():
        results = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        if any(value.type is None or value.shape is None for value in results):
            has_known_inputs = all(value is None or is_described(value) for value in node.inputs)
            no_rule = f"no rule gives the shape of its {node.op_type}"
            draft.skip(node, no_rule if has_known_inputs else "an input has no shape")
        elif improved.intersection(results):
            draft.done()
    if draft.matched:
        draft.model.metadata_props[INFERRED] = str(count_inferred_modules(draft.model) + len(improved))
    if not draft.matched and not draft.skipped:
        draft.skip(None, "each of its values has a type and a shape already")
