"""Translate a captured program into a raw ONNX graph, with the plan's names and each node's source location."""

from __future__ import annotations

import ast
import re
import traceback

import onnx_ir as ir
import torch

from nbtools.base import progress
from nbtools.base.errors import Error, summarize_error
from nbtools.conversion.plan import PartPlan
from nbtools.conversion.source_location import format_location, format_source_line, list_causes
from nbtools.conversion.tracing.capture import PATCH_ADVICE, Captured
from nbtools.conversion.tracing.exporter import export_program
from nbtools.conversion.tracing.value_sizes import use_real_tensors
from nbtools.conversion.tracing.wrapper import PREFIX
from nbtools.graph import exporter_metadata
from nbtools.graph.provenance import MODULE, MODULE_CLASS, SOURCE, is_inside
from nbtools.graph.snapshot import values_of
from nbtools.graph.values import dims_of, name_of

_CLASS_HIERARCHY = "pkg.torch.onnx.class_hierarchy"


def translate(captured: Captured, opset: int) -> tuple[ir.Model, list[str]]:
    """Return the raw ONNX model, and a note for each fallback that the exporter took."""
    progress.report(f"translating the {captured.part.name}")
    try:
        with use_real_tensors(captured.part):
            model, notes = export_program(captured.program, opset, captured.part.name)
    except Exception as error:
        raise _explain_translation_error(error) from error
    if model.opset_imports[""] != opset:
        raise Error(f"This model cannot be expressed in opset {opset}. Try opset={model.opset_imports['']}.")
    _separate_outputs(model.graph)
    _name_ports(model, captured.traced_part)
    for value in list(model.graph.initializers.values()):
        value.name = _strip_prefix(name_of(value))
    _keep_only_provenance(model)
    return model, notes


def _explain_translation_error(error: BaseException) -> Error:
    """Build an error that names the module and the source line of the node that could not be translated."""
    causes = list_causes(error)
    # The exporter's message names a node of its decomposed copy of the graph, which only its stack frames still hold.
    held = [frame.f_locals.get("node") for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__)]
    where = ""
    if meta := next((node.meta for node in held if isinstance(node, torch.fx.Node)), None):
        module = next((path for path, _ in reversed(meta.get("nn_module_stack", {}).values())), "")
        frames = re.findall(r'File "(.+)", line (\d+)', meta.get("stack_trace", ""))
        source = format_source_line((file, int(line)) for file, line in frames)
        where = f" in {format_location(_strip_prefix(module), source)}"
    return Error(f"Translating to ONNX failed{where}: {summarize_error(causes[-1])} {PATCH_ADVICE}")


def _separate_outputs(graph: ir.Graph) -> None:
    """Add an `Identity` for each output that is also an input, a weight or an earlier output: a value has one name."""
    for index, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.Value(name=f"output_copy_{index}", type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=copy.name))
            graph.outputs[index] = copy


def _name_ports(model: ir.Model, part: PartPlan) -> None:
    """Name the inputs, the outputs and their axes, and use the axes' names in every shape inside the graph."""
    axes: dict[str, str] = {}
    for value, each in zip((*model.graph.inputs, *model.graph.outputs), (*part.inputs, *part.outputs), strict=True):
        value.name = each.name
        for dim, declared in zip(dims_of(value) or [], each.shape or (), strict=each.shape is not None):
            if isinstance(dim, str) and isinstance(declared, str):
                axes.setdefault(dim, declared)

    def rename_dim(dim: int | str | None) -> int | str | None:
        if not isinstance(dim, str):
            return dim
        return axes.get(dim) or re.sub(r"\w+", lambda symbol: axes.get(symbol[0], symbol[0]), dim)

    for value in values_of(model):
        if dims := dims_of(value):
            value.shape = ir.Shape(map(rename_dim, dims))


def _keep_only_provenance(model: ir.Model) -> None:
    """Keep each node's module and source line. The exporter's other metadata is bulky, and holds local paths."""
    for node in model.graph.all_nodes():
        module = (
            _strip_prefix(exporter_metadata.module_of(node))
            if exporter_metadata.NAME_SCOPES in node.metadata_props
            else ""
        )
        kept = {MODULE: module, SOURCE: exporter_metadata.source_of(node)}
        if module:
            kept[MODULE_CLASS] = ast.literal_eval(node.metadata_props[_CLASS_HIERARCHY])[-2].rpartition(".")[2]
        node.metadata_props.clear()
        node.metadata_props.update(kept)
    model.graph.metadata_props.clear()
    for value in values_of(model):
        value.metadata_props.clear()


def _strip_prefix(path: str) -> str:
    """Turn a module path of `FlatModel` into that of the user's model."""
    return path[len(PREFIX) + 1 :] if is_inside(path, PREFIX) else path
