"""The `convert_opset` surgery.

ONNX's converter is run on one node at a time. On a whole model it would drop the nodes' modules and source lines, copy
every weight, and give up without saying where. It also gets some operators wrong, so each conversion is tried out.
"""

from __future__ import annotations

import re
from functools import cache
from math import prod
from typing import Annotated, Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass
from pydantic import Field

from nbtools.base.errors import Error, summarize_error
from nbtools.base.imports import preload
from nbtools.data.metrics import compute_tolerance, max_error
from nbtools.graph.analysis.dtypes import fill_in_dtypes
from nbtools.graph.values import constant_of, dims_of, is_large, name_of
from nbtools.graph.weights import bodies_of, literal_of
from nbtools.runtime.runner import Runner, RuntimeOptions
from nbtools.surgery.builder import annotate_value
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.hand_edits.lookup import describe_node
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import fill_in_shapes

# ONNX Runtime runs no older one.
OLDEST_OPSET = 7
NEWEST_OPSET = onnx.defs.onnx_opset_version()

# From these versions on, the operators have only gained types.
_STABLE_CONTROL_FLOW = {"If": 1, "Loop": 1, "Scan": 9}
_FIRST_WITH_INTEGER_CONSTANTS = 9
_FIRST_WITH_SHAPE_RANGE = 15
_FIRST_WITH_UNEVEN_SPLIT = 18
# Before this opset, they flatten all axes from `axis` on into one.
_FIRST_WITH_ONE_AXIS, _NORMALIZING_OPS = 13, ("Softmax", "LogSoftmax", "Hardmax")
# One that holds every type of these opsets, and that the oldest supported ONNX Runtime reads.
_IR_VERSION = 11
_SCORES_OUTPUT, _AFTER_MASK = 3, 2
_SPELLED_OUT = "spelled_out"
_ASSERTION = re.compile(r"^.*Assertion `.*?` failed: ")
_CONVERSION_ERRORS = (
    RuntimeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
)
_DUMMY_SIZE = 4
_MAX_DUMMY_ELEMENTS = 2**20


@define_whole("exact", fits_single_file=False)
def convert_opset(editor: BundleEditor, version: Annotated[int, Field(ge=OLDEST_OPSET, le=NEWEST_OPSET)]) -> None:
    """Convert the graphs to another version of the standard operator set.

    An operator that the older opset lacks, such as `Gelu` below 20, is spelled out as the standard defines it. If a
    node cannot be converted, the step is refused and names it. Local functions are inlined.

    Args:
        version: The opset, such as 17.
    """
    if not _can_load_opset(version):
        newest = next(filter(_can_load_opset, range(version, 0, -1)))
        raise Error(f"This ONNX Runtime loads no opset above {newest}. Choose that one, or upgrade onnxruntime.")
    for part, model in editor.bundle.items():
        if model.opset_imports.get("", version) == version:
            editor.skip(f"it has opset {version} already" if "" in model.opset_imports else "it has no standard node")
            continue
        with editor.editing(part) as draft:
            if draft.model.functions:
                InlinePass()(draft.model)
                editor.notes.append(f"The local functions of the {part} were inlined.")
            _convert_graph(draft, version)


@cache
def _can_load_opset(version: int) -> bool:
    """The `onnx` package may know newer opsets than ONNX Runtime, which does not publish its limit."""
    source = ir.val("x", ir.DataType.FLOAT, ir.Shape([1]))
    node = ir.node("Identity", [source], outputs=[ir.Value(name="y")])
    graph = ir.Graph([source], node.outputs, nodes=[node], opset_imports={"": version}, name="probe")
    try:
        Runner(ir.Model(graph, ir_version=_IR_VERSION), RuntimeOptions(threads=1, packs_weights=False), "probe")
    except Error:
        return False
    return True


def _convert_graph(draft: Draft, version: int) -> None:
    fill_in_dtypes(draft.model)
    fill_in_shapes(draft)
    converter = _NodeConverter(draft, version)
    for node in draft.nodes():
        try:
            converter.convert(node)
        except _CONVERSION_ERRORS as error:
            reason = _ASSERTION.sub("", summarize_error(error))
            other = ", or export the model with opset=" if draft.bundle.spec.is_exported else ""
            raise Error(
                f"convert_opset cannot take {describe_node(node)} from opset {draft.opset} to {version}: {reason} "
                f"Choose an opset nearer to {draft.opset}{other}."
            ) from None
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    draft.model.ir_version = max(draft.model.ir_version, needed)
    draft.model.opset_imports[""] = version
    draft.done()


