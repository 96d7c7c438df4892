"""A module's results, also where a fusion has since reached across its border."""

from __future__ import annotations

import onnx_ir as ir

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.module_boundary import modules_of, results_of
from nbtools.graph.provenance import ABSORBED, MODULE, MODULE_CLASS, home_of, is_inside, module_of, step_of
from nbtools.graph.tidy import tidy
from nbtools.graph.values import only_user
from nbtools.surgery.draft import Draft
from nbtools.surgery.shaping import fill_in_shapes

_PLAIN_NORMS = {
    "SkipLayerNormalization": "LayerNormalization",
    "SkipSimplifiedLayerNormalization": "SimplifiedLayerNormalization",
}


def parts_with(bundle: Bundle, module: str, kind: str = "module", others: frozenset[str] = frozenset()) -> list[str]:
    """The parts that compute some of `module`, the one with the most of it first. `others` are further known names."""
    modules = {part: modules_of(model.graph) for part, model in bundle.items()}
    if not any(module in known for known in modules.values()):
        if not others and not any(modules.values()):
            raise Error("This file does not say which module each node came from, so no module can be named in it.")
        raise unknown_name_error(kind, module, others.union(*modules.values()))
    sizes = {part: sum(is_inside(module_of(node), module) for node in bundle[part].graph) for part in bundle}
    return sorted((part for part in bundle if module in modules[part]), key=lambda part: -sizes[part])


def true_results(draft: Draft, module: str) -> list[ir.Value]:
    """The values that PyTorch's module gives. It is an error if a fusion has left no such value."""
    fill_in_shapes(draft)
    for node in draft.nodes(*_PLAIN_NORMS):
        added_in = node.metadata_props.get(ABSORBED)
        if added_in is not None and is_inside(added_in, module) != is_inside(module_of(node), module):
            _part_add_from_norm(draft, node, added_in)
    tidy(draft.model)
    results = results_of(draft.graph, module)
    for value in results:
        if not is_inside(home := home_of(value), module) and (maker := value.producer()):
            raise Error(
                f"The result of {module} is no longer a value of its own: {step_of(maker)} has merged it with the work "
                f"of {home or 'the top module'}. Name that module, or undo {step_of(maker)}."
            )
    if not results:
        raise Error(
            f"{module} gives no value in the main graph of the {draft.part}: it runs inside a branch or a loop, or "
            "gives only sizes. Name another module, or export without layout=."
        )
    return results


def _part_add_from_norm(draft: Draft, fused: ir.Node, added_in: str) -> None:
    x, skip, *weights = fused.inputs
    assert x is not None
    total, y = _added_in(added_in, draft.add("Add", [x, skip], beside=fused), like=x), fused.outputs[0]
    if len(fused.outputs) > 3:
        draft.replace(fused.outputs[3], total)
    # The fusion moved OPT's reshape from before the norm to after it.
    if (moved := only_user(y)) and moved.op_type == "Reshape" and step_of(moved) == step_of(fused):
        y, shape = moved.outputs[0], moved.inputs[1]
        kept = [node for node in total.consumers() if node.op_type == "Reshape" and node.inputs[1] is shape]
        total = _added_in(added_in, kept[0] if kept else draft.add("Reshape", [total, shape], beside=fused), like=y)
    epsilon = fused.attributes.get_float("epsilon")
    norm = draft.add(_PLAIN_NORMS[fused.op_type], [total, *weights], beside=fused, axis=-1, epsilon=epsilon)
    draft.replace(y, norm.outputs[0])


def _added_in(module: str, node: ir.Node, like: ir.Value) -> ir.Value:
    node.metadata_props[MODULE] = module
    node.metadata_props.pop(MODULE_CLASS, None)
    node.outputs[0].type, node.outputs[0].shape = like.type, like.shape
    return node.outputs[0]
