"""The test cases that a forward model gets besides its plan's: every padding, a long text, and many varied rows.

What verification adds for a model that does not generate text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import ForwardSpec, InputSpec
from nbtools.conversion.loading.assets import class_name_of
from nbtools.conversion.plan import LENGTH, Case, PartPlan, Plan
from nbtools.conversion.tracing.assumptions import breaking_cases
from nbtools.conversion.tracing.capture import Captured
from nbtools.conversion.verification.checks import (
    FOR_A_FEW_RUNS,
    Answer,
    Check,
    Verification,
    answers_for,
    cases_for,
    pooled_rounding,
    verify,
)
from nbtools.conversion.verification.oracle import Oracle
from nbtools.conversion.verification.verifier import TracedExport
from nbtools.data.cases import LONG_TEXT, MOST_ROWS, SHORT_CASES, Padding, build_mask
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import absolute_errors, compute_tolerance
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Runner

# For the case of many rows: about a second of one core, and arrays that are quick to compare.
_MOST_MULTIPLICATIONS = 2e10
_MOST_NUMBERS = 8_000_000
_MOST_COMBINATIONS = 2**16
_NUMBERS_PER_POSITION = 256
"""About as many pixel values or audio samples as cost a model what one token does."""
_ROW_LENGTH = 8


@dataclass(frozen=True)
class VariedCase(Case):
    """Its rows differ from each other more than noise does, so that a branch on the data goes each way."""

    def __str__(self) -> str:
        return str(Case(self.sizes)) + f", padded on the {'right' if self.pads_right else 'left'}" * self.padded

    def vary(self, inputs: Mapping[str, InputSpec], arrays: Arrays) -> Arrays:
        random, varied = np.random.default_rng(1), dict(arrays)
        padding: Padding = "none" if not self.padded else "right" if self.pads_right else "left"
        for name, array in arrays.items():
            each = inputs[name]
            if is_text_mask(each):
                varied[name] = build_mask(len(array), array.shape[1], padding).astype(array.dtype)
            elif each.kind == "values" and array.dtype.kind == "f" and array.ndim > 1:
                # The mean of a long row of noise is always the same. So every other row gets levels of its own.
                levels = random.uniform(*each.span, [*array.shape[:2], *[1] * (array.ndim - 2)])
                if array.ndim == 3:
                    levels = random.uniform(*each.span, [len(array), 1, array.shape[2]])
                shares = random.uniform(0, 0.9, len(array)) * (np.arange(len(array)) % 2)
                shares = shares.reshape(-1, *[1] * (array.ndim - 1))
                varied[name] = (array * (1 - shares) + levels * shares).astype(array.dtype)
        return varied


def is_text_mask(spec: InputSpec) -> bool:
    return spec.kind == "mask" and len(spec.shape) == 2 and str(spec.shape[1]).endswith(LENGTH)


def list_varied_cases(
    part: PartPlan, inputs: Mapping[str, InputSpec], weight_count: int, outputs_per_row: int
) -> Iterator[VariedCase]:
    traced, specs = part.traced.sizes, [inputs[each.name] for each in part.inputs]
    batches = [axis for axis in traced if any(each.dynamic_axes.get(0) == axis for each in part.inputs)]
    lengths = [axis for axis in traced if axis.endswith(LENGTH) and axis not in batches]
    is_masked = any(map(is_text_mask, specs))

    def build_case(rows: int, length: int, padding: Padding, axes: list[str] = lengths) -> VariedCase:
        limited = {axis: max(part.least.get(axis, 1), min(length, part.longest.get(axis, length))) for axis in axes}
        padding = padding if is_masked else "none"
        return VariedCase(
            {**traced, **dict.fromkeys(batches, rows), **limited},
            padded=padding != "none",
            pads_right=padding == "right",
        )

    if lengths:
        yield from (build_case(each.rows, each.length, each.padding) for each in SHORT_CASES if each.rows > 1)
    others = [axis for axis in traced if axis not in batches]
    if long_axes := lengths or (
        others if part.is_guessed and len(others) == 1 and traced[others[0]] < LONG_TEXT else []
    ):
        long = build_case(1, LONG_TEXT, "none", long_axes)
        if lengths or _count_numbers(part, long) <= _MOST_NUMBERS:
            yield long
    if batches:
        one = build_case(1, _ROW_LENGTH, "none")
        numbers = _count_numbers(part, one)
        tokens = _ROW_LENGTH * len(lengths)
        affordable = _MOST_MULTIPLICATIONS / max(1, weight_count * max(1, tokens + numbers // _NUMBERS_PER_POSITION))
        # Short texts with as many tokens as the long one cost no more than it does.
        affordable = max(affordable, LONG_TEXT / tokens if tokens and numbers < _NUMBERS_PER_POSITION else 0)
        limits = _MOST_NUMBERS / max(numbers, outputs_per_row, 1), _MOST_COMBINATIONS ** (1 / len(batches))
        if (rows := int(min(MOST_ROWS, affordable, *limits))) > max(traced[axis] for axis in batches) + 3:
            yield build_case(rows, _ROW_LENGTH, "right")


def _count_numbers(part: PartPlan, case: Case) -> int:
    return sum(int(np.prod([case.size(dim) for dim in each.shape or ()])) for each in part.inputs)


# What tokenizers can return besides the ids.
_PER_TOKEN = ("attention_mask", "token_type_ids", "special_tokens_mask")
_PER_ROW = ("length", "overflow_to_sample_mapping")


RunModel = Callable[[Engine, Arrays], Arrays]


@dataclass(frozen=True, repr=False, kw_only=True)
class EntryPointPlan(Plan):
    """For a model that its users call in another way than by `forward`."""

    verify_entry_point: Callable[[Engine], Iterable[Check]]


def verify_forward(export: TracedExport, run: RunModel, is_single_pass: bool = True) -> tuple[Verification, Bundle]:
    """Verify each graph, and then all of them together through `run`.

    Without `is_single_pass` the graphs are the steps of a generation, which only the plan's own cases suit.
    """
    oracle, plan, captured, traced, finished = (
        export.oracle,
        export.plan,
        export.captured,
        export.traced,
        export.finished,
    )
    spec = replace(finished.forward_spec, processor=class_name_of(export.processor))
    engine, checks, notes, floors = Engine(traced, FOR_A_FEW_RUNS), list[Check](), list[str](), dict[str, float]()
    for name, each in captured.items():
        cases, untried = cases_for(each, has_table=True)
        answers = list(answers_for(oracle, each.part, cases))
        if is_single_pass:
            answers += answers_for(oracle, each.part, _list_further_cases(each, spec, answers[0]))
            spec = _limit_to_verified_sizes(spec, each)
        floors |= pooled_rounding(answers)
        runner = cast("Runner", _RealTokensOnly(engine.runner(name), answers, spec))
        checks += verify(oracle, answers, runner, each, floors)
        notes += untried
    if finished is not traced:
        engine = Engine(finished, FOR_A_FEW_RUNS)
    if plan.whole:
        checks.append(_verify_chain(oracle, run, engine, plan.whole, floors))
    if isinstance(plan, EntryPointPlan):
        checks += plan.verify_entry_point(engine)
    ignored = _find_ignored_inputs(oracle, plan.whole or plan.parts[0], spec) if is_single_pass else ()
    spec = replace(spec, tolerances=floors, ignored=(*spec.ignored, *ignored))
    return Verification(tuple(checks), tuple(notes)), replace(finished, spec=spec)


def _list_further_cases(captured: Captured, spec: ForwardSpec, first: Answer) -> list[Case]:
    weight_count = sum(each.numel() for each in set(captured.weights.values()))
    rows = max(len(np.atleast_1d(each)) for each in first.inputs.values())
    outputs_per_row = sum(each.size for each in first.outputs.values()) // max(rows, 1)
    cases = list_varied_cases(captured.part, spec.inputs, weight_count, outputs_per_row)
    return list({str(case): case for case in cases}.values())


class _RealTokensOnly:
    """A runner whose outputs at left padding are PyTorch's.

    Under a causal mask those places attend to nothing, and each attention kernel makes something else of that.
    """

    def __init__(self, runner: Runner, answers: Iterable[Answer], spec: ForwardSpec) -> None:
        self._runner, self.model = runner, runner.model
        self._masks = [name for name, each in spec.inputs.items() if is_text_mask(each)]
        self._expected = {id(answer.inputs): answer.outputs for answer in answers}

    def run(self, inputs: Arrays) -> Arrays:
        outputs, expected = dict(self._runner.run(inputs)), self._expected[id(inputs)]
        for mask in (inputs[name] for name in self._masks if name in inputs):
            leading = mask.cumsum(axis=1) == 0
            for name, array in outputs.items():
                if array.ndim > 2 and array.shape[:2] == mask.shape and array.shape == expected[name].shape:
                    where = leading.reshape(*mask.shape, *[1] * (array.ndim - 2))
                    outputs[name] = np.where(where, expected[name], array) if leading.any() else array
        return outputs


def _limit_to_verified_sizes(spec: ForwardSpec, captured: Captured) -> ForwardSpec:
    """From some size on the model takes a branch that was not traced. If that is too large to try, `run` refuses it."""
    part, axes = captured.part, dict(spec.axes)
    for assumption, case in breaking_cases(captured.assumptions, part):
        grown = [(axis, size) for axis, size in case.sizes.items() if size > part.traced.sizes[axis] and axis in axes]
        for axis, size in () if part.affords(case) else grown:
            if not assumption.holds(Case({**case.sizes, axis: 2 * size})):
                axes[axis] = replace(axes[axis], longest=min(size - 1, axes[axis].longest or size))
    return replace(spec, axes=axes)


def _find_ignored_inputs(oracle: Oracle, part: PartPlan, spec: ForwardSpec) -> list[str]:
    """What a tokenizer makes, and the model accepts with no effect on any output."""
    if "input_ids" not in (each.name for each in part.inputs):
        return []
    inputs, expected = oracle.answer(part, part.traced)
    ids = torch.tensor(inputs["input_ids"])
    alternating = (torch.arange(ids.numel()) % 2).reshape(ids.shape)
    candidates = {
        **dict.fromkeys(_PER_TOKEN, alternating),
        **dict.fromkeys(_PER_ROW, torch.ones(ids.shape[:1], dtype=torch.long)),
        "offset_mapping": torch.stack([alternating, alternating + 1], dim=-1),
    }

    def is_ignored(name: str) -> bool:
        try:
            _, outputs = oracle.answer(replace(part, overrides={**part.overrides, name: candidates[name]}), part.traced)
        except Error:
            return False
        return all(np.array_equal(outputs[key], expected[key], equal_nan=True) for key in expected)

    known = {*spec.inputs, *spec.settings, *spec.ignored}
    return [name for name in candidates if name not in known and is_ignored(name)]


def _verify_chain(oracle: Oracle, run: RunModel, engine: Engine, whole: PartPlan, floors: Mapping[str, float]) -> Check:
    """The parts as `run` chains them, against one whole pass of the model."""
    inputs, expected = oracle.answer(whole, whole.traced)
    actual = run(engine, inputs)
    checks = [
        Check("all together", whole.traced, name, float(absolute_errors(actual[name], array).max()), allowed)
        for name, array in expected.items()
        for allowed in [max(compute_tolerance(array), floors.get(name, 0))]
    ]
    worst = max(checks, key=lambda check: check.error / (check.allowed or 1))
    if not worst.error <= worst.allowed:
        raise Error(
            f"Each part matches PyTorch, but together their {worst.output} is off by {worst.error:.2g}, where "
            f"rounding explains {worst.allowed:.2g}. Export it whole, without layout=."
        )
    return worst
