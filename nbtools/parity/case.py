"""One comparison, in a form that can be run again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from nbtools.runtime.engine import Engine

Outputs = dict[str, np.ndarray]


class Pair(NamedTuple):
    """An output of both sides, or a piece of it, without the padding."""

    name: str
    expected: np.ndarray
    actual: np.ndarray
    where: str = ""
    """Which pass of the graph it came from, if there were several."""


class ParityCase(Protocol):
    """The same pass on both sides, with fixed inputs."""

    @property
    def description(self) -> str:
        """What a verdict calls these inputs."""

    @property
    def model(self) -> Any:
        """The PyTorch reference, if there is one."""

    @property
    def masks(self) -> list[np.ndarray]:
        """The attention masks, by which padded positions are known."""

    def expected(self) -> Outputs:
        """The reference's outputs, by name."""

    def actual(self, engine: Engine) -> Outputs:
        """The outputs of the graphs in `engine`, under the same names."""

    def pair_up(self, expected: Outputs, actual: Outputs) -> Iterator[Pair]:
        """What can be compared. `expected` may also be what `actual` gave for another state of the model."""

    def rounding(self, expected: Outputs) -> Mapping[str, float]:
        """What PyTorch's own rounding explains in each output, measured against float64."""


def select_real_tokens(pair: Pair, masks: Sequence[np.ndarray]) -> Pair:
    """Leave out the padded positions, whose values mean nothing and depend on the attention kernel."""
    shape = pair.expected.shape
    # Tokens lie along the second axis, but along the third in a KV cache or in attention weights.
    for axis in (2, 1) if len(shape) == 4 else (1,) * (len(shape) == 3):
        mask = next((mask for mask in masks if mask.shape == (shape[0], shape[axis])), None)
        if mask is not None and not mask.all() and pair.actual.shape == shape:
            theirs, ours = (np.moveaxis(each, axis, 1)[mask != 0] for each in (pair.expected, pair.actual))
            return pair._replace(expected=theirs, actual=ours)
    return pair
