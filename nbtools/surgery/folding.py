"""The passes behind `simplify`: constant folding, and the removal of no-ops and common subexpressions.

onnxscript's full optimizer also acts on the values of weights: it merges equal ones, drops a bias of zeros, and
folds the transpose of a tied embedding. So its passes are picked one by one here.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from nbtools.base import progress
from nbtools.graph.analysis.randomness import is_random
from nbtools.graph.analysis.shape_tensors import numbers_in
from nbtools.graph.analysis.shapes import ShapeInference
from nbtools.graph.tidy import tidy
from nbtools.graph.values import (
    constant_of,
    dims_of,
    get_only_consumer,
    is_large,
    is_sparse,
    is_unnamed_dim,
    name_of,
    scalar_of,
)
from nbtools.graph.weights import literal_of
from nbtools.surgery.draft import Draft

_MAX_ROUNDS = 5
_IDENTITY_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
# The last ones give no tensor, which onnxscript finds out only afterwards, with a warning.
_NEVER_FOLDED = (
    *("DequantizeLinear", "Transpose", "Identity"),
    *("SequenceEmpty", "SequenceConstruct", "SplitToSequence", "Optional", "ZipMap"),
)
_FIRST_OPSET_WITH_LITERALS = 12
# Below these opsets, onnxscript writes nodes that the opset lacks, or computes with the operator's later meaning.
_FIRST_FOLDABLE_OPSETS = {
    "SplitToSequence": 18,
    **dict.fromkeys(("ConcatFromSequence", "Softmax", "LogSoftmax", "Hardmax"), 13),
}
_TYPE_ATTRIBUTES = (ir.AttributeType.TYPE_PROTO, ir.AttributeType.TYPE_PROTOS)
_RULES = (
    *(rules.cast_cast_rule, rules.cast_constant_of_shape_rule, rules.unsqueeze_unsqueeze_rule),
    *(rules.no_op_transpose_rule, rules.transpose_transpose_rule, rules.squeeze_reshape_1d_rule),
)


def fold_until_stable(draft: Draft) -> None:
    """Repeat the passes until no node changes. Each round infers the shapes first, so they are all known at the end."""
    model = draft.model
    if model.functions:
        common.InlinePass()(model)
    for _ in range(_MAX_ROUNDS):
        before = set(model.graph.all_nodes())
        with _hiding(filter(_prevents_prepacking, draft.nodes())):
            common.IdentityEliminationPass()(model)
        _fold_static_sizes(draft)
        _fold_weight_transposes(draft)
        progress.report("folding constants")
        # T5 takes the logarithm of 0 on purpose, and masks the result.
        with np.errstate(all="ignore"), _hiding(node for node in draft.nodes() if _must_not_fold(node, draft.opset)):
            optimizer.fold_constants(model, should_fold=_should_fold)
        rewriter.pattern.RewriteRuleSet(_RULES).apply_to_model(model)
        _remove_no_op_reshapes(draft)
        _remove_no_op_arithmetic(draft)
        with _hiding(filter(_must_not_merge, draft.nodes())):
            _merge_equal_constants(draft)
            common.CommonSubexpressionEliminationPass()(model)
        _respect_old_constants(draft)
        tidy(model)
        if set(model.graph.all_nodes()) == before:
            return
    ShapeInference(model)


@contextmanager
def _hiding(nodes: Iterable[ir.Node]) -> Iterator[None]:
    """Give each node a domain of its own for a while, so that passes which take no filter leave it alone."""
    domains = {node: node.domain for node in nodes}
    for number, node in enumerate(domains):
        node.domain = f"nbtools.hidden.{number}"
    try:
        yield
    finally:
        for node, domain in domains.items():
            node.domain = domain


def _prevents_prepacking(node: ir.Node) -> bool:
    """Whether this is the `Identity` that `BlockFormat` puts before a weight whose scales are computed."""
    uses = node.outputs[0].uses() if node.op_type == "Identity" else ()
    return any((use.node.op_type, use.idx) == ("MatMulNBits", 1) for use in uses)


def _must_not_fold(node: ir.Node, opset: int) -> bool:
    """onnxscript would also drop the attributes of a `CastLike`, and fail on split sizes that are not constant."""
    if node.op_type == "CastLike" and node.attributes:
        return True
    if node.op_type == "SplitToSequence" and any(each and constant_of(each) is None for each in node.inputs[1:]):
        return True
    return is_random(node) or _prevents_prepacking(node) or opset < _FIRST_FOLDABLE_OPSETS.get(node.op_type, 0)


def _must_not_merge(node: ir.Node) -> bool:
    """onnx_ir would merge two draws, fail on a type as an attribute, overlook omitted outputs, and densify."""
    has_type = any(each.type in _TYPE_ATTRIBUTES for each in node.attributes.values())
    return is_random(node) or has_type or not all(map(name_of, node.outputs)) or is_sparse(literal_of(node))


def _respect_old_constants(draft: Draft) -> None:
    """Rewrite the `Constant` nodes that folding left at outputs, whose forms and types an old opset lacks."""
    for node in draft.nodes("Constant") if draft.opset < _FIRST_OPSET_WITH_LITERALS else ():
        if (tensor := literal_of(node)) is not None and not is_sparse(tensor) and node.outputs[0].is_graph_output():
            if "value" in node.attributes and (draft.opset >= 9 or tensor.dtype.is_floating_point()):
                continue
            copy = draft.add("Identity", [draft.constant("constant", tensor)], beside=node)
            draft.replace(node.outputs[0], copy.outputs[0])


def _fold_static_sizes(draft: Draft) -> None:
    """Replace each shape computation whose result is known with a constant."""
    for value, extents in ShapeInference(draft.model).extents.items():
        numbers = numbers_in(extents)
        if numbers is not None and value.dtype and constant_of(value) is None and not value.is_graph_output():
            array = np.array(numbers, value.dtype.numpy()).reshape(extents.shape)
            draft.replace(value, draft.constant("sizes", array))


def _fold_weight_transposes(draft: Draft) -> None:
    """Transpose a weight that only a `Transpose` reads, in place, so that it keeps its name."""
    for node in draft.nodes("Transpose"):
        weight, result = node.inputs[0], node.outputs[0]
        tensor = constant_of(weight)
        if weight is None or tensor is None or not weight.is_initializer() or result.is_graph_output():
            continue
        if get_only_consumer(weight) and not is_sparse(tensor) and not _is_in_another_graph(draft, tensor):
            transposed = np.ascontiguousarray(tensor.numpy().transpose(node.attributes.get_ints("perm")))
            weight.const_value, weight.shape = (
                ir.Tensor(transposed, tensor.dtype, name=weight.name),
                ir.Shape(transposed.shape),
            )
            draft.replace(result, weight)
            (node.graph or draft.graph).remove(node, safe=True)


def _is_in_another_graph(draft: Draft, tensor: ir.TensorProtocol) -> bool:
    others = (model for part, model in draft.bundle.items() if part != draft.part)
    stored = (value.const_value for model in others for value in model.graph.initializers.values())
    return is_large(tensor) and any(each is not None and each.raw is tensor.raw for each in stored)


def _should_fold(node: ir.Node) -> bool | None:
    """Rule out folds that could enlarge the file. `None` leaves the choice to onnxscript's size limits."""
    reads_a_weight = any(
        value and value.const_value is not None and is_large(value.const_value) for value in node.inputs
    )
    is_kept = node.op_type in _NEVER_FOLDED or len(node.outputs) > 1
    # onnxscript cannot store the strings that it computes.
    dtypes = (node.attributes.get_int("to"), *(value.dtype for value in (*node.inputs, *node.outputs) if value))
    return False if reads_a_weight or is_kept or ir.DataType.STRING in dtypes else None


