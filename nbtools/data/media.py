"""The images or recordings of a multimodal prompt, as its processor makes them: check them, and split them.

An item is what the encoder takes in one run: one image or recording, or all the tiles of one row.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.specs import MediaSpec, TextSpec
from nbtools.data.inputs import cast_safely

Arrays = dict[str, np.ndarray]


def validate_media(spec: MediaSpec, given: Mapping[str, Any]) -> Arrays:
    """Return those of the encoder's inputs that are in `given`, once their shapes are known to fit."""
    if spec.values not in given:
        if stray := [name for name in spec.input_names if name in given]:
            raise Error(f"{stray[0]}= goes with {spec.values}=. Pass all that the processor made.")
        return {}
    values = cast_safely(spec.values, given[spec.values], np.float32)
    wanted = spec.describe_shape()
    fits = values.ndim == len(wanted) and all(
        isinstance(size, str) or size == found for size, found in zip(wanted, values.shape, strict=True)
    )
    if not fits or not values.size:
        axes = ", ".join(map(str, wanted))
        raise Error(f"{spec.values} has the shape {values.shape}, and the graph takes ({axes}). Use the processor.")
    if not np.isfinite(values).all():
        raise Error(f"{spec.values} holds NaN or infinity. Check the {spec.kind} that it was made from.")
    arrays = {spec.values: values}
    if spec.mask and spec.mask in given:
        mask = arrays[spec.mask] = cast_safely(spec.mask, given[spec.mask], np.int64)
        if mask.shape != (shape_of_mask := spec.compute_mask_shape(values.shape)):
            raise Error(f"{spec.mask} has the shape {mask.shape}, and {spec.values} needs {shape_of_mask}.")
    if spec.sizes:
        if spec.sizes not in given:
            raise Error(f"{spec.values}= needs {spec.sizes}=. Pass all that the processor made.")
        arrays[spec.sizes] = _validate_sizes(spec, cast_safely(spec.sizes, given[spec.sizes], np.int64), values)
    count = len(arrays[spec.sizes or spec.values])
    for name, shape in spec.extras.items():
        if name not in given or np.shape(given[name]) != (count, *shape):
            raise Error(f"{spec.values}= needs {name}= of shape {(count, *shape)}. Pass all that the processor made.")
        arrays[name] = cast_safely(name, given[name], np.float32 if shape else np.int64)
    return arrays


def _validate_sizes(spec: MediaSpec, sizes: np.ndarray, values: np.ndarray) -> np.ndarray:
    if spec.layout == "patches":
        fits = sizes.shape[1:] == (3,) and sizes.prod(axis=1).sum() == len(values)
        if fits and (sizes[:, 0] != 1).any():
            raise Error(f"{spec.sizes} describes a video, and the export takes only images. Pass single frames.")
        fits = fits and not (sizes[:, 1:] % spec.size_step).any()
    elif spec.layout == "strip":
        fits = sizes.shape[1:] == (2,) and sizes.prod(axis=1).sum() * spec.shape[-1] == values.shape[-1]
        fits = fits and not (sizes % spec.size_step).any()
    elif spec.layout == "padded_patches" and spec.mask:
        fits = sizes.shape == (len(values), 2) and (sizes.prod(axis=1) <= values.shape[1]).all()
    elif spec.layout == "padded_patches":
        fits = sizes.shape == (*values.shape[:2], 2)
    else:
        fits = sizes.shape == (len(values), 2) and (spec.layout == "anyres" or (sizes <= values.shape[-2:]).all())
    # A padding patch has the position -1.
    if not fits or sizes.min() < (-1 if spec.layout == "padded_patches" else 1):
        raise Error(f"{spec.sizes} does not describe {spec.values}. Pass both as the processor made them.")
    return sizes


def split_items(spec: MediaSpec, arrays: Mapping[str, np.ndarray]) -> list[Arrays]:
    """Split the encoder's inputs into items. A mask that was left out is all ones, and padding tiles are dropped."""
    if spec.values not in arrays:
        return []
    values = arrays[spec.values]
    whole = {name: arrays[name] for name in spec.input_names if name in arrays}
    if spec.mask and spec.mask not in whole:
        whole[spec.mask] = np.ones(spec.compute_mask_shape(values.shape), np.int64)
    pieces = list(values[:, None])
    if spec.layout in ("patches", "strip"):
        ends = whole[str(spec.sizes)].prod(axis=1).cumsum()[:-1]
        pieces = np.split(values, ends * spec.shape[-1], axis=-1) if spec.layout == "strip" else np.split(values, ends)
    items = [
        {**{name: array[row : row + 1] for name, array in whole.items()}, spec.values: piece}
        for row, piece in enumerate(pieces)
    ]
    if spec.layout == "tiles":
        is_real = [row.reshape(len(row), -1).any(axis=1) for row in values]
        pairs = zip(items, is_real, strict=True)
        return [{name: array[:, real] for name, array in item.items()} for item, real in pairs if real.any()]
    return items


def select_media(text: TextSpec, inputs: Mapping[str, np.ndarray]) -> Arrays:
    """Pick out what a multimodal prompt has beside its token ids and their mask."""
    names = (*text.media.input_names, *text.media.token_type_inputs) if text.media else ()
    return {name: inputs[name] for name in names if name in inputs}


def extend_token_types(text: TextSpec, media: Arrays, length: int) -> Arrays:
    """Fit the result of `select_media` to one pass over `length` tokens, in which those after the prompt are text."""
    types = text.media.token_type_inputs if text.media else ()
    return {
        name: np.pad(array, ((0, 0), (0, length)))[:, :length] if name in types else array
        for name, array in media.items()
    }


def replace_generated_placeholders(
    text: TextSpec, media: Arrays, token_ids: np.ndarray, prompt_length: int
) -> np.ndarray:
    """Put another token where a model has generated a placeholder. In one pass, PyTorch wants an image for each."""
    if text.media is None or text.media.values not in media:
        return token_ids
    is_generated = (token_ids == text.media.token_id) & (np.arange(token_ids.shape[1]) >= prompt_length)
    return np.where(
        is_generated,
        min(set(range(len(text.media.reserved_token_ids) + 1)) - set(text.media.reserved_token_ids)),
        token_ids,
    )
