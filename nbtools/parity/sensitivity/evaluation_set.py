"""Inputs on which one state of a model is measured against another, with no PyTorch model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.data.metrics import cosine_distance
from nbtools.parity.case import Outputs
from nbtools.parity.measurements import COSINE
from nbtools.runtime.engine import Engine

if TYPE_CHECKING:
    from nbtools.parity.forward.case import ForwardCase


class EvaluationPass(Protocol):
    """One run of the graphs on fixed inputs, with the metric that compares two such runs."""

    @property
    def measure(self) -> str: ...

    def actual(self, engine: Engine) -> Outputs: ...

    def compute_error(self, expected: Outputs, actual: Outputs) -> float: ...


@dataclass(frozen=True)
class EvaluationSet:
    """Passes whose errors are averaged, each weighted by its count."""

    passes: Sequence[EvaluationPass]
    counts: Sequence[int]
    """How many of `unit` each pass holds."""
    unit: str

    @property
    def measure(self) -> str:
        return self.passes[0].measure

    def run(self, engine: Engine) -> list[Outputs]:
        """Run every pass on the graphs in `engine`."""
        return [each.actual(engine) for each in self.passes]

    def measure_error(self, baseline: Sequence[Outputs], engine: Engine) -> float:
        """Measure the mean error of the graphs in `engine` against the `baseline` outputs."""
        errors = [
            each.compute_error(expected, each.actual(engine))
            for each, expected in zip(self.passes, baseline, strict=True)
        ]
        return float(np.nan_to_num(np.average(errors, weights=self.counts), nan=np.inf, posinf=np.inf))


class HeldOutCheck:
    """Measures other states of a model against the one in `engine`. The worst of the sets counts."""

    def __init__(self, engine: Engine, sets: Sequence[EvaluationSet]) -> None:
        self.measure, self.count, self.unit = sets[0].measure, sum(sets[0].counts), sets[0].unit
        self._baselines = [(each, each.run(engine)) for each in sets]
        self._runtime_options = engine.runtime_options

    def measure_engine(self, engine: Engine) -> float:
        return max(each.measure_error(baseline, engine) for each, baseline in self._baselines)

    def measure_bundle(self, bundle: Bundle) -> float:
        return self.measure_engine(Engine(bundle, self._runtime_options))


@dataclass(frozen=True)
class TaskPass:
    """A pass of a model that does not generate text, judged by its task's metric."""

    test_case: ForwardCase
    measure: str

    def actual(self, engine: Engine) -> Outputs:
        return self.test_case.actual(engine)

    def compute_error(self, expected: Outputs, actual: Outputs) -> float:
        has_same_shapes = all(actual[name].shape == each.shape for name, each in expected.items())
        if not has_same_shapes or any(np.isnan(each).any() for each in actual.values()):
            return np.inf
        return max(self.test_case.exhibit(expected, actual).harm, 0.0)


@dataclass(frozen=True, eq=False)
class FilePass:
    """One run of a plain ONNX file. Its task is unknown, so it is judged by the cosine distance."""

    feeds: dict[str, Any]

    measure = COSINE

    def actual(self, engine: Engine) -> Outputs:
        (part,) = engine.bundle
        return engine.runner(part).run(self.feeds)

    def compute_error(self, expected: Outputs, actual: Outputs) -> float:
        """Return the cosine distance of the worst output."""
        floats = [name for name, each in expected.items() if isinstance(each, np.ndarray) and each.dtype.kind == "f"]
        return max((_measure_distance(expected[name], actual[name]) for name in floats), default=0.0)


def _measure_distance(expected: np.ndarray, actual: np.ndarray) -> float:
    if np.array_equal(expected, actual):
        return 0.0
    if expected.shape != actual.shape:
        return np.inf
    return cosine_distance(expected.ravel(), actual.ravel())
