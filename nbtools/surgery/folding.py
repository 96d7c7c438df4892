"""The passes behind `simplify`.

onnxscript's whole optimiser also acts on the values of weights: it merges equal ones, drops a bias of zeros, and
folds the transpose of a tied embedding. So its passes are picked one by one here.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from nbtools.base import progress
from nbtools.graph.analysis.shape_tensors import numbers_in
from nbtools.graph.analysis.shapes import Inference
from nbtools.graph.tidy import tidy
from nbtools.graph.values import constant_of, dims_of, is_large, is_open, name_of, only_user, scalar_of
from nbtools.surgery.draft import Draft

_MOST_ROUNDS = 5
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_RULES = (
    *(rules.cast_cast_rule, rules.cast_constant_of_shape_rule, rules.unsqueeze_unsqueeze_rule),
    *(rules.no_op_transpose_rule, rules.transpose_transpose_rule, rules.squeeze_reshape_1d_rule),
)


def fold(draft: Draft) -> None:
    """Each round starts by inferring the shapes, so the last one, which changes nothing, leaves them all known."""
    model = draft.model
    if model.functions:
        common.InlinePass()(model)
    for _ in range(_MOST_ROUNDS):
        before = set(model.graph.all_nodes())
        common.IdentityEliminationPass()(model)
        _fold_sizes(draft)
        _fold_weight_transposes(draft)
        progress.report("folding constants")
        # T5 takes the logarithm of 0 on purpose, and masks the result.
        with np.errstate(all="ignore"):
            optimizer.fold_constants(model, should_fold=_may_fold)
        rewriter.pattern.RewriteRuleSet(_RULES).apply_to_model(model)
        _drop_idle_nodes(draft)
        _drop_neutral_arithmetic(draft)
        _merge_equal_constants(draft)
        common.CommonSubexpressionEliminationPass()(model)
        tidy(model)
        if set(model.graph.all_nodes()) == before:
            return
    Inference(model)


def _fold_sizes(draft: Draft) -> None:
    for value, extents in Inference(draft.model).extents.items():
        numbers = numbers_in(extents)
        if numbers is not None and value.dtype and constant_of(value) is None and not value.is_graph_output():
            array = np.array(numbers, value.dtype.numpy()).reshape(extents.shape)
            draft.replace(value, draft.constant("sizes", array))


def _fold_weight_transposes(draft: Draft) -> None:
    """The weight is turned in place, and so keeps its name."""
    for node in draft.nodes("Transpose"):
        weight, result = node.inputs[0], node.outputs[0]
        tensor = constant_of(weight)
        if weight is None or tensor is None or not weight.is_initializer() or result.is_graph_output():
            continue
        if only_user(weight) and not _is_shared(draft, tensor):
            turned = np.ascontiguousarray(tensor.numpy().transpose(node.attributes.get_ints("perm")))
            weight.const_value, weight.shape = ir.Tensor(turned, tensor.dtype, name=weight.name), ir.Shape(turned.shape)
            draft.replace(result, weight)
            (node.graph or draft.graph).remove(node, safe=True)


def _is_shared(draft: Draft, tensor: ir.TensorProtocol) -> bool:
    others = (model for part, model in draft.bundle.items() if part != draft.part)
    stored = (value.const_value for model in others for value in model.graph.initializers.values())
    return is_large(tensor) and any(each is not None and each.raw is tensor.raw for each in stored)


def _may_fold(node: ir.Node) -> bool | None:
    """`None` leaves it to the library's limits on size. Unpacking a weight would make the file larger."""
    is_heavy = any(value and value.const_value is not None and is_large(value.const_value) for value in node.inputs)
    is_kept = node.op_type in ("DequantizeLinear", "Transpose", "Identity") or len(node.outputs) > 1
    return False if is_heavy or is_kept else None


def _drop_idle_nodes(draft: Draft) -> None:
    """A reshape, expansion or forward slice whose result has the shape of its input has done nothing."""
    for node in draft.nodes("Reshape", "Expand", "Slice", "Flatten"):
        x, y = node.inputs[0], node.outputs[0]
        dims = dims_of(y)
        if node.op_type == "Slice" and len(node.inputs) > 4 and node.inputs[4] is not None:
            steps = constant_of(node.inputs[4])
            dims = dims if steps is not None and (steps.numpy() == 1).all() else None
        if x and dims is not None and dims == dims_of(x) and not any(map(is_open, dims)) and not y.is_graph_output():
            draft.replace(y, x)


def _drop_neutral_arithmetic(draft: Draft) -> None:
    for node in draft.nodes(*_NEUTRAL):
        x, other = node.inputs
        if x and scalar_of(other) == _NEUTRAL[node.op_type] and dims_of(x) and not node.outputs[0].is_graph_output():
            draft.replace(node.outputs[0], x)


def _merge_equal_constants(draft: Draft) -> None:
    """Small lists and scalars become initializers, each once, so that equal nodes have the same inputs."""
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(draft.model)
    for graph in draft.model.graphs():
        firsts: dict[tuple[object, ...], ir.Value] = {}
        for value in list(graph.initializers.values()):
            tensor = constant_of(value)
            if tensor is None or value.is_graph_output() or tensor.dtype == ir.DataType.STRING or is_large(tensor):
                continue
            if tensor.size == 1 or tensor.dtype == ir.DataType.INT64:
                first = firsts.setdefault((tensor.dtype, tensor.shape.numpy(), tensor.tobytes()), value)
                if first is not value:
                    draft.replace(value, first)
                    del graph.initializers[name_of(value)]
