"""Run a graph before and after its padding is removed, to find out which outputs that changes."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.data.cases import build_mask
from nbtools.data.dummy_inputs import as_sentences, draw_dummy_inputs
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import compute_tolerance, max_error
from nbtools.graph.analysis.packing import find_positions
from nbtools.graph.renames import original_names
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.runtime.recording.segments import UnfusedRunner
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.draft import Draft

_ROWS, _LENGTH = 3, 19
# Both graphs run the same kernels on the same numbers, so even a faint trace of the padding stands out.
_SHARE_OF_TOLERANCE = 0.1


class PaddingNeeded(Error):
    """A graph has to keep its padding. The message is the reason, worded for a `Skip`."""


def find_changed_outputs(draft: Draft, mask: ir.Value) -> list[str]:
    """Name the outputs that have a vector for each token and differ only at the padding. Raise if any other differs."""
    positions = find_positions(draft.graph)
    assert positions is not None
    batches = _draw_batches(draft.bundle, draft.model, mask)
    before = _run_batches(draft.bundle[draft.part], draft.part, batches)
    draft.graph.outputs.append(positions)
    after = _run_batches(draft.model, draft.part, batches)
    draft.graph.outputs.pop()
    masks = [feeds[name_of(mask)] != 0 for feeds in batches]
    if all(each[name_of(positions)].size == masks[0].size for each in after):
        raise PaddingNeeded("it pools at a padded position")
    changed = []
    for output in draft.graph.outputs:
        name, dims = name_of(output), dims_of(output) or []
        pairs = [(ours[name], theirs[name]) for ours, theirs in zip(after, before, strict=True)]
        if all(_is_same(*pair) for pair in pairs):
            continue
        real = ((ours[is_real], theirs[is_real]) for (ours, theirs), is_real in zip(pairs, masks, strict=True))
        if dims[:2] != dims_of(mask) or not all(_is_same(*pair) for pair in real):
            raise PaddingNeeded(f"{name} depends on what is computed at the padded positions")
        if math.prod(pairs[0][0].shape[2:]) == 1 or pairs[0][0].dtype.kind != "f":
            raise PaddingNeeded(f"{name} has one number for each position, and a zero at the padding could be the best")
        changed.append(name)
    return changed


def _is_same(actual: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = _SHARE_OF_TOLERANCE * compute_tolerance(expected)
    return actual.shape == expected.shape and max_error(actual, expected) <= tolerance


def _run_batches(model: ir.Model, part: str, batches: Sequence[Arrays]) -> list[Arrays]:
    try:
        runner = UnfusedRunner(model, RuntimeOptions(packs_weights=False), part)
        return [runner.run(feeds) for feeds in batches]
    except Error as error:
        raise PaddingNeeded(f"it could not be tried on padded batches: {error}") from error


def _draw_batches(bundle: Bundle, model: ir.Model, mask: ir.Value) -> list[Arrays]:
    """Draw batches that are padded on the right, on the left, and in the middle."""
    spec, originals = bundle.forward_spec, original_names(model)
    names = {originals.get(name, name): name for name in map(name_of, required_inputs(model.graph))}
    inputs = {name: each for name, each in spec.inputs.items() if name in names}
    mask_name = originals.get(name_of(mask), name_of(mask))
    batch_axis, length_axis = map(str, inputs[mask_name].shape)
    limits = spec.axes[length_axis]
    length = min(max(_LENGTH, 2 * limits.least), limits.longest or math.inf)
    sizes = {**spec.typical_sizes, batch_axis: _ROWS, length_axis: int(length)}
    right = build_mask(_ROWS, sizes[length_axis], "right")
    # Both ends are real here, so a model that pools at either has to show whether it reads the rest.
    middle = right | right[-1, ::-1]
    config = json.loads(bundle.assets.get("config.json", b"{}"))
    add_special_tokens = as_sentences(SimpleNamespace(**config.get("text_config", config)))
    batches = []
    for seed, each in enumerate((right, right[:, ::-1], middle)):
        arrays = draw_dummy_inputs(inputs, spec.axes, sizes, False, seed)
        arrays = add_special_tokens({**arrays, mask_name: each.astype(inputs[mask_name].dtype)})
        batches.append({names[name]: np.array(array, order="C") for name, array in arrays.items()})
    return batches
