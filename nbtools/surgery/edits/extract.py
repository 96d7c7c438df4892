"""Compute sizes from other values than the graph does, as a module must once it is cut off from the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import MODEL, Bundle, ExtractedModule, Origin
from nbtools.bundle.roles import Role
from nbtools.graph.analysis.module_boundary import needs_of, size_values
from nbtools.graph.provenance import EXTRACTED, is_inside, module_of, step_of
from nbtools.graph.snapshot import snapshot
from nbtools.graph.tidy import tidy
from nbtools.graph.values import constant_of, dims_of, name_of
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft
from nbtools.surgery.edits.module_outputs import parts_with, true_results
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import infer

if TYPE_CHECKING:
    from nbtools.graph.analysis.shapes import Inference


# For a size: a value that has it, and on which axis.
Axes = dict[Any, tuple[ir.Value, int]]


def rebuild_sizes(draft: Draft, sizes: Sequence[ir.Value], sources: Sequence[ir.Value]) -> list[ir.Value]:
    """Read each of `sizes` from the shapes of `sources`. Returns those that these shapes do not tell."""
    inference = infer(draft)
    axes = {size: (each, axis) for each in sources[::-1] for axis, size in enumerate(inference.sizes(each) or [])}
    starts = {value: _starting_points(value, inference, axes) for value in sizes}
    for value in dict.fromkeys(each for points in starts.values() for each in points or []):
        extents, beside = inference.extents[value], value.consumers()[-1]
        entries = [_computed(draft, entry, axes, beside) for entry in extents.flat]
        rebuilt = draft.add("Concat", entries, beside=beside, axis=0).outputs[0]
        if extents.ndim == 0:
            rebuilt = draft.add("Squeeze", [rebuilt], beside=beside).outputs[0]
        if value.dtype not in (None, ir.DataType.INT64):
            rebuilt = draft.add("Cast", [rebuilt], beside=beside, to=value.dtype).outputs[0]
        draft.replace(value, rebuilt)
    return [value for value, points in starts.items() if points is None]


def _starting_points(value: ir.Value, inference: Inference, axes: Axes) -> list[ir.Value] | None:
    """`value` itself if `axes` tell it, or else what it is made from, as a range is from its ends."""
    extents, maker = inference.extents.get(value), value.producer()
    if extents is not None and extents.ndim < 2 and extents.size and all(_is_told(each, axes) for each in extents.flat):
        return [value]
    if maker is None or maker.op_type in ("Shape", "Size"):
        return None
    found = [_starting_points(each, inference, axes) for each in maker.inputs if each and constant_of(each) is None]
    return None if None in found else [point for points in found for point in points or []]


def _is_told(size: Any, axes: Axes) -> bool:
    is_arithmetic = size.is_Add or size.is_Mul
    return bool(size.is_Integer or size in axes or (is_arithmetic and all(_is_told(each, axes) for each in size.args)))


def _computed(draft: Draft, size: Any, axes: Axes, beside: ir.Node) -> ir.Value:
    def add(op_type: str, *inputs: ir.Value) -> ir.Value:
        return draft.add(op_type, inputs, beside=beside).outputs[0]

    if size.is_Integer:
        return draft.constant("size", np.array([int(size)], np.int64))
    if size in axes:
        source, axis = axes[size]
        return add("Gather", add("Shape", source), draft.constant("axis", np.array([axis], np.int64)))
    operands = [_computed(draft, each, axes, beside) for each in size.args]
    return reduce(lambda left, right: add("Add" if size.is_Add else "Mul", left, right), operands)


STATE = "hidden_states"
# What an input is called, by the operator that reads it and its place there.
_OPERANDS = {
    ("Attention", 3): "attention_mask",
    ("RotaryEmbedding", 1): "cos",
    ("RotaryEmbedding", 2): "sin",
    ("Gather", 1): "input_ids",
}


@define_whole("interface")
def extract(editor: BundleEditor, module: str, part: str | None = None) -> None:
    """Keep one module as a model of its own, to run, time or send with a bug report.

    `module` is its path, such as `transformer.h.0.mlp`. What it reads becomes the inputs, the main one called
    `hidden_states`, and what it hands on becomes `output`. Caches keep their names. Parity feeds it the values that it
    gets inside the whole model. `part` chooses among several graphs that hold the module.
    """
    bundle = editor.bundle
    if any(model.metadata_props.get(EXTRACTED) == module for model in bundle.values()):
        editor.skip(f"it is {module} alone already")
        return
    parts = parts_with(bundle, module)
    if part is not None and part not in parts:
        raise Error(f"{module} is not in the part {part!r}. Choose from: {', '.join(parts)}.")
    part = part or _fittest(bundle, parts)
    with editor.editing(part) as draft:
        results = true_results(draft, module)
        whole = replace(bundle, parts={**bundle, part: snapshot(draft.model)})
        ports = _cut_out(draft, module, results)
        draft.model.metadata_props[EXTRACTED] = module
        draft.done()
    extracted = ExtractedModule(module, whole, part, ports)
    origin = Origin(model_class=f"{module} of {bundle.origin.hub_id or bundle.origin.model_class or 'an ONNX file'}")
    editor.bundle = Bundle({MODEL: draft.model}, origin=origin, lossy=bundle.lossy, extracted=extracted)


def _fittest(bundle: Bundle, parts: list[str]) -> str:
    """The first, unless it is a step graph and the prompt's graph holds the module too."""
    prompts = [part for part in parts if bundle.named(part, Role.TOKENS) and not _is_for_steps(bundle, part)]
    return prompts[0] if prompts and _is_for_steps(bundle, parts[0]) else parts[0]


