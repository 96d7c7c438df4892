"""Turn the preprocessed images or recordings of a prompt back into pictures, which show what the model was given."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nbtools.bundle.specs import MediaSpec, TextSpec
from nbtools.data.media import Arrays, split_items

_COLOURS = 3


def render_prompts(text: TextSpec, inputs: Mapping[str, np.ndarray]) -> dict[int, np.ndarray]:
    """Return, by row, a picture of the last item of each prompt that has one."""
    spec = text.media
    if spec is None or not (items := split_items(spec, inputs)):
        return {}
    counts = (inputs["input_ids"] == spec.token_id).sum(axis=1)
    # An item's tokens are in proportion to its size, so the row's share of the tokens tells which item it ends with.
    ends = np.cumsum([_measure_item(spec, item) for item in items])
    lasts = np.abs(ends / ends[-1] - (counts.cumsum() / counts.sum())[:, None]).argmin(axis=1)
    return {row: _render_item(spec, items[last]) for row, last in enumerate(lasts) if counts[row]}


def _measure_item(spec: MediaSpec, item: Arrays) -> int:
    if spec.layout == "padded_patches" and not spec.mask:
        return int((item[str(spec.sizes)] >= 0).sum())
    if spec.sizes and spec.layout != "anyres":
        return int(item[spec.sizes].prod())
    return int(item[spec.mask].sum() if spec.mask and spec.kind == "audio" else item[spec.values].size)


def _render_item(spec: MediaSpec, item: Arrays) -> np.ndarray:
    """Turn an item back into a picture of (height, width, colours), from 0 to 1. Of tiles, the last is the overview."""
    values = item[spec.values]
    if spec.kind == "audio":
        picture = values[0, ::-1, : int(item[spec.mask].sum()) if spec.mask else None, None]
    elif spec.layout == "patches":
        _, height, width = item[str(spec.sizes)][0]
        picture = _join_patches(values, height, width, spec.size_step)
    elif spec.layout == "padded_patches":
        sizes = item[str(spec.sizes)][0]
        height, width = sizes if spec.mask else sizes.max(axis=0)[::-1] + 1
        side = math.isqrt(values.shape[-1] // _COLOURS)
        patches = values[0, : height * width].reshape(height, width, side, side, _COLOURS)
        picture = patches.transpose(0, 2, 1, 3, 4).reshape(height * side, width * side, _COLOURS)
    elif spec.layout == "strip":
        height, width = item[str(spec.sizes)][0]
        picture = np.concatenate(np.split(values[0], height, axis=-1), axis=1).transpose(1, 2, 0)
    elif spec.layout == "anyres":
        picture = values[0, 0].transpose(1, 2, 0)
    else:
        height, width = item[spec.sizes][0] if spec.sizes else (None, None)
        picture = values.reshape(-1, *values.shape[-3:])[-1, :_COLOURS, :height, :width].transpose(1, 2, 0)
    scaled = (picture - picture.min()) / (np.ptp(picture) or 1)
    return np.broadcast_to(scaled[..., :1], (*scaled.shape[:2], _COLOURS)) if scaled.shape[2] < _COLOURS else scaled


def _join_patches(patches: np.ndarray, height: int, width: int, step: int) -> np.ndarray:
    """Patches come in squares of `step` a side, and each may hold its frame twice, as if it were a video."""
    if patches.ndim == 4 and patches.shape[-1] == _COLOURS:
        patches = np.moveaxis(patches, -1, 1)
    area = patches[0].size // _COLOURS
    side = math.isqrt(area if math.isqrt(area) ** 2 == area else area // 2)
    frames = patches.reshape(len(patches), _COLOURS, -1)[..., : side * side]
    squares = frames.reshape(height // step, width // step, step, step, _COLOURS, side, side)
    return squares.transpose(0, 2, 5, 1, 3, 6, 4).reshape(height * side, width * side, _COLOURS)
