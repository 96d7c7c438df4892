"""The `convert_opset` surgery.

ONNX's converter is run on one node at a time. On a whole model it would drop the nodes' modules and source lines, copy
every weight, and give up without saying where.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass
from pydantic import Field

from nbtools.base.errors import Error, summarize_error
from nbtools.graph.analysis.dtypes import fill_in_dtypes
from nbtools.graph.tidy import inherit
from nbtools.graph.values import constant_of, dims_of, is_large, name_of
from nbtools.graph.weights import bodies_of
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.hand_edits.lookup import describe_node
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import fill_in_shapes

# ONNX Runtime runs no older one.
OLDEST_OPSET = 7
NEWEST_OPSET = onnx.defs.onnx_opset_version()

# From here on, new versions of If, Loop and Scan have only added types.
_STABLE_CONTROL_FLOW = {"If": 1, "Loop": 1, "Scan": 9}
_EXPANDED = "expanded"
_ASSERTION = re.compile(r"^.*Assertion `.*?` failed: ")


@define_whole("exact", fits_single_file=False)
def convert_opset(editor: BundleEditor, version: Annotated[int, Field(ge=OLDEST_OPSET, le=NEWEST_OPSET)]) -> None:
    """Convert the graphs to another version of the standard operator set.

    An operator that the older opset lacks, such as `Gelu` below 20, is spelled out as the standard defines it. If a node
    cannot be converted, the step is refused and names it. Local functions are inlined.

    Args:
        version: The opset, such as 17.
    """
    for part, model in editor.bundle.items():
        if model.opset_imports.get("", version) == version:
            editor.skip(f"it has opset {version} already" if "" in model.opset_imports else "it has no standard node")
            continue
        with editor.editing(part) as draft:
            if draft.model.functions:
                InlinePass()(draft.model)
                editor.notes.append(f"The local functions of the {part} were inlined.")
            _convert_graph(draft, version)


def _convert_graph(draft: Draft, version: int) -> None:
    fill_in_dtypes(draft.model)
    fill_in_shapes(draft)
    conversions: dict[bytes, onnx.ModelProto] = {}
    for node in draft.nodes():
        if not _differs_between(node, draft.opset, version):
            continue
        try:
            if bodies_of(node):
                _check_control_flow(node, min(draft.opset, version))
                continue
            alone = _isolate(node, draft)
            if (key := alone.SerializeToString()) not in conversions:
                conversions[key] = _convert_model(alone, version)
            _splice(draft, node, conversions[key])
        except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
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


def _differs_between(node: ir.Node, old: int, new: int) -> bool:
    """Tell whether the operator has another definition in the opset `new`. ONNX Runtime's own have only one."""
    if node.domain or not onnx.defs.has(node.op_type, old, ""):
        return False
    if not onnx.defs.has(node.op_type, new, ""):
        return True
    return (
        onnx.defs.get_schema(node.op_type, old).since_version != onnx.defs.get_schema(node.op_type, new).since_version
    )


def _check_control_flow(node: ir.Node, lowest: int) -> None:
    if lowest < _STABLE_CONTROL_FLOW.get(node.op_type, NEWEST_OPSET):
        raise ValueError("its body would have to be rewritten")


def _isolate(node: ir.Node, draft: Draft) -> onnx.ModelProto:
    """Build a model of `node` alone. Its names are positions, so that equal nodes are converted only once."""
    inputs = [None if value is None else _copy_value(value, f"in{index}") for index, value in enumerate(node.inputs)]
    outputs = [_copy_value(value, f"out{index}" if value.name else "") for index, value in enumerate(node.outputs)]
    given = [value for value in inputs if value is not None]
    graph = ir.Graph(
        [value for value in given if value.const_value is None],
        [value for value in outputs if value.name],
        nodes=[ir.Node("", node.op_type, inputs, list(node.attributes.values()), outputs=outputs, name="node")],
        initializers=[value for value in given if value.const_value is not None],
        opset_imports={"": draft.opset},
        name="node",
    )
    return ir.to_proto(ir.Model(graph, ir_version=onnx.IR_VERSION))


