"""Shape inference and constant folding, for surgeries that need them. sympy and onnxscript are imported lazily."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from nbtools.base.imports import preload
from nbtools.graph.values import is_described
from nbtools.surgery.draft import Draft

if TYPE_CHECKING:
    from nbtools.graph.analysis.shapes import ShapeInference


def run_shape_inference(draft: Draft) -> ShapeInference:
    """Infer the types and shapes of the draft's values, in place."""
    return infer_model_shapes(draft.model)


def infer_model_shapes(model: ir.Model) -> ShapeInference:
    """Infer the types and shapes of a model's values, in place."""
    preload("nbtools.graph.analysis.shapes")
    from nbtools.graph.analysis.shapes import ShapeInference

    return ShapeInference(model)


def fill_in_shapes(draft: Draft) -> None:
    """Run shape inference if any value lacks a type or shape."""
    if not all(is_described(value) for node in draft.graph.all_nodes() for value in node.outputs if value.uses()):
        run_shape_inference(draft)


def fold_graph(draft: Draft) -> None:
    """Remove the nodes that need not run, and infer the shapes of the rest."""
    preload("nbtools.surgery.folding")
    from nbtools.surgery import folding

    folding.fold_until_stable(draft)
