"""Shape inference and folding as a surgery's prerequisites. sympy and onnxscript are imported only once needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtools.base.imports import preload
from nbtools.graph.values import is_described
from nbtools.surgery.draft import Draft

if TYPE_CHECKING:
    from nbtools.graph.analysis.shapes import Inference


def infer(draft: Draft) -> Inference:
    preload("nbtools.graph.analysis.shapes")
    from nbtools.graph.analysis.shapes import Inference

    return Inference(draft.model)


def fill_in_shapes(draft: Draft) -> None:
    """Infer what the graph does not say. An export of ours says it all, and then this costs nothing."""
    if not all(is_described(value) for node in draft.graph.all_nodes() for value in node.outputs if value.uses()):
        infer(draft)


def fold(draft: Draft) -> None:
    """Take out the nodes that need not run, and infer the shapes of the rest."""
    preload("nbtools.surgery.folding")
    from nbtools.surgery import folding

    folding.fold(draft)