def _copy_value(value: ir.Value, name: str) -> ir.Value:
    tensor = constant_of(value)
    if tensor is None:
        dims = dims_of(value)
        shape = None if dims is None else ir.Shape([dim if isinstance(dim, int) and dim >= 0 else None for dim in dims])
        return ir.Value(name=name, type=value.type, shape=shape)
    # The converter reads small constants, such as axes, that the other opset has as attributes.
    is_read = name.startswith("in") and not is_large(tensor) and tensor.dtype != ir.DataType.STRING
    stored = ir.Tensor(tensor.numpy(), tensor.dtype, name=name) if is_read else None
    return ir.val(name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=stored)


def _convert_model(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    while lacking := [node for node in model.graph.node if not onnx.defs.has(node.op_type, version, "")]:
        model = _spell_out(onnx.shape_inference.infer_shapes(model), list(model.graph.node).index(lacking[0]), version)
    converted = onnx.version_converter.convert_version(model, version)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version}
    for node in converted.graph.node:
        onnx.checker.check_node(node, context)
    return converted


def _spell_out(model: onnx.ModelProto, index: int, version: int) -> onnx.ModelProto:
    """Replace one node by the function that defines its operator."""
    node = model.graph.node[index]
    schema = onnx.defs.get_schema(node.op_type, model.opset_import[0].version)
    defaults = (each.default_value for each in schema.attributes.values() if each.default_value.name)
    node.attribute.extend([each for each in defaults if all(each.name != own.name for own in node.attribute)])
    if schema.has_function:
        function = schema.function_body
    elif schema.has_context_dependent_function:
        types = dict(_list_types(model.graph))
        inputs = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        function = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function(node.SerializeToString(), inputs)
        )
    else:
        function = onnx.FunctionProto()
    if not function.node:
        raise ValueError(f"opset {version} has no {node.op_type}, and the standard does not spell it out")
    node.domain = function.domain = _EXPANDED
    function.name = node.op_type
    del function.opset_import[:]
    function.opset_import.append(model.opset_import[0])
    model.functions.append(function)
    model.opset_import.append(onnx.helper.make_opsetid(_EXPANDED, 1))
    inlined = onnx.inliner.inline_local_functions(model)
    del inlined.opset_import[1:]
    return inlined


def _list_types(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TypeProto]]:
    for tensor in graph.initializer:
        yield tensor.name, onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    for value in (*graph.input, *graph.value_info, *graph.output):
        yield value.name, value.type


def _splice(draft: Draft, node: ir.Node, converted: onnx.ModelProto) -> None:
    """Put the converted nodes in the place of `node`, which keeps its name and those of its outputs."""
    graph = ir.serde.deserialize_graph(converted.graph)
    values = {f"in{index}": value for index, value in enumerate(node.inputs)}
    for name, value in graph.initializers.items():
        if name not in values and value.const_value is not None:
            values[name] = draft.constant(f"{node.op_type}_constant", value.const_value.numpy())
    last, renamed = node, None
    for step in graph:
        inputs = [None if value is None else values[name_of(value)] for value in step.inputs]
        if step.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(step.outputs[0])) is not None:
            # Before opset 9 a Constant holds only floats, and an initializer is valid in all.
            values[name_of(step.outputs[0])] = _add_constant(draft, node, tensor)
            continue
        last = draft.add(step.op_type, inputs, beside=last, outputs=len(step.outputs))
        inherit(last, node)
        last.attributes.update(step.attributes)
        for old, new in zip(step.outputs, last.outputs, strict=True):
            values[name_of(old)], new.name = new, new.name if old.name else ""
        renamed = last if step.op_type == node.op_type else renamed
    for index, old in enumerate(node.outputs):
        if old.name:
            draft.replace(old, values[f"out{index}"])
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    (renamed or last).name = node.name


def _add_constant(draft: Draft, node: ir.Node, tensor: ir.TensorProtocol) -> ir.Value:
    constant = draft.constant(f"{node.op_type}_constant", tensor.numpy())
    # The output of a Constant node keeps a node, since a subgraph cannot return an outer value.
    return draft.add("Identity", [constant], beside=node).outputs[0] if node.op_type == "Constant" else constant
