"""Inputs on which one state of a model is measured against another, with no PyTorch model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from nbtools.data.metrics import cosine_distance
from nbtools.parity.case import Outputs
from nbtools.parity.measurements import COSINE
from nbtools.runtime.engine import Engine

if TYPE_CHECKING:
    from nbtools.parity.forward.case import ForwardCase


class Pass(Protocol):
    @property
    def measure(self) -> str: ...

    def actual(self, engine: Engine) -> Outputs: ...

    def harm(self, expected: Outputs, actual: Outputs) -> float: ...


@dataclass(frozen=True)
class EvaluationSet:
    passes: Sequence[Pass]
    counts: Sequence[int]
    """How many of `unit` each pass holds."""
    unit: str

    @property
    def measure(self) -> str:
        return self.passes[0].measure

    def outputs(self, engine: Engine) -> list[Outputs]:
        return [each.actual(engine) for each in self.passes]

    def harm(self, baseline: Sequence[Outputs], engine: Engine) -> float:
        harms = [each.harm(expected, each.actual(engine)) for each, expected in zip(self.passes, baseline, strict=True)]
        return float(np.nan_to_num(np.average(harms, weights=self.counts), nan=np.inf, posinf=np.inf))


@dataclass(frozen=True)
class TaskPass:
    """A model that does not generate text, judged as its task's users would."""

    test_case: ForwardCase
    measure: str

    def actual(self, engine: Engine) -> Outputs:
        return self.test_case.actual(engine)

    def harm(self, expected: Outputs, actual: Outputs) -> float:
        is_sound = all(actual[name].shape == each.shape for name, each in expected.items())
        if not is_sound or any(np.isnan(each).any() for each in actual.values()):
            return np.inf
        return max(self.test_case.exhibit(expected, actual).harm, 0.0)


@dataclass(frozen=True, eq=False)
class FilePass:
    """One run of a foreign file, of whose task nothing is known."""

    feeds: dict[str, Any]

    measure = COSINE

    def actual(self, engine: Engine) -> Outputs:
        (part,) = engine.bundle
        return engine.runner(part).run(self.feeds)

    def harm(self, expected: Outputs, actual: Outputs) -> float:
        """Of the output that suffers most."""
        floats = [name for name, each in expected.items() if isinstance(each, np.ndarray) and each.dtype.kind == "f"]
        return max((_distance(expected[name], actual[name]) for name in floats), default=0.0)


def _distance(expected: np.ndarray, actual: np.ndarray) -> float:
    if np.array_equal(expected, actual):
        return 0.0
    if expected.shape != actual.shape:
        return np.inf
    return cosine_distance(expected.ravel(), actual.ravel())
