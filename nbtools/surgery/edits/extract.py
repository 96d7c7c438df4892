"""The `extract` surgery, which cuts one module out of a graph as a model of its own.

A module often reads sizes that are computed outside it. Those are recomputed from the shapes of its own inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import MODEL, Bundle, ExtractedModule, Origin
from nbtools.bundle.roles import Role
from nbtools.graph.analysis.module_boundary import find_inputs, find_shape_values
from nbtools.graph.provenance import EXTRACTED, is_inside, module_of, step_of
from nbtools.graph.snapshot import snapshot
from nbtools.graph.tidy import tidy
from nbtools.graph.values import constant_of, dims_of, name_of
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.edits.module_outputs import find_graphs_with_module, find_module_outputs
from nbtools.surgery.one_pass.all_tokens import restore_all_tokens
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import run_shape_inference

if TYPE_CHECKING:
    import sympy

    from nbtools.graph.analysis.shapes import ShapeInference


# For each symbolic size, a value that has it, and on which axis.
SizeSources = dict["sympy.Expr", tuple[ir.Value, int]]

STATE = "hidden_states"
# What to call an input, by the operator that reads it and its index there.
_INPUT_NAMES = {
    ("Attention", 3): "attention_mask",
    ("RotaryEmbedding", 1): "cos",
    ("RotaryEmbedding", 2): "sin",
    ("Gather", 1): "input_ids",
}


@define_whole("interface")
def extract(editor: BundleEditor, module: str, part: str | None = None) -> None:
    """Keep one module as a model of its own, to run, time or send with a bug report.

    The values that it reads become the inputs, the main one called `hidden_states`, and its result becomes `output`.
    KV cache tensors keep their names. Parity feeds it the values that it gets inside the whole model.

    Args:
        module: The module's path, such as `transformer.h.0.mlp`.
        part: The graph to take it from, such as `"encoder"`, if several hold it. By default, the one with the most of
            its nodes, or the prefill graph in place of one for single decode steps.
    """
    bundle = editor.bundle
    if any(model.metadata_props.get(EXTRACTED) == module for model in bundle.values()):
        editor.skip(f"it is {module} alone already")
        return
    parts = find_graphs_with_module(bundle, module)
    if part is not None and part not in parts:
        raise Error(f"{module} is not in the graph {part!r}. Choose from: {', '.join(parts)}.")
    part = part or _choose_graph(bundle, parts)
    restore_all_tokens(editor, part)
    with editor.editing(part) as draft:
        results = find_module_outputs(draft, module)
        whole = replace(bundle, parts={**bundle, part: snapshot(draft.model)})
        ports = _cut_out(draft, module, results)
        draft.model.metadata_props[EXTRACTED] = module
        draft.done()
    extracted = ExtractedModule(module, whole, part, ports)
    origin = Origin(model_class=f"{module} of {bundle.origin.hub_id or bundle.origin.model_class or 'an ONNX file'}")
    editor.bundle = Bundle({MODEL: draft.model}, origin=origin, lossy=bundle.lossy, extracted=extracted)


def _choose_graph(bundle: Bundle, parts: list[str]) -> str:
    """Take the first graph, unless it runs single decode steps and a prefill graph holds the module too."""
    if not _is_decode_step_graph(bundle, parts[0]):
        return parts[0]
    decoders = (part for part in parts if bundle.named(part, Role.TOKENS))
    return next((part for part in decoders if not _is_decode_step_graph(bundle, part)), parts[0])


def _is_decode_step_graph(bundle: Bundle, part: str) -> bool:
    tokens = [value for value in bundle[part].graph.inputs if value.name in bundle.named(part, Role.TOKENS)]
    return any((dims_of(value) or [])[1:] == [1] for value in tokens)


def _cut_out(draft: Draft, module: str, results: list[ir.Value]) -> dict[str, str]:
    """Reduce the graph to the module. Return a map from each new input and output to its name in the whole graph."""
    for producer in (value.producer() for value in results):
        if producer and not is_inside(module_of(producer), module):
            raise Error(
                f"{step_of(producer)} has merged {module} with its neighbours. "
                f"Extract {module_of(producer)}, or undo that."
            )
    graph = draft.graph
    sizes = find_shape_values(graph)
    order = {value: index for index, node in enumerate(graph) for value in node.outputs}
    needs = find_inputs(results, module)
    data = sorted((value for value in needs if value not in sizes), key=lambda value: -order.get(value, -1))
    if wanted := [value for value in needs if value in sizes]:
        data += _recompute_sizes(draft, wanted, data)
    names = {**_name_inputs(data), **_name_outputs(results)}
    ports = {name: name_of(value) for value, name in names.items()}
    graph.inputs.clear()
    graph.outputs.clear()
    graph.outputs.extend([results[-1], *results[:-1]])
    for value in results:
        value.name = names[value]
    for value in sorted(data, key=lambda value: names[value] != STATE):
        _make_input(draft, value, names[value], module)
    tidy(draft.model)
    return ports


def _make_input(draft: Draft, value: ir.Value, name: str, module: str) -> None:
    if value.type is None:
        raise Error(f"The type of {value.name}, which {module} reads, cannot be inferred. Extract a larger module.")
    if value.producer() is not None:
        graph_input = ir.Value(name=name, type=value.type, shape=value.shape)
        ir.convenience.replace_all_uses_with(value, graph_input)
        value = graph_input
    draft.graph.inputs.append(value)


def _name_inputs(needs: list[ir.Value]) -> dict[ir.Value, str]:
    """Name the module's inputs. `needs` is ordered latest first, so the first float tensor is the hidden state."""
    names: dict[ir.Value, str] = {}
    for value in needs:
        roles = (_INPUT_NAMES.get((use.node.op_type, use.idx)) for use in value.uses())
        is_state = value.dtype is not None and value.dtype.is_floating_point() and len(dims_of(value) or []) > 1
        name = next(filter(None, roles), STATE if is_state else "input")
        taken = {*names.values(), *(name_of(each) for each in needs if each.is_graph_input())}
        if name in taken:
            name = f"input_{len(names)}"
        names[value] = name_of(value) if value.is_graph_input() else name
    return names


