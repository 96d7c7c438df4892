"""Run one trial on a state of the model, and hold the result to a standard: the exact tolerance, or a lossy budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.memory import NotEnoughMemory
from nbtools.bundle.bundle import Bundle
from nbtools.conversion.precision import is_in_doubt
from nbtools.data.metrics import compute_tolerance, is_narrow, kl_divergence, max_error, root_mean_square
from nbtools.graph.upcasting import Rounding, find_rounding, widen
from nbtools.parity.case import Outputs, Pair, ParityCase
from nbtools.parity.measurements import BUDGETS, KL, CaseResult
from nbtools.runtime.engine import Engine

# An exact step on a float16 graph may round a constant anew, which costs about 1e-3 where float32 costs 1e-7.
_TIMES_THE_TOLERANCE_IN_FLOAT16 = 10
# Dummy inputs suffer more from quantization than real ones, and a mean over few positions is noisy. So a lossy graph
# fails a test case only if that is several times worse than both the budget and the samples.
_TIMES_WORSE = 5
_TIMES_WORSE_AT_ONE_POSITION = 20
_LEAST_RELATIVE_ERROR = 0.3
_MOST_POSITIONS_FOR_KL = 128


@dataclass(frozen=True)
class Report:
    """The test cases up to the first that failed, and that one's trial."""

    results: tuple[CaseResult, ...]
    failed: ParityCase | None = None


