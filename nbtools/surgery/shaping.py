"""Shape inference as a surgery's prerequisite."""

from __future__ import annotations

from nbtools.graph.values import is_described
from nbtools.surgery.draft import Draft


def fill_in_shapes(draft: Draft) -> None:
    """Infer what the graph does not say. An export of ours says it all, and then this costs nothing."""
    if not all(is_described(value) for node in draft.graph.all_nodes() for value in node.outputs if value.uses()):
        # sympy is slow to import.
        from nbtools.graph.shapes import Inference

        Inference(draft.model)
