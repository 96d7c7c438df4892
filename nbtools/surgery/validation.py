"""Checks that run after a user-defined surgery: that its graph loads, and that nobody can mutate its weights."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.base.errors import Error, summarize_error
from nbtools.graph.provenance import module_of, source_of
from nbtools.graph.snapshot import snapshot, values_of
from nbtools.graph.values import large_weights, name_of
from nbtools.graph.weights import graphs_of
from nbtools.surgery.draft import MICROSOFT, Draft

_ONLY_FATAL_LOGS = 4
_NO_KERNEL = "NOT_IMPLEMENTED"


def copy_new_weights(draft: Draft) -> None:
    """Copy each array that the surgery added and that its author could still write into."""
    stored = (value.const_value for model in draft.bundle.values() for value in values_of(model))
    known = {id(getattr(tensor, "raw", tensor)) for tensor in stored}
    for value in (value for graph in graphs_of(draft.model) for value in graph.initializers.values()):
        tensor = value.const_value
        raw = getattr(tensor, "raw", tensor)
        is_frozen = isinstance(raw, np.ndarray) and raw.base is None and not raw.flags.writeable
        if tensor is not None and id(raw) not in known and not is_frozen and tensor.dtype != ir.DataType.STRING:
            value.const_value = ir.Tensor(np.array(tensor.numpy(), order="C"), tensor.dtype, name=value.name)


def check_graph_loads(surgery: str, draft: Draft) -> list[str]:
    """Raise if the draft is not valid ONNX. A shape conflict only yields a note, since a later step may fix it."""
    if not (failure := _find_load_error(draft.model)) or _find_load_error(draft.bundle[draft.part]):
        return []
    has_custom_operators = any(node.domain not in ("", MICROSOFT) for node in draft.graph.all_nodes())
    if not has_custom_operators and (structural := _find_load_error(draft.model, with_shapes=False)):
        raise Error(
            f"{surgery} leaves a broken graph. ONNX Runtime cannot load the {draft.part}{structural} "
            "The session is unchanged. Fix the surgery, and preview it again."
        )
    return [f"After this step, ONNX Runtime cannot load the {draft.part}{failure}"]


def _find_load_error(model: ir.Model, with_shapes: bool = True) -> str:
    """Say where and why loading fails, as the end of a sentence. A missing kernel is fine, since a GPU may have it."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, _ONLY_FATAL_LOGS
    try:
        graph = ir.to_proto(_make_weights_inputs(model, with_shapes)).SerializeToString()
        ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:
        return "" if _NO_KERNEL in str(error) else f"{_locate_error(model, str(error))}: {summarize_error(error)}"
    return ""


def _make_weights_inputs(model: ir.Model, with_shapes: bool) -> ir.Model:
    """Copy the model with its weights as inputs, so that a graph of any size loads quickly."""
    stripped = snapshot(model)
    for value, tensor in large_weights(stripped.graph):
        del stripped.graph.initializers[name_of(value)]
        value.const_value, value.type, value.shape = None, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        if not value.is_graph_input():
            stripped.graph.inputs.append(value)
    for value in () if with_shapes else values_of(stripped):
        value.shape = None
    return stripped


def _locate_error(model: ir.Model, message: str) -> str:
    """Name the module and source location of the node that ONNX Runtime's `message` mentions."""
    words = set(re.split(r"""[\s'"(),:]+""", message))
    node = next((node for node in model.graph.all_nodes() if node.name in words and module_of(node)), None)
    return "" if node is None else f", in {module_of(node)} ({source_of(node) or node.op_type})"
