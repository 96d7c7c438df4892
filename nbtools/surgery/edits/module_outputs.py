"""Find a module's output values for `expose` and `extract`, and undo a norm fusion that crosses its boundary."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.module_boundary import find_outputs, list_modules
from nbtools.graph.provenance import ABSORBED, MODULE, MODULE_CLASS, home_of, is_inside, module_of, step_of
from nbtools.graph.tidy import tidy
from nbtools.graph.values import get_only_consumer
from nbtools.surgery.draft import Draft
from nbtools.surgery.fusions.fuse_norms import FIRST_NORM_OPSETS
from nbtools.surgery.shaping import fill_in_shapes

_PLAIN_NORMS = {
    "SkipLayerNormalization": "LayerNormalization",
    "SkipSimplifiedLayerNormalization": "RMSNormalization",
}
_FIRST_OPSET_WITH_AXES_INPUT = 18


def find_graphs_with_module(
    bundle: Bundle, module: str, kind: str = "module", other_names: frozenset[str] = frozenset()
) -> list[str]:
    """List the graphs that have nodes of `module`, the one with the most first.

    If none has, the error calls the name a `kind`, and suggests from the modules and `other_names`.
    """
    modules = {part: list_modules(model.graph) for part, model in bundle.items()}
    if not any(module in known for known in modules.values()):
        if not other_names and not any(modules.values()):
            raise Error("This file does not say which module each node came from, so no module can be named in it.")
        raise unknown_name_error(kind, module, other_names.union(*modules.values()))
    sizes = {part: sum(is_inside(module_of(node), module) for node in bundle[part].graph) for part in bundle}
    return sorted((part for part in bundle if module in modules[part]), key=lambda part: -sizes[part])


def find_module_outputs(draft: Draft, module: str) -> list[ir.Value]:
    """Return the values that the PyTorch module outputs, or raise if a fusion has removed one."""
    fill_in_shapes(draft)
    for node in draft.nodes(*_PLAIN_NORMS):
        add_module = node.metadata_props.get(ABSORBED)
        if add_module is not None and is_inside(add_module, module) != is_inside(module_of(node), module):
            _unfuse_add_and_norm(draft, node, add_module)
    tidy(draft.model)
    results = find_outputs(draft.graph, module)
    for value in results:
        if not is_inside(home := home_of(value), module) and (producer := value.producer()):
            raise Error(
                f"The result of {module} is no longer a value of its own: {step_of(producer)} has merged it with the "
                f"work of {home or 'the top module'}. Name that module, or undo {step_of(producer)}."
            )
    if not results:
        raise Error(
            f"{module} gives no value in the main graph of the {draft.part}: it runs inside a branch or a loop, or "
            "gives only sizes. Name another module, or export without layout=."
        )
    return results


def _unfuse_add_and_norm(draft: Draft, fused: ir.Node, add_module: str) -> None:
    """Split a skip norm into an `Add` in `add_module` and a plain norm."""
    x, skip, *weights = fused.inputs
    assert x is not None
    total = _assign_to_module(add_module, draft.add("Add", [x, skip], beside=fused), like=x)
    y = fused.outputs[0]
    if len(fused.outputs) > 3:
        draft.replace(fused.outputs[3], total)
    # The fusion moved OPT's reshape from before the norm to after it.
    if (moved := get_only_consumer(y)) and moved.op_type == "Reshape" and step_of(moved) == step_of(fused):
        y, shape = moved.outputs[0], moved.inputs[1]
        kept = [node for node in total.consumers() if node.op_type == "Reshape" and node.inputs[1] is shape]
        reshape = kept[0] if kept else draft.add("Reshape", [total, shape], beside=fused)
        total = _assign_to_module(add_module, reshape, like=y)
    epsilon = fused.attributes.get_float("epsilon")
    if draft.opset >= FIRST_NORM_OPSETS[op_type := _PLAIN_NORMS[fused.op_type]]:
        draft.replace(y, draft.builder.op(op_type, total, *weights, at=fused, axis=-1, epsilon=epsilon))
    else:
        draft.replace(y, _spell_out_norm(draft, fused, total, weights))


def _spell_out_norm(draft: Draft, fused: ir.Node, x: ir.Value, weights: list[ir.Value | None]) -> ir.Value:
    """Write the norm of `fused` in arithmetic, for an opset that lacks its operator. It sums in float32."""
    op, dtype = partial(draft.builder.op, at=fused), x.dtype or ir.DataType.FLOAT

    def cast(value: ir.Value, to: ir.DataType) -> ir.Value:
        return value if dtype == ir.DataType.FLOAT else op("Cast", value, to=to)

    def average(value: ir.Value) -> ir.Value:
        has_input = draft.opset >= _FIRST_OPSET_WITH_AXES_INPUT
        return op("ReduceMean", value, [-1]) if has_input else op("ReduceMean", value, axes=[-1])

    x = cast(x, ir.DataType.FLOAT)
    if fused.op_type == "SkipLayerNormalization":
        x = op("Sub", x, average(x))
    variance = op("Add", average(op("Mul", x, x)), np.float32(fused.attributes.get_float("epsilon")))
    y = cast(op("Div", x, op("Sqrt", variance)), dtype)
    for op_type, weight in zip(("Mul", "Add"), weights, strict=False):
        y = y if weight is None else op(op_type, y, weight)
    return y


def _assign_to_module(module: str, node: ir.Node, like: ir.Value) -> ir.Value:
    """Move `node` to `module`, and return its output with the type and shape of `like`."""
    node.metadata_props[MODULE] = module
    node.metadata_props.pop(MODULE_CLASS, None)
    node.outputs[0].type, node.outputs[0].shape = like.type, like.shape
    return node.outputs[0]
