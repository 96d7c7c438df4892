from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Annotated

from pydantic import Field

from nbtools.base.errors import Error, unknown_name_error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import FixedShapes, ForwardSpec
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.runtime.engine import Engine, restore_names
from nbtools.runtime.forward_pass import batch_axes, masked_axes
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.attention.sizes import fix_sizes
from nbtools.surgery.definition import define_whole
from nbtools.surgery.draft import Skip
from nbtools.surgery.perform import BundleEditor
from nbtools.runtime.padding_check import is_padding_exact

_MOST_ROWS = 4096
_MOST_NUMBERS = 2**30

_Size = Annotated[int, Field(ge=1)]


@define_whole("interface")
def fix_shapes(
    editor: BundleEditor,
    batch_size: Annotated[int, Field(ge=1, le=_MOST_ROWS)] = 1,
    max_length: _Size | None = None,
    sizes: dict[str, _Size] | None = None,
) -> None:
    """Make every size a number, for accelerators that compile a graph ahead of time.

    `max_length` is in tokens, or in samples of audio. `sizes` fixes other axes by name, such as `{"height": 224}`.
    `run` then pads a smaller batch or a shorter input, and cuts the padding off the outputs again, but only where that
    leaves the result as it is. The step finds that out by running the graph with and without padding. Elsewhere, as
    with wav2vec2-base, a smaller input is refused. So is any larger one.
    """
    bundle = editor.bundle
    if bundle.text or any(bundle.ports.values()) or str(bundle.origin.task).startswith("text-to-"):
        editor.skip("its sizes change while it generates; for text, static_cache() fixes them")
        return
    axes = _open_axes(bundle)
    chosen = _chosen(bundle, axes, batch_size, max_length, sizes or {})
    _check_room(bundle, chosen)
    for axis, part in ((axis, part) for axis, (part, _) in axes.items() if axis not in chosen):
        editor.skipped.append(Skip(part, "", f"{axis} still varies: give max_length= or sizes={{{axis!r}: ...}}"))
    if not chosen:
        editor.skip("none of its sizes varies, or has a name")
        return
    for part in bundle:
        with editor.editing(part) as draft:
            fix_sizes(draft, chosen)
    editor.matched = len(chosen)
    if bundle.extracted:
        editor.notes.append("An extracted module's inputs are not padded. Give run and parity these very sizes.")
    if bundle.forward:
        original = restore_names(bundle)
        fixed = _fixed_shapes(original, bundle.forward, chosen)
        fixed = replace(fixed, paddable=fixed.paddable | _try_padding(editor, original, fixed, chosen))
        editor.bundle = replace(editor.bundle, forward=replace(bundle.forward, fixed=fixed))


def _open_axes(bundle: Bundle) -> dict[str, tuple[str, int]]:
    """Each named axis that a caller sizes, with its part and its place in the shape."""
    return {
        dim: (part, index)
        for part, model in bundle.items()
        for value in required_inputs(model.graph)
        for index, dim in enumerate(dims_of(value) or [])
        if isinstance(dim, str) and dim.isidentifier()
    }


def _chosen(
    bundle: Bundle, axes: Mapping[str, tuple[str, int]], rows: int, length: int | None, named: Mapping[str, int]
) -> dict[str, int]:
    if stray := [axis for axis in named if axis not in axes]:
        raise unknown_name_error("dynamic axis", stray[0], axes)
    lengths = masked_axes(bundle.forward) if bundle.forward else {axis for axis in axes if axes[axis][1] == 1}
    if length is not None and not lengths & axes.keys():
        raise Error("max_length= needs an input whose length varies, and this model has none. Name an axis in sizes=.")
    chosen = {axis: rows for axis, (_, index) in axes.items() if index == 0}
    chosen |= {axis: length for axis in lengths & axes.keys() if length} | dict(named)
    for name, axis in bundle.forward.axes.items() if bundle.forward else ():
        if name in chosen and not axis.least <= chosen[name] <= (axis.longest or chosen[name]):
            choices = f"from {axis.least} to {axis.longest}" if axis.longest else f"{axis.least} or more"
            raise Error(f"{name} cannot be fixed at {chosen[name]}. Choose {choices}.")
    return chosen


def _check_room(bundle: Bundle, chosen: Mapping[str, int]) -> None:
    """`run` pads every input to these sizes."""
    for value in (value for model in bundle.values() for value in required_inputs(model.graph)):
        shape = [dim if isinstance(dim, int) else chosen.get(dim or "", 1) for dim in dims_of(value) or []]
        if prod(shape) > _MOST_NUMBERS:
            raise Error(
                f"{value.name} would have the shape {shape}, which is past the limit of {_MOST_NUMBERS:,} numbers. "
                "Choose smaller sizes."
            )


def _fixed_shapes(before: Bundle, spec: ForwardSpec, chosen: Mapping[str, int]) -> FixedShapes:
    earlier = spec.fixed or FixedShapes({}, {})
    shapes = {name_of(value): tuple(dims_of(value) or ()) for model in before.values() for value in model.graph.outputs}
    return replace(earlier, sizes={**earlier.sizes, **chosen}, outputs={**shapes, **earlier.outputs})


def _try_padding(
    editor: BundleEditor, before: Bundle, fixed: FixedShapes, chosen: Mapping[str, int]
) -> dict[str, bool]:
    """For each newly fixed axis that `run` could pad, whether it may. Only the dynamic graphs can show that."""
    assert before.forward is not None
    engine, paddable = Engine(before, RuntimeOptions(packs_weights=False)), {}
    for axis in sorted((batch_axes(before.forward) | masked_axes(before.forward)) & chosen.keys()):
        try:
            paddable[axis] = is_padding_exact(engine, fixed, axis)
            reason = f"Padding the {axis} changes this model's result."
        except Error as error:
            paddable[axis], reason = False, f"Padding the {axis} could not be tried: {error}"
        if not paddable[axis]:
            editor.notes.append(f"{reason} So run takes a {axis} of exactly {chosen[axis]}, and refuses any other.")
    return paddable
