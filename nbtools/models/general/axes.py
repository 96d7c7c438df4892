"""Find the dynamic axes of a sample, and which are tied together, by running the model at other sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nbtools.conversion.plan import BATCH, LENGTH, SAMPLES
from nbtools.data.inputs import Arrays

InputAxis = tuple[str, int]
"""An input's name, and one of its axes."""

_MAX_TRIES = 16
_INSTEAD_OF_ONE = 5
_USUAL_NAMES = {
    ("input_ids", 1): LENGTH,
    ("decoder_input_ids", 1): "decoder_sequence_length",
    ("input_values", 1): SAMPLES,
    ("pixel_values", 2): "height",
    ("pixel_values", 3): "width",
}


@dataclass(frozen=True)
class DynamicAxis:
    """Input axes that change size together.

    Attributes:
        places: The axes.
        size: Their size in the sample.
        other: A second size at which the model ran.
    """

    places: tuple[InputAxis, ...]
    size: int
    other: int


def is_mask(name: str, array: np.ndarray) -> bool:
    """Tell whether an input masks padding, by its name and values. Longformer's global mask marks tokens instead."""
    is_named = "mask" in name and not name.startswith("global_")
    return is_named and array.ndim > 1 and bool(np.isin(array, (0, 1)).all())


def find_axes(sample: Arrays, runs: Callable[[Arrays], bool]) -> dict[str, DynamicAxis]:
    """Find the smallest groups of equal-sized axes that the model lets change. A mask follows what it masks."""
    followers = _find_masked_axes(sample)
    free = [(name, at) for name, array in sample.items() if not is_mask(name, array) for at in range(array.ndim)]
    found: dict[str, DynamicAxis] = {}
    while free:
        first = free.pop(0)
        size = _size(sample, first)
        alike = [place for place in free if _size(sample, place) == size and (place[1] == 0) == (first[1] == 0)]
        for group, other in itertools.product(_list_axis_groups(first, alike, size), _other_sizes(size)):
            places = (*group, *(follower for follower, leader in followers.items() if leader in group))
            if runs(resize_inputs(sample, dict.fromkeys(places, other))):
                found[_name_axis(first, found)] = DynamicAxis(places, size, other)
                free = [place for place in free if place not in group]
                break
    return found


def resize_inputs(sample: Arrays, sizes: Mapping[InputAxis, int]) -> Arrays:
    """Resize inputs by cutting or repeating them, which keeps every value one that the model accepts."""
    arrays = dict(sample)
    for (name, at), size in sizes.items():
        arrays[name] = arrays[name].take(np.arange(size), at, mode="wrap")
    return arrays


def _size(sample: Arrays, place: InputAxis) -> int:
    return int(sample[place[0]].shape[place[1]])


def _list_axis_groups(first: InputAxis, alike: list[InputAxis], size: int) -> Iterator[tuple[InputAxis, ...]]:
    """Yield the groups to try. An axis of size 1 broadcasts silently, so there the largest groups go first."""
    counts = range(len(alike), -1, -1) if size == 1 else range(len(alike) + 1)
    groups = ((first, *others) for count in counts for others in itertools.combinations(alike, count))
    yield from itertools.islice(groups, _MAX_TRIES)
    if 2 ** len(alike) > _MAX_TRIES:
        yield (first, *alike)


def _other_sizes(size: int) -> list[int]:
    """List sizes to try. Halving and doubling keep a multiple of a patch size or stride, and the half is cheaper."""
    return [_INSTEAD_OF_ONE] if size == 1 else [size // 2] * (size >= 16) + [size * 2]


def _find_masked_axes(sample: Arrays) -> dict[InputAxis, InputAxis]:
    masks = {name: array for name, array in sample.items() if is_mask(name, array)}
    others = {name: array for name, array in sample.items() if name not in masks}
    leaders = {}
    for name, mask in masks.items() if others else ():
        masked = max(
            others,
            key=lambda other: (
                name.partition("_")[0] == other.partition("_")[0],
                others[other].shape[: mask.ndim] == mask.shape,
            ),
        )
        shape = others[masked].shape
        for at, size in enumerate(mask.shape):
            # An image's mask has no channels, so its sides count from the end.
            same = [index for index in (at, at + len(shape) - mask.ndim) if 0 <= index < len(shape)]
            same = same if shape[: mask.ndim] == mask.shape or at == 0 else same[::-1]
            if matching := [index for index in same if shape[index] == size]:
                leaders[name, at] = masked, matching[0]
    return leaders


def _name_axis(place: InputAxis, taken: Mapping[str, DynamicAxis]) -> str:
    name, at = place
    usual = BATCH if at == 0 else _USUAL_NAMES.get(place)
    return usual if usual and usual not in taken else f"{name}_{usual or f'axis_{at}'}"
