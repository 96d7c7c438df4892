"""The `simplify` surgery."""

from __future__ import annotations

from collections import Counter

from nbtools.graph.analysis.linear_layers import get_stored_matrix, list_readers
from nbtools.graph.provenance import EQUAL_AXES
from nbtools.graph.values import dims_of, is_unnamed_dim
from nbtools.surgery.definition import define
from nbtools.surgery.draft import Draft
from nbtools.surgery.shaping import fold_graph


@define
def simplify(draft: Draft) -> None:
    """Remove the nodes that need not run: constant arithmetic, copies, no-op casts and reshapes, and duplicates.

    An exporter records every step of Python's bookkeeping, which can be half of a graph. Static sizes become
    constants, so this finds the most in a file from another tool, or after the shapes have been fixed. Weights keep
    their names, and nothing is folded that would store one twice. A fresh `nb.export` has little left to remove.
    """
    nodes, constants = list(draft.nodes()), _count_constants(draft)
    fold_graph(draft)
    draft.matched = sum(node.graph is None for node in nodes) or constants - _count_constants(draft)
    if draft.matched:
        _record_equal_axes(draft)
    for node in draft.nodes("Transpose"):
        if (stored := get_stored_matrix(node.outputs[0])) and list_readers(stored[0]) - set(node.successors()):
            draft.skip(node, f"folding its Transpose would store {stored[0].name} twice")
    if not draft.matched and not draft.skipped:
        draft.skip(None, "each of its nodes has work to do")


def _record_equal_axes(draft: Draft) -> None:
    """Record the axes that folding assumed to be equal by name. In a file from another tool they may differ."""
    if draft.bundle.spec.is_exported or draft.bundle.extracted:
        return
    counts = Counter(dim for value in draft.graph.inputs for dim in dims_of(value) or [] if isinstance(dim, str))
    if repeated := [name for name, count in counts.items() if count > 1 and not is_unnamed_dim(name)]:
        draft.model.metadata_props[EQUAL_AXES] = "\n".join(repeated)


def _count_constants(draft: Draft) -> int:
    return sum(len(graph.initializers) for graph in draft.model.graphs())