class Check:
    """Compares a state with PyTorch, or with the `baseline` graphs, within the exact tolerance."""

    def __init__(self, name: str, baseline: Engine | None = None, floors: Mapping[str, float] | None = None) -> None:
        """`name` is what a verdict calls the other side. `floors` are the least tolerances of narrow outputs."""
        self.name, self._baseline, self._floors = name, baseline, dict(floors or {})
        self._latest: tuple[ParityCase, Outputs] | None = None

    def having_seen(self, samples: Sequence[Pair]) -> Check:
        """Take the scale of narrow outputs from the samples too."""
        self._find_tolerances(samples)
        return self

    def run_all(self, test_cases: Iterable[ParityCase], engine: Engine) -> Report:
        results = []
        for test_case in test_cases:
            results.append(self.run(test_case, engine))
            if results[-1].has_failed:
                return Report(tuple(results), test_case)
        self._latest = None
        return Report(tuple(results))

    def run(self, test_case: ParityCase, engine: Engine) -> CaseResult:
        """An input that the other side refuses, or that needs too much memory, says nothing about the graph."""
        with progress.summed_up(f"comparing on {test_case.description}"):
            try:
                expected = self._get_expected(test_case)
            except Error as error:
                return CaseResult(test_case.description, "", 0.0, str(error), is_skipped=True)
            try:
                actual = test_case.actual(engine)
            except Error as error:
                fault = f"cannot run it. {str(error).removesuffix('.')}"
                return CaseResult(test_case.description, "", np.inf, fault, isinstance(error, NotEnoughMemory))
            pairs = list(test_case.pair_up(expected, actual))
            if odd := next((pair for pair in pairs if pair.actual.shape != pair.expected.shape), None):
                return _fail(
                    test_case, odd, np.inf, f"has the shape {odd.actual.shape} in place of {odd.expected.shape}"
                )
            return self._judge(test_case, pairs, expected)

    def _get_expected(self, test_case: ParityCase) -> Outputs:
        """The latest is kept, since a failed trial is run again on earlier states."""
        if self._latest is None or self._latest[0] is not test_case:
            self._latest = None
            self._latest = (
                test_case,
                test_case.expected() if self._baseline is None else test_case.actual(self._baseline),
            )
        return self._latest[1]

    def _judge(self, test_case: ParityCase, pairs: Sequence[Pair], expected: Outputs) -> CaseResult:
        errors, tolerances = [max_error(pair.actual, pair.expected) for pair in pairs], self._find_tolerances(pairs)
        doubts = (is_in_doubt(error, tolerances[pair.name]) for pair, error in zip(pairs, errors, strict=True))
        if self._baseline is None and any(doubts):
            own = test_case.rounding(expected)
            tolerances = {name: max(tolerance, own.get(name, 0)) for name, tolerance in tolerances.items()}
        for pair, error in zip(pairs, errors, strict=True):
            if not error <= tolerances[pair.name]:
                gap = f"is off by {error:.2g}, where the tolerance is {tolerances[pair.name]:.2g}"
                return _fail(test_case, pair, error, gap if np.isfinite(error) else "is missing or not finite")
        return _pass(test_case, pairs, errors)

    def _find_tolerances(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """One score near zero says nothing of the sums that made it, so a narrow output keeps its largest tolerance."""
        tolerances = dict(self._floors)
        for pair in pairs:
            tolerances[pair.name] = max(tolerances.get(pair.name, 0), compute_tolerance(pair.expected))
        self._floors |= {pair.name: tolerances[pair.name] for pair in pairs if is_narrow(pair.expected)}
        return tolerances


class StateCheck(Check):
    """Compares a state with an earlier one within the exact tolerance, also if both are float16 or quantized."""

    def __init__(self, name: str, baseline: Engine | None, floors: Mapping[str, float] | None = None) -> None:
        super().__init__(name, baseline, floors)
        assert baseline is not None
        self._rounding = set[Rounding]().union(*map(find_rounding, baseline.bundle.values()))
        self._widened: tuple[Engine, Engine] | None = None

    def run(self, test_case: ParityCase, engine: Engine) -> CaseResult:
        """Once the graphs as they are have disagreed, they are compared with float32 activations."""
        assert self._baseline is not None
        if self._widened is None:
            result = super().run(test_case, engine)
            if not result.has_failed or not self._rounding or not np.isfinite(result.error):
                return result
            self._baseline, self._latest = self._widen(self._baseline), None
            self._widened = engine, self._widen(engine)
            return result if (widened := super().run(test_case, self._widened[1])).is_skipped else widened
        if self._widened[0] is not engine:
            self._widened = engine, self._widen(engine)
        return super().run(test_case, self._widened[1])

    def _widen(self, engine: Engine) -> Engine:
        parts = {part: widen(model, self._rounding) for part, model in engine.bundle.items()}
        return Engine(replace(engine.bundle, parts=parts), engine.runtime_options)

    def _find_tolerances(self, pairs: Sequence[Pair]) -> dict[str, float]:
        factor = _TIMES_THE_TOLERANCE_IN_FLOAT16 if Rounding.FLOAT16 in self._rounding else 1
        return {name: factor * tolerance for name, tolerance in super()._find_tolerances(pairs).items()}


class LossyCheck(Check):
    """Finds a test case on which a lossy graph is far worse than on the samples, which have met the budget."""

    def __init__(self, name: str, samples: Iterable[Pair], max_kl: float | None, baseline: Engine | None = None):
        """`max_kl` is set if the output `logits` is a distribution over tokens."""
        super().__init__(name, baseline)
        self._max_kl = max_kl and max(max_kl, BUDGETS[KL])
        self._scales, self._usual = dict[str, float](), dict[str, float]()
        for pair in filter(_holds_floats, samples):
            difference, scale = self._measure(pair)
            self._scales[pair.name] = max(self._scales.get(pair.name, 0), scale)
            self._usual[pair.name] = max(self._usual.get(pair.name, 0), difference)

    def _judge(self, test_case: ParityCase, pairs: Sequence[Pair], expected: Outputs) -> CaseResult:
        pairs = list(filter(_holds_floats, pairs))
        errors = [max_error(pair.actual, pair.expected) for pair in pairs]
        for pair, error in zip(pairs, errors, strict=True):
            if fault := self._find_fault(pair) if np.isfinite(error) else "is missing or not finite":
                return _fail(test_case, pair, error, fault)
        return _pass(test_case, pairs, errors)

    def _find_fault(self, pair: Pair) -> str:
        difference, scale = self._measure(pair)
        scale = max(scale, self._scales.get(pair.name, 0))
        if difference > max(_LEAST_RELATIVE_ERROR * scale, _TIMES_WORSE * self._usual.get(pair.name, 0)):
            return f"has a relative error of {difference / (scale or 1):.0%}, far more than on the samples"
        if self._max_kl and pair.name == "logits":
            some = slice(None, None, -(-len(pair.expected) // _MOST_POSITIONS_FOR_KL))
            kl = kl_divergence(pair.expected[some], pair.actual[some])
            if kl.mean() > self._max_kl * (_TIMES_WORSE + _TIMES_WORSE_AT_ONE_POSITION / np.sqrt(len(kl))):
                return f"has a KL of {kl.mean():.2g}, far beyond the budget"
        return ""

    def _measure(self, pair: Pair) -> tuple[float, float]:
        """The root mean square of the error and of the output. An offset that all logits share changes no token."""
        sides = [np.nan_to_num(each, nan=0, posinf=0, neginf=0) for each in (pair.expected, pair.actual)]
        if self._max_kl and pair.name == "logits":
            sides = [each - each.mean(axis=-1, keepdims=True) for each in sides]
        return root_mean_square(sides[1] - sides[0]), root_mean_square(sides[0])


def find_first_failure(states: Sequence[Bundle], fails: Callable[[Bundle], bool]) -> int:
    """The index of a state that fails while the one before it does not. The last state is known to fail."""
    passing, failing = -1, len(states) - 1
    while failing - passing > 1:
        # The latest step is the likeliest cause, and after it the start.
        index = failing - 1 if failing == len(states) - 1 else 0 if passing < 0 else (passing + failing) // 2
        passing, failing = (passing, index) if fails(states[index]) else (index, failing)
    return failing


def _holds_floats(pair: Pair) -> bool:
    return pair.expected.dtype.kind == "f" and pair.expected.size > 0 and pair.expected.shape == pair.actual.shape


def _fail(test_case: ParityCase, pair: Pair, error: float, fault: str) -> CaseResult:
    return CaseResult(test_case.description, pair.name, error, f"{fault}, in {pair.where}" if pair.where else fault)


def _pass(test_case: ParityCase, pairs: Sequence[Pair], errors: Sequence[float]) -> CaseResult:
    error, name = max(zip(errors, (pair.name for pair in pairs), strict=True), default=(0.0, ""))
    return CaseResult(test_case.description, name, error)
