"""What is checked after a user's surgery, which no test has seen: that its graph loads, and owns its weights."""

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


def own_new_weights(draft: Draft) -> None:
    """Copy each array that the surgery brought in and that its author could still write into."""
    stored = (value.const_value for model in draft.bundle.values() for value in values_of(model))
    known = {id(getattr(tensor, "raw", tensor)) for tensor in stored}
    for value in (value for graph in graphs_of(draft.model) for value in graph.initializers.values()):
        tensor = value.const_value
        raw = getattr(tensor, "raw", tensor)
        is_sealed = isinstance(raw, np.ndarray) and raw.base is None and not raw.flags.writeable
        if tensor is not None and id(raw) not in known and not is_sealed and tensor.dtype != ir.DataType.STRING:
            value.const_value = ir.Tensor(np.array(tensor.numpy(), order="C"), tensor.dtype, name=value.name)


def load_warnings(surgery: str, draft: Draft) -> list[str]:
    """Refuses a graph that is no longer ONNX. Sizes that clash are only noted, since a later step may mend them."""
    if not (fault := _load_fault(draft.model)) or _load_fault(draft.bundle[draft.part]):
        return []
    has_own_operators = any(node.domain not in ("", MICROSOFT) for node in draft.graph.all_nodes())
    if not has_own_operators and (lasting := _load_fault(draft.model, with_shapes=False)):
        raise Error(
            f"{surgery} leaves a broken graph. ONNX Runtime cannot load the {draft.part}{lasting} "
            "The session is unchanged. Mend the surgery, and preview it again."
        )
    return [f"After this step, ONNX Runtime cannot load the {draft.part}{fault}"]


def _load_fault(model: ir.Model, with_shapes: bool = True) -> str:
    """Where and why loading fails, as the end of a sentence. A missing kernel is no fault: a GPU may have it."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, _ONLY_FATAL_LOGS
    try:
        graph = ir.to_proto(_weightless(model, with_shapes)).SerializeToString()
        ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:
        return "" if _NO_KERNEL in str(error) else f"{_place(model, str(error))}: {summarize_error(error)}"
    return ""


def _weightless(model: ir.Model, with_shapes: bool) -> ir.Model:
    """With its weights as inputs, a graph of any size loads in a moment."""
    light = snapshot(model)
    for value, tensor in large_weights(light.graph):
        del light.graph.initializers[name_of(value)]
        value.const_value, value.type, value.shape = None, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        if not value.is_graph_input():
            light.graph.inputs.append(value)
    for value in () if with_shapes else values_of(light):
        value.shape = None
    return light


def _place(model: ir.Model, message: str) -> str:
    words = set(re.split(r"""[\s'"(),:]+""", message))
    node = next((node for node in model.graph.all_nodes() if node.name in words and module_of(node)), None)
    return "" if node is None else f", in {module_of(node)} ({source_of(node) or node.op_type})"
