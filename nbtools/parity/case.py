"""The protocol of a test case: fixed inputs that both the reference and the graphs can run, any number of times."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from nbtools.runtime.engine import Engine

Outputs = dict[str, np.ndarray]


class Pair(NamedTuple):
    """The expected and actual values of one output, or of a slice of it, without the padding."""

    name: str
    expected: np.ndarray
    actual: np.ndarray
    where: str = ""
    """Which pass of the graph it came from, if there were several."""


class ReferenceCase(Protocol):
    """One computation on fixed inputs, which runs on the PyTorch reference."""

    @property
    def model(self) -> Any:
        """The PyTorch reference, or `None` for a plain file."""

    @property
    def masks(self) -> list[np.ndarray]:
        """The attention masks, which mark the padded positions."""

    def expected(self) -> Outputs:
        """Run the reference, and return its outputs by name."""


class ParityCase(ReferenceCase, Protocol):
    """A computation that also runs on any state of the graphs."""

    @property
    def description(self) -> str:
        """What a verdict calls these inputs."""

    def actual(self, engine: Engine) -> Outputs:
        """Run the graphs in `engine`, and return their outputs under the same names."""

    def pair_up(self, expected: Outputs, actual: Outputs) -> Iterator[Pair]:
        """Pair the outputs that can be compared. `expected` may also come from `actual` on another state."""

    def rounding(self, expected: Outputs) -> Mapping[str, float]:
        """Measure a tolerance for each output from PyTorch's own rounding error, against a pass in float64."""


def select_real_tokens(pair: Pair, masks: Sequence[np.ndarray]) -> Pair:
    """Leave out the padded positions, whose values mean nothing and depend on the attention kernel."""
    shape = pair.expected.shape
    # Tokens lie along the second axis, but along the third in a KV cache or in attention weights.
    for axis in {3: (1,), 4: (2, 1)}.get(len(shape), ()):
        mask = next((mask for mask in masks if mask.shape == (shape[0], shape[axis])), None)
        if mask is not None and not mask.all() and pair.actual.shape == shape:
            theirs, ours = (np.moveaxis(each, axis, 1)[mask != 0] for each in (pair.expected, pair.actual))
            return pair._replace(expected=theirs, actual=ours)
    return pair


def align_zeroed_padding(expected: Outputs, actual: Outputs, masks: Sequence[np.ndarray]) -> tuple[Outputs, Outputs]:
    """Where one side of an output has only zeros at the padding, as after `remove_padding`, zero the other's too."""
    sides = dict(expected), dict(actual)
    for name in expected.keys() & actual.keys():
        shape = expected[name].shape
        mask = next((mask for mask in masks if len(shape) > 2 and mask.shape == shape[:2] and not mask.all()), None)
        if mask is not None and actual[name].shape == shape and not all(side[name][mask == 0].any() for side in sides):
            for side in sides:
                side[name] = side[name].copy()
                side[name][mask == 0] = 0
    return sides
