"""Dummy prompts with images or recordings, in the layout that a multimodal model's processor would give them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbtools.bundle.specs import MediaSpec, TextSpec
from nbtools.data.inputs import draw_random_features
from nbtools.data.media import Arrays
from nbtools.data.text import pad_rows

_TEXT_BETWEEN_ITEMS = 3


def draw_item(spec: MediaSpec, size: tuple[int, int], random: np.random.Generator) -> Arrays:
    """Draw one dummy item.

    `size` is its height and width in steps, where those vary. Otherwise its first number counts the tiles, and its
    second is how many parts of a masked item are real, out of one more.
    """
    height, width = (each * spec.size_step for each in size)
    shapes = {
        "whole": (1, *spec.shape),
        "tiles": (1, size[0], *spec.shape),
        "anyres": (1, spec.most_tiles, *spec.shape),
        "padded_patches": (1, (size[0] * size[1] + 1) * spec.size_step**2, *spec.shape),
        "patches": (height * width, *spec.shape),
        "strip": (1, *spec.shape, height * width * spec.shape[-1]),
        "cropped": (1, *spec.shape, height, width),
    }
    item = {spec.values: draw_random_features(shapes[spec.layout], random)}
    if spec.layout == "padded_patches" and not spec.mask:
        places = np.arange(shapes[spec.layout][1])[None, :, None]
        item[str(spec.sizes)] = np.where(places < height * width, np.dstack([places % width, places // width]), -1)
    elif spec.sizes:
        item[spec.sizes] = np.array([[1, height, width] if spec.layout == "patches" else [height, width]])
    for name, shape in spec.extras.items():
        item[name] = draw_random_features((1, *shape), random) if shape else np.array([spec.size_step])
    if spec.mask:
        mask = item[spec.mask] = np.ones(spec.compute_mask_shape(item[spec.values].shape), np.int64)
        real = height * width if spec.layout == "padded_patches" else mask.shape[-1] * size[1] // (size[1] + 1)
        mask[..., real:] = 0
    return item


def draw_prompts(text: TextSpec, items_by_row: Sequence[int]) -> Arrays:
    """Draw a batch of dummy prompts, padded on the left, with that many images or recordings in each row."""
    spec = text.media
    assert spec is not None
    random = np.random.default_rng(list(items_by_row))
    plain_tokens = np.setdiff1d(np.arange(text.vocab_size), spec.reserved_token_ids)
    rows: list[np.ndarray] = []
    items: list[Arrays] = []
    for count in items_by_row:
        first = len(items)
        row = [random.choice(plain_tokens, _TEXT_BETWEEN_ITEMS)]
        for _ in range(count):
            height, width, tokens = spec.dummy_items[len(items) % len(spec.dummy_items)]
            items.append(draw_item(spec, (height, width), random))
            row += [np.full(tokens, spec.token_id), random.choice(plain_tokens, _TEXT_BETWEEN_ITEMS)]
        rows.append(np.concatenate(row))
        if spec.layout == "tiles":
            blank = {name: array[:, :0] for name, array in draw_item(spec, (1, 1), random).items()}
            items[first:] = [_concatenate([blank, *items[first:]], axis=1)]
    token_ids, mask = pad_rows(rows, int(plain_tokens[0]), pad_left=True)
    media = _concatenate(items) if any(items_by_row) else {}
    if media and spec.layout == "strip":
        media[spec.values] = np.concatenate([item[spec.values] for item in items], axis=-1)
    if media and spec.layout == "padded_patches" and not spec.mask:
        for positions, item in zip(media[str(spec.sizes)], items, strict=True):
            positions[item[spec.values].shape[1] :] = -1
    types = {name: (token_ids == spec.token_id).astype(np.int64) for name in spec.token_type_inputs}
    return {"input_ids": token_ids, "attention_mask": mask, **types, **media}


def _concatenate(items: Sequence[Arrays], axis: int = 0) -> Arrays:
    """Join items along `axis`, and pad their other axes with zeros, as a processor does."""

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        missing = np.max([each.shape for each in arrays], axis=0) - [each.shape for each in arrays]
        missing[:, axis] = 0
        return np.concatenate(
            [np.pad(each, [(0, gap) for gap in gaps]) for each, gaps in zip(arrays, missing, strict=True)], axis
        )

    return {name: join([item[name] for item in items]) for name in items[0]}
