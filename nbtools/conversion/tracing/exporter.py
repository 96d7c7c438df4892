"""Run `torch.onnx.export` on a fast path that skips the work it would repeat.

The fast path gives the same graph. Where it does not apply, the exporter runs as usual, and a note says so.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from nbtools.base.errors import Error, summarize_error
from nbtools.conversion.quiet import quiet
from nbtools.conversion.source_location import list_causes
from nbtools.conversion.tracing.translations import find_translations
from nbtools.patching import Patch, apply_patches

# What another version of torch raises if it has moved or changed an internal name. `Error` is a missing patch target.
_CHANGED_INTERNALS = (ImportError, AttributeError, TypeError, Error)


def export_program(program: ExportedProgram, opset: int, name: str) -> tuple[ir.Model, list[str]]:
    """Translate the program of the graph `name`. Return the ONNX model, and a note for each fallback that was taken."""
    notes: list[str] = []
    try:
        with apply_patches(_list_fast_path_patches(name, notes)):
            return _run_exporter(program, opset), notes
    # The exporter wraps whatever one of its steps raises. If the model is at fault, the second run fails too.
    except (*_CHANGED_INTERNALS, torch.onnx.OnnxExporterError) as error:
        cause = summarize_error(list_causes(error)[-1])
    note = f"Translated the {name} with torch's unpatched, slower exporter, because the fast path failed: {cause}"
    return _run_exporter(program, opset), [note]


def _run_exporter(program: ExportedProgram, opset: int) -> ir.Model:
    # With gradients on, attention with a learned bias (T5's) gets another memory layout than it was traced with.
    with quiet("torch.onnx"), quiet("onnx_ir"), torch.no_grad():
        options = {"custom_translation_table": find_translations(program), "optimize": False, "verbose": False}
        model: ir.Model = torch.onnx.export(program, opset_version=opset, **options).model
    return model


def _list_fast_path_patches(name: str, notes: list[str]) -> list[Patch]:
    """List the patches of the exporter. If the program has to be traced again, they append the reason to `notes`."""
    # Imported here, so that the export still works with a torch that lacks one of the internal names.
    from nbtools.compat import torch_onnx
    from nbtools.conversion.tracing.lowering import NeedsRetracing, lower_program

    def decompose(program: ExportedProgram, registry: Any) -> ExportedProgram:
        try:
            return lower_program(program, registry.is_registered, torch_onnx.get_decompositions(registry))
        except NeedsRetracing as reason:
            notes.append(f"Traced the {name} again to decompose its operators, which is slower, because {reason}.")
        return torch_onnx.decompose_by_retracing(program, registry)

    return [
        Patch(torch_onnx.LIST_TRANSLATIONS, torch_onnx.list_translations, "The original parses each one's source."),
        Patch(torch_onnx.BUILD_REGISTRY, torch_onnx.get_registry, "The table of translations never changes."),
        Patch(torch_onnx.DECOMPOSE_PROGRAM, decompose, "Most nodes need no decomposing."),
        Patch(torch_onnx.PROMOTE_NODE, torch_onnx.promote_node, "Each node has its traced result already."),
    ]