def _name_outputs(results: list[ir.Value]) -> dict[ir.Value, str]:
    names = {value: f"output_{number}" for number, value in enumerate(results[:-1], 1)} | {results[-1]: "output"}
    return {value: name_of(value) if value.is_graph_output() else name for value, name in names.items()}


def _recompute_sizes(draft: Draft, sizes: Sequence[ir.Value], sources: Sequence[ir.Value]) -> list[ir.Value]:
    """Compute each of `sizes` from the shapes of `sources`, and return those for which that is impossible."""
    inference = run_shape_inference(draft)
    axes = {size: (each, axis) for each in sources[::-1] for axis, size in enumerate(inference.sizes(each) or [])}
    to_recompute = {value: _find_values_to_recompute(value, inference, axes) for value in sizes}
    for value in dict.fromkeys(each for found_values in to_recompute.values() for each in found_values or []):
        extents, beside = inference.extents[value], value.consumers()[-1]
        entries = [_compute_size(draft, entry, axes, beside) for entry in extents.flat]
        rebuilt = draft.builder.op("Concat", *entries, at=beside, axis=0)
        if extents.ndim == 0:
            rebuilt = draft.builder.op("Squeeze", rebuilt, at=beside)
        if value.dtype not in (None, ir.DataType.INT64):
            rebuilt = draft.builder.op("Cast", rebuilt, at=beside, to=value.dtype)
        draft.replace(value, rebuilt)
    return [value for value, found_values in to_recompute.items() if found_values is None]


def _find_values_to_recompute(value: ir.Value, inference: ShapeInference, axes: SizeSources) -> list[ir.Value] | None:
    """Return `value` if `axes` determine it, or else the values that it is computed from, such as a range's ends.

    Returns `None` if one of those cannot be derived either.
    """
    extents, producer = inference.extents.get(value), value.producer()
    entries = list(extents.flat) if extents is not None and extents.ndim < 2 else []
    if entries and all(_is_derivable(each, axes) for each in entries):
        return [value]
    if producer is None or producer.op_type in ("Shape", "Size"):
        return None
    inputs = [each for each in producer.inputs if each and constant_of(each) is None]
    found = [_find_values_to_recompute(each, inference, axes) for each in inputs]
    return None if None in found else [each for values in found for each in values or []]


def _is_derivable(size: sympy.Expr, axes: SizeSources) -> bool:
    if size.is_Integer or size in axes:
        return True
    return bool(size.is_Add or size.is_Mul) and all(_is_derivable(each, axes) for each in size.args)


def _compute_size(draft: Draft, size: sympy.Expr, axes: SizeSources, beside: ir.Node) -> ir.Value:
    """Add the nodes that evaluate the sympy expression `size`, as a value of shape (1,)."""
    op = partial(draft.builder.op, at=beside)
    if size.is_Integer:
        return draft.constant("size", np.array([int(size)], np.int64))
    if size in axes:
        source, axis = axes[size]
        return op("Gather", op("Shape", source), draft.constant("axis", np.array([axis], np.int64)))
    operands = [_compute_size(draft, each, axes, beside) for each in size.args]
    return reduce(lambda left, right: op("Add" if size.is_Add else "Mul", left, right), operands)