class _NodeConverter:
    """Converts the nodes of one draft in place. Equal nodes, such as those of each layer, are worked out once."""

    def __init__(self, draft: Draft, version: int) -> None:
        self._draft, self._old, self._new = draft, draft.opset, version
        self._results: dict[bytes, onnx.ModelProto] = {}

    def convert(self, node: ir.Node) -> None:
        if not _differs_between(node, self._old, self._new):
            return
        if bodies_of(node):
            if min(self._old, self._new) < _STABLE_CONTROL_FLOW.get(node.op_type, NEWEST_OPSET):
                raise ValueError("its body would have to be rewritten")
        elif (tensor := literal_of(node)) is not None:
            self._convert_constant(node, tensor)
        elif node.op_type in _NORMALIZING_OPS and self._new < _FIRST_WITH_ONE_AXIS <= self._old:
            self._normalize_along_last_axis(node)
        elif node.op_type == "Shape" and node.attributes and self._new < _FIRST_WITH_SHAPE_RANGE:
            self._slice_whole_shape(node)
        elif _returns_masked_scores(node) and not onnx.defs.has(node.op_type, self._new, ""):
            raise ValueError(
                "it returns the masked scores, where ONNX Runtime's kernel puts the lowest float and the spelled-out "
                "operator minus infinity."
            )
        else:
            opset = self._old
            if node.op_type == "Split" and self._new < _FIRST_WITH_UNEVEN_SPLIT <= opset:
                self._state_split_sizes(node)
                opset = _FIRST_WITH_UNEVEN_SPLIT - 1
            alone, exists = _isolate(node, opset), onnx.defs.has(node.op_type, self._new, "")
            if (key := alone.SerializeToString()) not in self._results:
                self._results[key] = (_convert_alone if exists else _spell_out)(alone, self._new)
            if exists and _describe_nodes(self._results[key]) == _describe_nodes(alone):
                return
            added = _splice(self._draft, node, self._results[key])
            for each in () if exists else added:
                self.convert(each)

    def _convert_constant(self, node: ir.Node, tensor: ir.TensorProtocol) -> None:
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", tensor)
        if self._new < _FIRST_WITH_INTEGER_CONSTANTS and not tensor.dtype.is_floating_point():
            stored = self._draft.constant(name_of(node.outputs[0]), tensor.numpy())
            for reader, index in list(node.outputs[0].uses()):
                reader.replace_input_with(index, stored)

    def _slice_whole_shape(self, node: ir.Node) -> None:
        start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", np.iinfo(np.int64).max)
        whole = self._draft.add("Shape", node.inputs, beside=node)
        annotate_value(whole.outputs[0], ir.DataType.INT64, [None])
        part = self._draft.builder.op("Slice", whole.outputs[0], [start], [end], at=whole)
        self._draft.replace(node.outputs[0], part)
        self.convert(part.producer() or whole)

    def _state_split_sizes(self, node: ir.Node) -> None:
        """An older `Split` with no sizes refuses an axis that it cannot divide evenly, so known sizes are given."""
        if node.attributes.pop("num_outputs", None) is None:
            return
        count, source = len(node.outputs), node.inputs[0]
        dims = None if source is None else dims_of(source)
        if not dims or not isinstance(length := dims[node.attributes.get_int("axis", 0)], int):
            return
        size = -(-length // count)
        node.resize_inputs(2)
        node.replace_input_with(1, self._draft.builder.constant([*[size] * (count - 1), length - size * (count - 1)]))

    def _normalize_along_last_axis(self, node: ir.Node) -> None:
        """Old and new opsets agree only on the last axis, so any other is moved there and back."""
        source, axis = node.inputs[0], node.attributes.get_int("axis", -1)
        assert source is not None
        rank = len(dims_of(source) or ())
        node.attributes["axis"] = ir.AttrInt64("axis", rank - 1)
        if axis in (-1, rank - 1):
            return
        if not rank:
            raise ValueError("the rank of its input is not known")
        order = list(range(rank))
        order[axis], order[-1] = order[-1], order[axis]
        op = self._draft.builder.op
        normalized = op(node.op_type, op("Transpose", source, at=node, perm=order), at=node, axis=rank - 1)
        self._draft.replace(node.outputs[0], op("Transpose", normalized, at=node, perm=order))


def _differs_between(node: ir.Node, old: int, new: int) -> bool:
    """Tell whether the operator has another definition in the opset `new`. ONNX Runtime's own have only one."""
    if node.domain or not onnx.defs.has(node.op_type, old, ""):
        return False
    if not onnx.defs.has(node.op_type, new, ""):
        return True
    return (
        onnx.defs.get_schema(node.op_type, old).since_version != onnx.defs.get_schema(node.op_type, new).since_version
    )


def _returns_masked_scores(node: ir.Node) -> bool:
    """Tell whether this is an `Attention` that makes a mask of its own, and returns its scores with that added."""
    if node.op_type != "Attention" or node.attributes.get_int("qk_matmul_output_mode") != _AFTER_MASK:
        return False
    is_returned = any(value.uses() or value.is_graph_output() for value in node.outputs[_SCORES_OUTPUT:])
    has_boolean_mask = any(value is not None and value.dtype == ir.DataType.BOOL for value in node.inputs)
    return is_returned and (has_boolean_mask or bool(node.attributes.get_int("is_causal")))


def _describe_nodes(model: onnx.ModelProto) -> list[object]:
    return [
        (node.op_type, list(node.input), list(node.output), {each.name: each for each in node.attribute})
        for node in model.graph.node
    ]


def _isolate(node: ir.Node, opset: int) -> onnx.ModelProto:
    """Build a model of `node` alone. Its names are positions, so that equal nodes are converted only once."""
    inputs = [None if value is None else _copy_value(value, f"in{index}") for index, value in enumerate(node.inputs)]
    outputs = [_copy_value(value, f"out{index}" if value.name else "") for index, value in enumerate(node.outputs)]
    given = [value for value in inputs if value is not None]
    graph = ir.Graph(
        [value for value in given if value.const_value is None],
        [value for value in outputs if value.name],
        nodes=[ir.Node("", node.op_type, inputs, list(node.attributes.values()), outputs=outputs, name="node")],
        initializers=[value for value in given if value.const_value is not None],
        opset_imports={"": opset},
        name="node",
    )
    return ir.to_proto(ir.Model(graph, ir_version=_IR_VERSION))


def _copy_value(value: ir.Value, name: str) -> ir.Value:
    tensor = constant_of(value)
    if tensor is None:
        return ir.Value(name=name, type=value.type, shape=_copy_fixed_sizes(value))
    # The converter reads small constants, such as axes, that the other opset has as attributes.
    is_read = name.startswith("in") and not is_large(tensor) and tensor.dtype != ir.DataType.STRING
    stored = ir.Tensor(tensor.numpy(), tensor.dtype, name=name) if is_read else None
    return ir.val(name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=stored)


def _copy_fixed_sizes(value: ir.Value) -> ir.Shape | None:
    """Copy a shape without the names of its axes.

    Inference calls the first unknown axis of every isolated node `unk__0`. In one graph, ONNX Runtime would take all
    of those for one size, and share buffers between them.
    """
    dims = dims_of(value)
    return None if dims is None else ir.Shape([dim if isinstance(dim, int) and dim >= 0 else None for dim in dims])


def _convert_alone(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    """Convert a model of one node, and raise if that changes its result."""
    try:
        converted = onnx.version_converter.convert_version(model, version)
    except RuntimeError as error:
        # The converter has no rule for many versions that only added types. Such a node is valid as it stands.
        if "No Adapter" not in str(error) or not _has_same_meaning(
            model.graph.node[0], model.opset_import[0].version, version
        ):
            raise
        converted = onnx.ModelProto.FromString(model.SerializeToString())
        converted.opset_import[0].version = version
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version}
    for node in converted.graph.node:
        onnx.checker.check_node(node, context)
    _check_same_results(model, converted)
    return converted


def _has_same_meaning(node: onnx.NodeProto, old: int, new: int) -> bool:
    """Tell whether both versions of the operator give the node's inputs and attributes the same names and defaults."""
    first, second = (onnx.defs.get_schema(node.op_type, opset) for opset in (old, new))
    inputs = [[each.name for each in schema.inputs[: len(node.input)]] for schema in (first, second)]
    shared = first.attributes.keys() & second.attributes.keys()
    return (
        inputs[0] == inputs[1]
        and all(each.name in shared for each in node.attribute)
        and all(first.attributes[name].default_value == second.attributes[name].default_value for name in shared)
    )


def _check_same_results(before: onnx.ModelProto, after: onnx.ModelProto) -> None:
    """Run both on dummy inputs. Where the original refuses those, nothing is learnt, and parity has to tell."""
    original = ir.from_proto(before)
    if original.graph[0].op_type.startswith(("Random", "Bernoulli", "Multinomial")):
        return
    options, feeds = RuntimeOptions(threads=1, packs_weights=False), _draw_feeds(original.graph)
    if feeds is None:
        return
    try:
        expected = Runner(original, options, "node").run(feeds)
    except Error:
        return
    try:
        actual = Runner(ir.from_proto(after), options, "converted node").run(feeds)
    except Error as error:
        raise ValueError(summarize_error(error.__cause__ or error)) from error
    for name, array in expected.items():
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
            tolerance = compute_tolerance(array)
            if array.shape != actual[name].shape or not max_error(actual[name], array) <= tolerance:
                raise ValueError("ONNX's converter gives a node that computes something else")


def _draw_feeds(graph: ir.Graph) -> dict[str, np.ndarray] | None:
    """Integers are all 1, which is a valid size, index and divisor. Returns `None` if an input cannot be drawn."""
    random, feeds = np.random.default_rng(0), {}
    for value in graph.inputs:
        if (dims := dims_of(value)) is None or not isinstance(value.type, ir.TensorType):
            return None
        shape, dtype = [dim if isinstance(dim, int) else _DUMMY_SIZE for dim in dims], value.type.dtype.numpy()
        if prod(shape) > _MAX_DUMMY_ELEMENTS or dtype.kind not in "biuf":
            return None
        feeds[name_of(value)] = np.asarray(
            random.uniform(0.1, 1, shape) if dtype.kind == "f" else np.ones(shape), dtype
        )
    return feeds


def _spell_out(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    """Replace a model's one node by the function that defines its operator. The opset stays as it is."""
    preload("onnxscript.optimizer")
    from onnxscript.optimizer import fold_constants, remove_unused_nodes

    (node,), (opset,) = model.graph.node, model.opset_import
    schema = onnx.defs.get_schema(node.op_type, opset.version)
    defaults = (each.default_value for each in schema.attributes.values() if each.default_value.name)
    node.attribute.extend([each for each in defaults if all(each.name != own.name for own in node.attribute)])
    function = _find_function(schema, model.graph)
    if not function.node:
        raise ValueError(f"opset {version} has no {node.op_type}, and the standard does not spell it out")
    node.domain = function.domain = _SPELLED_OUT
    function.name = node.op_type
    del function.opset_import[:]
    function.opset_import.append(opset)
    model.functions.append(function)
    model.opset_import.append(onnx.helper.make_opsetid(_SPELLED_OUT, 1))
    inlined = ir.from_proto(onnx.inliner.inline_local_functions(model))
    # Such functions compute their axes from the rank, where older opsets take only constants.
    fold_constants(inlined, onnx_shape_inference=True)
    remove_unused_nodes(inlined)
    return onnx.shape_inference.infer_shapes(ir.to_proto(inlined))


def _find_function(schema: Any, graph: onnx.GraphProto) -> onnx.FunctionProto:
    """`schema` is an `OpSchema`, whose type stubs lack these members."""
    if schema.has_function:
        function: onnx.FunctionProto = schema.function_body
        return function
    if not schema.has_context_dependent_function:
        return onnx.FunctionProto()
    types = {each.name: onnx.helper.make_tensor_type_proto(each.data_type, each.dims) for each in graph.initializer}
    types |= {each.name: each.type for each in graph.input}
    inputs = [types.get(name, onnx.TypeProto()).SerializeToString() for name in graph.node[0].input]
    return onnx.FunctionProto.FromString(
        schema.get_context_dependent_function(graph.node[0].SerializeToString(), inputs)
    )


def _splice(draft: Draft, node: ir.Node, replacement: onnx.ModelProto) -> list[ir.Node]:
    """Put the nodes of `replacement` in the place of `node`, under its name and its outputs', and return them."""
    graph, added = ir.serde.deserialize_graph(replacement.graph), list[ir.Node]()
    values = {f"in{index}": value for index, value in enumerate(node.inputs)}
    for step in graph:
        for value in (value for value in step.inputs if value is not None and value.name not in values):
            tensor = ir.convenience.get_const_tensor(value)
            assert tensor is not None
            values[name_of(value)] = draft.constant(f"{node.op_type}_constant", tensor.numpy())
        if step.op_type == "Constant" and not step.outputs[0].is_graph_output():
            continue
        inputs = [None if value is None else values[name_of(value)] for value in step.inputs]
        added.append(draft.add(step.op_type, inputs, beside=(added or [node])[-1], outputs=len(step.outputs)))
        added[-1].attributes.update(step.attributes)
        for old, new in zip(step.outputs, added[-1].outputs, strict=True):
            values[name_of(old)], new.name = new, new.name if old.name else ""
            if not old.is_graph_output():
                new.type, new.shape = old.type, _copy_fixed_sizes(old)
    for index, old in enumerate(node.outputs):
        if old.name and (result := values[f"out{index}"]) is not None:
            draft.replace(old, result)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    next((each for each in added if each.op_type == node.op_type), added[-1]).name = node.name
    return added
