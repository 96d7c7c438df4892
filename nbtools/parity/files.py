"""Compare one ONNX graph with another, for plain files that have no PyTorch model behind them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nbtools.base.errors import Error
from nbtools.data.dummy_inputs import make_dummy_feeds
from nbtools.data.metrics import compute_tolerance, cosine_distance, kl_divergence, max_error
from nbtools.graph.analysis.randomness import has_random_ops, seed_random_ops
from nbtools.graph.renames import match_names, original_names
from nbtools.graph.values import name_of
from nbtools.parity.case import Outputs, Pair, select_real_tokens
from nbtools.parity.checks import StateChecker
from nbtools.parity.measurements import OutputGap
from nbtools.parity.port_rounding import compute_cast_tolerance
from nbtools.parity.result import Parity
from nbtools.parity.verdict import judge_outputs, note_uncompared_outputs
from nbtools.runtime.engine import Engine
from nbtools.runtime.feeds import build_feeds
from nbtools.runtime.ort_values import is_numpy_dtype
from nbtools.runtime.runner import Runner


@dataclass(frozen=True, eq=False)
class FileCase:
    """The test case of a plain file. On whichever graph it runs, inputs and outputs have their names in `interface`."""

    interface: ir.Model
    feeds: Mapping[str, Any]
    description: str = "the sample"
    given: frozenset[str] = field(default_factory=frozenset)
    """The inputs that came from the user."""

    model: Any = None
    """The PyTorch model to compare with, if that is the reference."""

    @classmethod
    def of(cls, model: ir.Model, other: ir.Model, given: Mapping[str, Any]) -> FileCase:
        """Build the sample for two graphs. `given` may use the names of either, and the rest are dummy inputs."""
        own = set(map(name_of, model.graph.inputs))
        ours = match_names(other, model)
        known = own | {ours.get(name_of(value), name_of(value)) for value in other.graph.inputs}
        given = {name if name in own else ours.get(name, name): array for name, array in given.items()}
        if unknown := {name: array for name, array in given.items() if name not in known}:
            # This raises the usual error for an unknown input.
            build_feeds(model.graph, unknown)
        theirs = {ours_name: name for name, ours_name in ours.items()}
        dummies = make_dummy_feeds(other.graph, {theirs.get(name, name): array for name, array in given.items()})
        feeds = (
            {ours.get(name, name): array for name, array in dummies.items()}
            | make_dummy_feeds(model.graph, given)
            | given
        )
        return cls(model, feeds, "these inputs" if given else "the sample", frozenset(given))

    @property
    def masks(self) -> list[np.ndarray]:
        """The attention masks. One that also covers a KV cache is listed again, cut down to the new tokens."""
        masks = [array for name, array in self.feeds.items() if "mask" in name and np.ndim(array) == 2]
        new = np.shape(self.feeds.get("input_ids", ()))[1:2]
        return masks + [mask[:, -length:] for mask in masks for length in new]

    def expected(self) -> Outputs:
        """Run PyTorch, whose names are taken to be those that the file was exported with."""
        from nbtools.parity.reference_call import ReferenceCall

        graph, originals = self.interface.graph, original_names(self.interface)
        inputs, outputs = (list(map(name_of, side)) for side in (graph.inputs, graph.outputs))
        feeds = {originals.get(name, name): self.feeds[name] for name in inputs if name in self.feeds}
        results = ReferenceCall(self.model, feeds).expected()
        shared = {name: results[originals.get(name, name)] for name in outputs if originals.get(name, name) in results}
        return shared or (dict(zip(outputs, results.values(), strict=False)) if len(outputs) == 1 else results)

    def actual(self, engine: Engine) -> Outputs:
        ((part, model),) = engine.bundle.items()
        names = match_names(model, self.interface)
        keys = {name: names.get(name, name) for name in map(name_of, model.graph.inputs)}
        feeds = build_feeds(model.graph, {name: self.feeds[key] for name, key in keys.items() if key in self.feeds})
        needs_seeds = not engine.is_recording and has_random_ops(model)
        runner = Runner(seed_random_ops(model), engine.runtime_options, part) if needs_seeds else engine.runner(part)
        return {names.get(name, name): output for name, output in runner.run(feeds).items()}

    def pair_up(self, expected: Outputs, actual: Outputs) -> Iterator[Pair]:
        for name in (name for name in expected if name in actual):
            for theirs, ours in _pair_arrays(expected[name], actual[name]):
                yield select_real_tokens(Pair(name, theirs, ours), self.masks)

    def rounding(self, expected: Outputs) -> Mapping[str, float]:
        return {}


@dataclass(frozen=True)
class Allowance:
    """How far a plain file may be from its reference.

    Attributes:
        is_lossy: Whether it is held to a budget, and not to the tolerance.
        budget: The user's `max_kl`.
        uses_kl: Whether the budget is for the KL of the output `logits`, if there is one. Else it is for 1 - cosine.
    """

    is_lossy: bool
    budget: float | None = None
    uses_kl: bool = False


def compare(
    test_case: FileCase, engine: Engine, other: Engine | None, allowance: Allowance, name: str
) -> tuple[Parity, list[Pair]]:
    """Judge `engine` against `other`, or else PyTorch, called `name` in the verdict. Also return the pairs."""
    try:
        expected = test_case.expected() if other is None else test_case.actual(other)
    except Error as error:
        if not (dummies := ", ".join(each for each in test_case.feeds if each not in test_case.given)):
            raise
        raise Error(f"{error} The values of {dummies} are dummies; pass real ones to parity() by keyword.") from error
    actual = test_case.actual(engine)
    if not (shared := [each for each in expected if each in actual]):
        raise Error(f"The two sides share no output: {list(expected)} against {list(actual)}. Give them one name.")
    pairs = list(test_case.pair_up(expected, actual))
    # PyTorch's values at padded positions are its own kernel's.
    compared = pairs if other is None else [Pair(each, expected[each], actual[each]) for each in shared]
    gaps = [measure_gap(pair.name, pair.actual, pair.expected) for pair in compared]
    if allowance.is_lossy and allowance.uses_kl:
        gaps = [_add_kl(gap, pairs, original_names(test_case.interface)) for gap in gaps]
    ours, theirs = Engine(engine.bundle, engine.runtime_options), other and Engine(other.bundle, other.runtime_options)
    parity = judge_outputs(gaps, allowance.is_lossy, name, allowance.budget)
    parity = replace(parity, test_case=test_case, engine=ours, baseline=theirs, baseline_name=name)
    if other and parity.finding == "broken" and not StateChecker(name, other).run(test_case, engine).fault:
        cause = "padded positions or rounded activations, and without those they are within the tolerance"
        parity = replace(parity, finding="rounding", verdict=f"Matches {name}: the outputs differ only by {cause}.")
    missing = [each for each in expected if each not in actual]
    added = [each for each in actual if each not in expected]
    return note_uncompared_outputs(parity, missing, added), pairs


def _add_kl(gap: OutputGap, pairs: Sequence[Pair], originals: Mapping[str, str]) -> OutputGap:
    """A file says only by its name that an output holds logits. A single score is no distribution."""
    if "logits" not in (gap.name, originals.get(gap.name)) or gap.remark:
        return gap
    pair = next((pair for pair in pairs if pair.name == gap.name), None)
    if pair is None or pair.expected.dtype.kind != "f" or not pair.expected.size or pair.expected.shape[-1:] < (2,):
        return gap
    return replace(gap, kl=float(kl_divergence(pair.expected, pair.actual).mean()))


def measure_gap(name: str, actual: Any, expected: Any, roundings: int = 0) -> OutputGap:
    """Measure how far one output is off. A sequence or a map counts as its worst entry.

    `roundings` to float16 are allowed for, as `count_port_roundings` gives them.
    """
    gaps = [_measure_array_gap(name, ours, theirs, roundings) for theirs, ours in _pair_arrays(expected, actual)]
    worst = max(gaps, key=lambda gap: (gap.error > gap.allowed, gap.error), default=OutputGap(name, 0.0, 0.0, 1.0))
    cosine = min((gap.cosine for gap in gaps), default=1.0)
    return replace(worst, cosine=cosine, has_nan=any(gap.has_nan for gap in gaps))


def _measure_array_gap(name: str, actual: np.ndarray, expected: np.ndarray, roundings: int) -> OutputGap:
    if actual.shape != expected.shape:
        return OutputGap(name, np.inf, 0.0, 0.0, f"has the shape {actual.shape} in place of {expected.shape}")
    error = max_error(actual, expected)
    if not np.isfinite(error):
        return OutputGap(name, error, compute_tolerance(expected), 0.0, "is not finite")
    is_finite = np.isfinite(expected)
    distance = cosine_distance(expected[is_finite], actual[is_finite]) if error else 0.0
    cosine = 1 - distance if np.isfinite(distance) else 0.0
    tolerance = compute_tolerance(expected) + compute_cast_tolerance(expected, actual, roundings)
    return OutputGap(name, error, tolerance, cosine, has_nan=bool(np.isnan(expected).any()))


def _pair_arrays(expected: Any, actual: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the arrays of two outputs in pairs. Anything else becomes (0, 0) if it is equal, and (0, 1) if not."""
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and expected.keys() == actual.keys():
        yield from _pair_arrays(np.array(list(expected.values())), np.array([actual[key] for key in expected]))
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for theirs, ours in zip(expected, actual, strict=True):
            yield from _pair_arrays(theirs, ours)
    elif all(isinstance(each, np.ndarray) and each.dtype.kind in "biufcV" for each in (expected, actual)):
        yield _as_real_numbers(expected), _as_real_numbers(actual)
    else:
        is_plain = not any(isinstance(each, list | Mapping) for each in (expected, actual))
        yield np.array(0), np.array(int(not (is_plain and np.array_equal(expected, actual))))


def _as_real_numbers(array: np.ndarray) -> np.ndarray:
    """Split complex numbers in two, and widen the types that NumPy lacks, such as bfloat16 and int4."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    return array if is_numpy_dtype(array.dtype) else array.astype(np.float32)
