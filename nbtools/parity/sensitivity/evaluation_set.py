"""Inputs on which one state of a model is measured against another, with no PyTorch model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.mapped_arrays import map_large_outputs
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
        return [map_large_outputs(each.actual(engine)) for each in self.passes]

    def measure_error(self, baseline: Sequence[Outputs], engine: Engine) -> float:
        """Measure the mean error of the graphs in `engine` against the `baseline` outputs."""
        if self.measure == COSINE and all(map(_holds_single_numbers, baseline)):
            # The cosine of one number with another would compare only their signs, so the passes are joined.
            return _measure_worst_distance(_join_outputs(baseline), _join_outputs(self.run(engine)))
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
        outputs = engine.runner(part).run(self.feeds)
        if not _list_floats(outputs):
            raise Error(
                f"The error is measured on floating-point tensors, and this graph's outputs ({', '.join(outputs)}) are "
                "none. Make its scores an output first, with S.cut(outputs=[...])."
            )
        return outputs

    def compute_error(self, expected: Outputs, actual: Outputs) -> float:
        return _measure_worst_distance(expected, actual)


def _list_floats(outputs: Outputs) -> list[str]:
    return [name for name, each in outputs.items() if isinstance(each, np.ndarray) and each.dtype.kind == "f"]


def _holds_single_numbers(outputs: Outputs) -> bool:
    return {outputs[name].size for name in _list_floats(outputs)} == {1}


def _join_outputs(passes: Sequence[Outputs]) -> Outputs:
    return {name: np.concatenate([each[name].ravel() for each in passes]) for name in _list_floats(passes[0])}


def _measure_worst_distance(expected: Outputs, actual: Outputs) -> float:
    """Return the cosine distance of the worst output."""
    return max(_measure_distance(expected[name], actual[name]) for name in _list_floats(expected))


def _measure_distance(expected: np.ndarray, actual: np.ndarray) -> float:
    if np.array_equal(expected, actual):
        return 0.0
    if expected.shape != actual.shape:
        return np.inf
    return cosine_distance(expected.ravel(), actual.ravel())