def _remove_no_op_reshapes(draft: Draft) -> None:
    """Remove each reshape, expansion or forward slice whose result has the shape of its input."""
    for node in draft.nodes("Reshape", "Expand", "Slice", "Flatten"):
        x, y = node.inputs[0], node.outputs[0]
        dims = dims_of(y)
        if node.op_type == "Slice" and len(node.inputs) > 4 and node.inputs[4] is not None:
            steps = constant_of(node.inputs[4])
            dims = dims if steps is not None and (steps.numpy() == 1).all() else None
        if (
            x
            and dims is not None
            and dims == dims_of(x)
            and not any(map(is_unnamed_dim, dims))
            and not y.is_graph_output()
        ):
            draft.replace(y, x)


def _remove_no_op_arithmetic(draft: Draft) -> None:
    """Remove `x + 0`, `x - 0`, `x * 1` and `x / 1`."""
    for node in draft.nodes(*_IDENTITY_ELEMENTS):
        x, other = node.inputs
        if (
            x
            and scalar_of(other) == _IDENTITY_ELEMENTS[node.op_type]
            and dims_of(x)
            and not node.outputs[0].is_graph_output()
        ):
            draft.replace(node.outputs[0], x)


def _merge_equal_constants(draft: Draft) -> None:
    """Store each small list or scalar once, so that equal nodes have the same inputs and can be merged."""
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(draft.model)
    for graph in draft.model.graphs():
        unique: dict[tuple[object, ...], ir.Value] = {}
        for value in list(graph.initializers.values()):
            tensor = constant_of(value)
            if tensor is None or value.is_graph_output() or tensor.dtype == ir.DataType.STRING or is_large(tensor):
                continue
            if tensor.size == 1 or tensor.dtype == ir.DataType.INT64:
                first = unique.setdefault((tensor.dtype, tensor.shape.numpy(), tensor.tobytes()), value)
                if first is not value:
                    draft.replace(value, first)
                    del graph.initializers[name_of(value)]
