"""The `fix_shapes` surgery."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Annotated

import onnx_ir as ir
from pydantic import Field

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.analysis.packing import find_mask
from nbtools.graph.values import dims_of, is_unnamed_dim, required_inputs
from nbtools.surgery.attention.sizes import fix_sizes, parse_symbols
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Draft, Skip
from nbtools.surgery.one_pass.all_tokens import restore_padding
from nbtools.surgery.perform import BundleEditor
from nbtools.surgery.shaping import run_shape_inference
from nbtools.surgery.task_hooks import find_task

_MAX_BATCH_SIZE = 4096
_MAX_ELEMENTS = 2**30

_Size = Annotated[int, Field(ge=1)]


@define_whole("interface")
def fix_shapes(
    editor: BundleEditor,
    batch_size: Annotated[int, Field(ge=1, le=_MAX_BATCH_SIZE)] = 1,
    max_length: _Size | None = None,
    sizes: dict[str, _Size] | None = None,
) -> None:
    """Make every shape static, for accelerators that compile a graph ahead of time.

    `run` then pads a smaller batch or a shorter input, and cuts the padding off the outputs again, but only where that
    leaves the result as it is. The step finds that out by running the graph with and without padding. Elsewhere, as
    with wav2vec2-base, a smaller input is refused. So is any larger one.

    Args:
        batch_size: The size of each input's first axis.
        max_length: The sequence length, in tokens or in samples of audio. By default it stays dynamic.
        sizes: The sizes of other axes by name, such as `{"height": 224}`. An axis that the file writes as `-1`, as
            `?` or with no name is called after its input and its position, such as `"image_axis_2"`.
    """
    bundle, task = editor.bundle, find_task(editor.bundle)
    if task.can_generate or any(bundle.ports.values()):
        editor.skip("its sizes change while it generates; for text, static_cache() fixes them")
        return
    original, bundle = bundle, _name_unnamed_axes(editor)
    axes = _find_dynamic_axes(bundle)
    chosen = _choose_sizes(task.find_length_axes(bundle), axes, batch_size, max_length, sizes or {})
    task.validate_fixed_sizes(bundle, chosen)
    _check_input_sizes(bundle, chosen)
    for axis, part in ((axis, part) for axis, (part, _) in axes.items() if axis not in chosen):
        editor.skipped.append(Skip(part, "", f"{axis} still varies: give max_length= or sizes={{{axis!r}: ...}}"))
    if not chosen:
        editor.bundle = original
        editor.skip("none of its sizes varies")
        return
    for part in bundle:
        with editor.editing(part) as draft:
            if (mask := find_mask(draft.graph)) and any(axis in chosen for axis in dims_of(mask) or []):
                restore_padding(draft)
                editor.notes.append("The padding is computed again, since the number of real tokens is no fixed size.")
            fix_sizes(draft, chosen)
            if not bundle.spec.is_exported:
                _declare_fixed_outputs(draft)
    editor.matched = len(chosen)
    if bundle.extracted:
        editor.notes.append("An extracted module's inputs are not padded. Give run and parity exactly these sizes.")
    spec, notes = task.record_fixed_sizes(bundle, chosen)
    editor.bundle = replace(editor.bundle, spec=spec)
    editor.notes += notes


def _name_unnamed_axes(editor: BundleEditor) -> Bundle:
    """Give a name to each axis of a required input that has neither a size nor a name of its own."""

    def is_nameless(dim: int | str | None) -> bool:
        return is_unnamed_dim(dim) and not str(dim).startswith("unk__")

    for part, model in editor.bundle.items():
        if not any(is_nameless(dim) for value in required_inputs(model.graph) for dim in dims_of(value) or []):
            continue
        with editor.editing(part) as draft:
            for value in (value for value in required_inputs(draft.graph) if value.shape is not None):
                dims = enumerate(dims_of(value) or [])
                value.shape = ir.Shape(f"{value.name}_axis_{axis}" if is_nameless(dim) else dim for axis, dim in dims)
    return editor.bundle


def _declare_fixed_outputs(draft: Draft) -> None:
    """Write the sizes that now follow into the outputs, whose axes may have other names than the inputs', or none."""
    inference = run_shape_inference(draft)
    for value in (value for value in draft.graph.outputs if value.shape is not None):
        pairs = zip(dims_of(value) or [], inference.sizes(value) or [], strict=True)
        value.shape = ir.Shape(int(size) if size.is_Integer else dim for dim, size in pairs)


def _find_dynamic_axes(bundle: Bundle) -> dict[str, tuple[str, int]]:
    """Map each named axis of the required inputs to its graph and its position, unless it is a formula of others."""
    axes = {
        dim: (part, index)
        for part, model in bundle.items()
        for value in required_inputs(model.graph)
        for index, dim in enumerate(dims_of(value) or [])
        if isinstance(dim, str)
    }

    def is_formula(name: str) -> bool:
        symbols = {each for each in parse_symbols(name) if not each.isdigit()}
        return not name.isidentifier() and (
            bundle.spec.is_exported or bool(symbols and name not in symbols and symbols <= axes.keys())
        )

    return {name: place for name, place in axes.items() if not is_formula(name)}


def _choose_sizes(
    length_axes: set[str],
    axes: Mapping[str, tuple[str, int]],
    batch_size: int,
    max_length: int | None,
    named: Mapping[str, int],
) -> dict[str, int]:
    if unknown := [axis for axis in named if axis not in axes]:
        raise unknown_name_error("dynamic axis", unknown[0], axes)
    if max_length is not None and not length_axes & axes.keys():
        raise Error("max_length= needs an input whose length varies, and this model has none. Name an axis in sizes=.")
    chosen = {axis: batch_size for axis, (_, index) in axes.items() if index == 0}
    return chosen | {axis: max_length for axis in length_axes & axes.keys() if max_length} | dict(named)


def _check_input_sizes(bundle: Bundle, chosen: Mapping[str, int]) -> None:
    """Refuse sizes that would make an input huge, since `run` pads every input to them."""
    for value in (value for model in bundle.values() for value in required_inputs(model.graph)):
        shape = [dim if isinstance(dim, int) else chosen.get(dim or "", 1) for dim in dims_of(value) or []]
        if prod(shape) > _MAX_ELEMENTS:
            raise Error(
                f"{value.name} would have the shape {shape}, which is past the limit of {_MAX_ELEMENTS:,} numbers. "
                "Choose smaller sizes."
            )
