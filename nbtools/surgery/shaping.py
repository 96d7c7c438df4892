"""Shape inference and constant folding, for surgeries that need them. sympy and onnxscript are imported lazily."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.data.dummy_inputs import make_dummy_feeds
from nbtools.graph.analysis.generation_nodes import SEARCH_OPERATORS
from nbtools.graph.cutting import cut_graph
from nbtools.graph.snapshot import snapshot, values_of
from nbtools.graph.values import is_described, name_of
from nbtools.runtime.runner import Runner, RuntimeOptions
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


def lacks_declaration(value: ir.Value) -> bool:
    """Tell whether a value lacks the type or the rank that ONNX demands of an input or output."""
    return value.type is None or (value.shape is None and isinstance(value.type, ir.TensorType))


def declare_from_a_run(model: ir.Model, values: Iterable[ir.Value]) -> None:
    """Complete types and ranks by a run on dummy inputs. Inference stops at a loop, a function or a custom operator."""
    if not (unknown := list(dict.fromkeys(filter(lacks_declaration, values)))):
        return
    copy = snapshot(model)
    copies = dict(zip(values_of(model), values_of(copy), strict=True))
    cut_graph(copy, [], [copies[value] for value in unknown])
    # Dummy inputs can crash a search operator.
    if any(node.op_type in SEARCH_OPERATORS for node in copy.graph.all_nodes()):
        return
    with suppress(Error):
        results = Runner(copy, RuntimeOptions(packs_weights=False), "model").run(make_dummy_feeds(copy.graph, {}))
        for value in unknown:
            if isinstance(array := results[name_of(copies[value])], np.ndarray):
                value.type = value.type or ir.TensorType(ir.DataType.from_numpy(array.dtype))
                value.shape = ir.Shape([None] * array.ndim)


def fold_graph(draft: Draft) -> None:
    """Remove the nodes that need not run, and infer the shapes of the rest."""
    preload("nbtools.surgery.folding")
    from nbtools.surgery import folding

    folding.fold_until_stable(draft)
