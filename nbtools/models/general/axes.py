"""Which sizes of a sample may vary, and which of them together, found by running the model at other ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nbtools.conversion.plan import BATCH, LENGTH, SAMPLES
from nbtools.data.inputs import Arrays

Place = tuple[str, int]
"""An input's name, and one of its axes."""

_MOST_TRIES = 16
_INSTEAD_OF_ONE = 5
_USUAL_NAMES = {
    ("input_ids", 1): LENGTH,
    ("decoder_input_ids", 1): "decoder_sequence_length",
    ("input_values", 1): SAMPLES,
    ("pixel_values", 2): "height",
    ("pixel_values", 3): "width",
}


@dataclass(frozen=True)
class Found:
    places: tuple[Place, ...]
    size: int
    other: int
    """A second size at which the model ran."""


def is_mask(name: str, array: np.ndarray) -> bool:
    return "mask" in name and array.ndim > 1 and bool(np.isin(array, (0, 1)).all())


def find_axes(sample: Arrays, runs: Callable[[Arrays], bool]) -> dict[str, Found]:
    """The smallest groups of equal sizes that the model lets change. A mask always goes with what it masks."""
    followers = _mask_places(sample)
    free = [(name, at) for name, array in sample.items() if not is_mask(name, array) for at in range(array.ndim)]
    found: dict[str, Found] = {}
    while free:
        first = free.pop(0)
        size = _size(sample, first)
        alike = [place for place in free if _size(sample, place) == size and (place[1] == 0) == (first[1] == 0)]
        for group, other in itertools.product(_groups(first, alike, size), _other_sizes(size)):
            places = (*group, *(follower for follower, leader in followers.items() if leader in group))
            if runs(resized(sample, dict.fromkeys(places, other))):
                found[_name(first, found)] = Found(places, size, other)
                free = [place for place in free if place not in group]
                break
    return found


def resized(sample: Arrays, sizes: Mapping[Place, int]) -> Arrays:
    """By cutting or repeating, which keeps each value one that the model accepts."""
    arrays = dict(sample)
    for (name, at), size in sizes.items():
        arrays[name] = arrays[name].take(np.arange(size), at, mode="wrap")
    return arrays


def _size(sample: Arrays, place: Place) -> int:
    return int(sample[place[0]].shape[place[1]])


def _groups(first: Place, alike: list[Place], size: int) -> Iterator[tuple[Place, ...]]:
    """A size of 1 is broadcast in silence, so there the largest groups go first."""
    counts = range(len(alike), -1, -1) if size == 1 else range(len(alike) + 1)
    groups = ((first, *others) for count in counts for others in itertools.combinations(alike, count))
    yield from itertools.islice(groups, _MOST_TRIES)
    if 2 ** len(alike) > _MOST_TRIES:
        yield (first, *alike)


def _other_sizes(size: int) -> list[int]:
    """Halves and doubles keep a multiple of a patch or a stride one, and the half is the cheaper to run."""
    return [_INSTEAD_OF_ONE] if size == 1 else [size // 2] * (size >= 16) + [size * 2]


def _mask_places(sample: Arrays) -> dict[Place, Place]:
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


def _name(place: Place, taken: Mapping[str, Found]) -> str:
    name, at = place
    usual = BATCH if at == 0 else _USUAL_NAMES.get(place)
    return usual if usual and usual not in taken else f"{name}_{usual or f'axis_{at}'}"