def _is_for_steps(bundle: Bundle, part: str) -> bool:
    tokens = [value for value in bundle[part].graph.inputs if value.name in bundle.named(part, Role.TOKENS)]
    return any((dims_of(value) or [])[1:] == [1] for value in tokens)


def _cut_out(draft: Draft, module: str, results: list[ir.Value]) -> dict[str, str]:
    """Returns, for each new input and output, the name that it has in the whole graph."""
    for maker in (value.producer() for value in results):
        if maker and not is_inside(module_of(maker), module):
            raise Error(
                f"{step_of(maker)} has merged {module} with its neighbours. Extract {module_of(maker)}, or undo that."
            )
    graph, sizes = draft.graph, size_values(draft.graph)
    order = {value: index for index, node in enumerate(graph) for value in node.outputs}
    needs = needs_of(results, module)
    data = sorted((value for value in needs if value not in sizes), key=lambda value: -order.get(value, -1))
    if wanted := [value for value in needs if value in sizes]:
        data += rebuild_sizes(draft, wanted, data)
    names = {**_input_names(data), **_output_names(results)}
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
        given = ir.Value(name=name, type=value.type, shape=value.shape)
        ir.convenience.replace_all_uses_with(value, given)
        value = given
    draft.graph.inputs.append(value)


def _input_names(needs: list[ir.Value]) -> dict[ir.Value, str]:
    """`needs` come latest first, and the hidden state is the last thing to be computed before a module runs."""
    names: dict[ir.Value, str] = {}
    for value in needs:
        roles = (_OPERANDS.get((use.node.op_type, use.idx)) for use in value.uses())
        is_state = value.dtype is not None and value.dtype.is_floating_point() and len(dims_of(value) or []) > 1
        name = next(filter(None, roles), STATE if is_state else "input")
        taken = {*names.values(), *(name_of(each) for each in needs if each.is_graph_input())}
        if name in taken:
            name = f"input_{len(names)}"
        names[value] = name_of(value) if value.is_graph_input() else name
    return names


def _output_names(results: list[ir.Value]) -> dict[ir.Value, str]:
    names = {value: f"output_{number}" for number, value in enumerate(results[:-1], 1)} | {results[-1]: "output"}
    return {value: name_of(value) if value.is_graph_output() else name for value, name in names.items()}
