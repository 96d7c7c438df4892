"""Run test cases on one state of a model, and judge each by the exact tolerance or by a lossy budget."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.mapped_arrays import map_large_outputs
from nbtools.base.memory import NotEnoughMemory
from nbtools.data.metrics import (
    compute_tolerance,
    is_narrow,
    kl_divergence,
    max_error,
    needs_float64_check,
    root_mean_square,
)
from nbtools.graph.upcasting import Rounding, find_rounding, widen
from nbtools.parity.case import Outputs, Pair, ParityCase
from nbtools.parity.measurements import BUDGETS, KL, CaseResult
from nbtools.parity.port_rounding import compute_cast_tolerance, count_port_roundings
from nbtools.runtime.engine import Engine

# An exact step on a float16 graph may round a constant again, which costs about 1e-3 where float32 costs 1e-7.
_FLOAT16_TOLERANCE_FACTOR = 10
# Dummy inputs suffer more from quantization than real ones, and a mean over few positions is noisy. So a lossy graph
# fails a test case only if that is several times worse than both the budget and the samples.
_TIMES_WORSE = 5
_TIMES_WORSE_AT_ONE_POSITION = 20
_MIN_RELATIVE_ERROR = 0.3
_MAX_KL_POSITIONS = 128
_CHUNK_SIZE = 2**18


@dataclass(frozen=True)
class CaseReport:
    """The results of the test cases up to the first failure, and the test case that failed."""

    results: tuple[CaseResult, ...]
    failed: ParityCase | None = None


class CaseChecker:
    """Compares a state with PyTorch, or with the `baseline` graphs, within the exact tolerance."""

    def __init__(
        self, name: str, baseline: Engine | None = None, min_tolerances: Mapping[str, float] | None = None
    ) -> None:
        """`name` is what a verdict calls the reference. `min_tolerances` are those of narrow outputs."""
        self.name = name
        self._baseline = baseline
        self._min_tolerances = dict(min_tolerances or {})
        self._roundings = 0
        self._cached: tuple[ParityCase, Outputs] | None = None

    def scale_to_samples(self, samples: Sequence[Pair]) -> CaseChecker:
        """Raise the minimum tolerances of narrow outputs to those on the samples, and return this checker."""
        self._compute_tolerances(samples)
        return self

    def run_all(self, test_cases: Iterable[ParityCase], engine: Engine) -> CaseReport:
        """Run the test cases in order, and stop at the first that fails."""
        results = []
        for test_case in test_cases:
            results.append(self.run(test_case, engine))
            if results[-1].has_failed:
                return CaseReport(tuple(results), test_case)
        self._cached = None
        return CaseReport(tuple(results))

    def run(self, test_case: ParityCase, engine: Engine) -> CaseResult:
        """Run one test case. It is skipped if the reference refuses it, or if it needs too much memory."""
        with progress.combine_progress(f"comparing on {test_case.description}"):
            try:
                expected = self._get_expected(test_case)
            except Error as error:
                return CaseResult(test_case.description, "", 0.0, str(error), is_skipped=True)
            try:
                actual = test_case.actual(engine)
            except Error as error:
                fault = f"cannot run it. {str(error).removesuffix('.')}"
                is_skipped = isinstance(error, NotEnoughMemory)
                return CaseResult(test_case.description, "", np.inf, fault, is_skipped)
            pairs = list(test_case.pair_up(expected, actual))
            if misshapen := next((pair for pair in pairs if pair.actual.shape != pair.expected.shape), None):
                fault = f"has the shape {misshapen.actual.shape} in place of {misshapen.expected.shape}"
                return _build_failure(test_case, misshapen, np.inf, fault)
            # Another graph gets the same rounded inputs, and PyTorch does not.
            self._roundings = count_port_roundings(engine.bundle) if self._baseline is None else 0
            return self._judge(test_case, pairs, expected)

    def _get_expected(self, test_case: ParityCase) -> Outputs:
        """Run the reference. The latest result is cached, since a failed case is run again on earlier states."""
        if self._cached is None or self._cached[0] is not test_case:
            # Free the previous outputs first: the logits of a long text are large.
            self._cached = None
            outputs = test_case.expected() if self._baseline is None else test_case.actual(self._baseline)
            self._cached = test_case, map_large_outputs(outputs)
        return self._cached[1]

    def _judge(self, test_case: ParityCase, pairs: Sequence[Pair], expected: Outputs) -> CaseResult:
        errors = [max_error(pair.actual, pair.expected) for pair in pairs]
        tolerances = self._compute_tolerances(pairs)
        doubts = (needs_float64_check(error, tolerances[pair.name]) for pair, error in zip(pairs, errors, strict=True))
        if self._baseline is None and any(doubts):
            measured = test_case.rounding(expected)
            tolerances = {name: max(tolerance, measured.get(name, 0)) for name, tolerance in tolerances.items()}
        for pair, error in zip(pairs, errors, strict=True):
            allowed = tolerances[pair.name] + compute_cast_tolerance(pair.expected, pair.actual, self._roundings)
            if not error <= allowed:
                gap = f"is off by {error:.2g}, where the tolerance is {allowed:.2g}"
                return _build_failure(test_case, pair, error, gap if np.isfinite(error) else "is missing or not finite")
        return _build_pass(test_case, pairs, errors)

    def _compute_tolerances(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """Compute each output's tolerance, and remember it as the minimum if the output is narrow.

        One score near zero says nothing about the size of the sums behind it, so a narrow output keeps the largest
        tolerance that it has had.
        """
        tolerances = dict(self._min_tolerances)
        for pair in pairs:
            tolerances[pair.name] = max(tolerances.get(pair.name, 0), compute_tolerance(pair.expected))
        self._min_tolerances |= {pair.name: tolerances[pair.name] for pair in pairs if is_narrow(pair.expected)}
        return tolerances


class StateChecker(CaseChecker):
    """Compares a state with an earlier one within the exact tolerance, also if both are float16 or quantized."""

    def __init__(self, name: str, baseline: Engine | None, min_tolerances: Mapping[str, float] | None = None) -> None:
        super().__init__(name, baseline, min_tolerances)
        assert baseline is not None
        self._rounding = set[Rounding]().union(*map(find_rounding, baseline.bundle.values()))
        # The engine that was last checked, and its upcast copy.
        self._upcast: tuple[Engine, Engine] | None = None

    def run(self, test_case: ParityCase, engine: Engine) -> CaseResult:
        """Run one test case. After a first disagreement, both graphs are upcast to float32 activations.

        Rounding the activations magnifies harmless differences, and upcasting takes time, so it is done only on demand.
        """
        assert self._baseline is not None
        if self._upcast is None:
            result = super().run(test_case, engine)
            if not result.has_failed or not self._rounding or not np.isfinite(result.error):
                return result
            self._baseline = self._upcast_engine(self._baseline)
            self._cached = None
            self._upcast = engine, self._upcast_engine(engine)
            return result if (retried := super().run(test_case, self._upcast[1])).is_skipped else retried
        if self._upcast[0] is not engine:
            self._upcast = engine, self._upcast_engine(engine)
        return super().run(test_case, self._upcast[1])

    def _upcast_engine(self, engine: Engine) -> Engine:
        parts = {part: widen(model, self._rounding) for part, model in engine.bundle.items()}
        return Engine(replace(engine.bundle, parts=parts), engine.runtime_options)

    def _compute_tolerances(self, pairs: Sequence[Pair]) -> dict[str, float]:
        factor = _FLOAT16_TOLERANCE_FACTOR if Rounding.FLOAT16 in self._rounding else 1
        return {name: factor * tolerance for name, tolerance in super()._compute_tolerances(pairs).items()}


class LossyChecker(CaseChecker):
    """Finds a test case on which a lossy graph is far worse than on the samples, which have met the budget."""

    def __init__(self, name: str, samples: Iterable[Pair], max_kl: float | None, baseline: Engine | None = None):
        """`max_kl` is given only if the output `logits` is a distribution over tokens."""
        super().__init__(name, baseline)
        self._max_kl = None if max_kl is None else max(max_kl, BUDGETS[KL])
        self._sample_scales: dict[str, float] = {}
        self._sample_errors: dict[str, float] = {}
        for pair in filter(_holds_floats, samples):
            difference, scale = self._measure(pair)
            self._sample_scales[pair.name] = max(self._sample_scales.get(pair.name, 0), scale)
            self._sample_errors[pair.name] = max(self._sample_errors.get(pair.name, 0), difference)

    def _judge(self, test_case: ParityCase, pairs: Sequence[Pair], expected: Outputs) -> CaseResult:
        pairs = list(filter(_holds_floats, pairs))
        errors = [max_error(pair.actual, pair.expected) for pair in pairs]
        for pair, error in zip(pairs, errors, strict=True):
            fault = self._find_fault(pair) if np.isfinite(error) else "is missing or not finite"
            if fault:
                return _build_failure(test_case, pair, error, fault)
        return _build_pass(test_case, pairs, errors)

    def _find_fault(self, pair: Pair) -> str:
        difference, scale = self._measure(pair)
        scale = max(scale, self._sample_scales.get(pair.name, 0))
        if difference > max(_MIN_RELATIVE_ERROR * scale, _TIMES_WORSE * self._sample_errors.get(pair.name, 0)):
            return f"has a relative error of {difference / (scale or 1):.0%}, far more than on the samples"
        if self._max_kl and pair.name == "logits":
            stride = math.ceil(len(pair.expected) / _MAX_KL_POSITIONS)
            kl = kl_divergence(pair.expected[::stride], pair.actual[::stride])
            if kl.mean() > self._max_kl * (_TIMES_WORSE + _TIMES_WORSE_AT_ONE_POSITION / np.sqrt(len(kl))):
                return f"has a KL of {kl.mean():.2g}, far beyond the budget"
        return ""

    def _measure(self, pair: Pair) -> tuple[float, float]:
        """Return the RMS of the error and of the output. Logits are centred, since a shared offset changes no token."""
        squares = np.zeros(2)
        # The logits of a long text are large, and this makes several copies.
        count = min(len(pair.expected), pair.expected.size // _CHUNK_SIZE + 1) if pair.expected.ndim > 1 else 1
        for chunks in zip(
            *(np.array_split(np.atleast_1d(each), count) for each in (pair.expected, pair.actual)), strict=True
        ):
            theirs, ours = (np.nan_to_num(each, nan=0, posinf=0, neginf=0) for each in chunks)
            if self._max_kl and pair.name == "logits":
                theirs, ours = (each - each.mean(axis=-1, keepdims=True) for each in (theirs, ours))
            squares += theirs.size * np.square([root_mean_square(ours - theirs), root_mean_square(theirs)])
        difference, scale = np.sqrt(squares / pair.expected.size).tolist()
        return difference, scale


def _holds_floats(pair: Pair) -> bool:
    return pair.expected.dtype.kind == "f" and pair.expected.size > 0 and pair.expected.shape == pair.actual.shape


def _build_failure(test_case: ParityCase, pair: Pair, error: float, fault: str) -> CaseResult:
    return CaseResult(test_case.description, pair.name, error, f"{fault}, in {pair.where}" if pair.where else fault)


def _build_pass(test_case: ParityCase, pairs: Sequence[Pair], errors: Sequence[float]) -> CaseResult:
    error, name = max(zip(errors, (pair.name for pair in pairs), strict=True), default=(0.0, ""))
    return CaseResult(test_case.description, name, error)
