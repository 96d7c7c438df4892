"""Verify the export of a model that does not generate text.

Besides its plan's test cases, such a model gets every kind of padding, a long text, and many varied rows.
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
from nbtools.conversion.loading.assets import find_processor_class
from nbtools.conversion.plan import LENGTH, Case, PartPlan, Plan
from nbtools.conversion.tracing.assumptions import find_breaking_cases
from nbtools.conversion.tracing.capture import Captured
from nbtools.conversion.verification.checks import (
    FOR_A_FEW_RUNS,
    Check,
    ReferenceRun,
    Verification,
    compute_pooled_tolerances,
    find_worst_check,
    list_test_cases,
    run_references,
    verify_graph,
)
from nbtools.conversion.verification.oracle import Oracle
from nbtools.conversion.verification.verifier import TracedExport
from nbtools.data.cases import LONG_TEXT, MOST_ROWS, SHORT_CASES, Padding, build_mask
from nbtools.data.detections import align_queries
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import absolute_errors, compute_tolerance
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Runner

# The budget of the test case with many rows: about a second of one core, and arrays that are quick to compare.
_MAX_MULTIPLICATIONS = 2e10
_MAX_ELEMENTS = 8_000_000
_MAX_COMBINATIONS = 2**16
_ELEMENTS_PER_TOKEN = 256
"""About this many pixel values or audio samples cost a model as much as one token."""
_ROW_LENGTH = 8

# What tokenizers can return besides the token ids.
_PER_TOKEN = ("attention_mask", "token_type_ids", "special_tokens_mask")
_PER_ROW = ("length", "overflow_to_sample_mapping")

RunModel = Callable[[Engine, Arrays], Arrays]


@dataclass(frozen=True)
class VariedCase(Case):
    """A test case whose rows differ more than random noise does, so that a branch on the data goes each way."""

    def __str__(self) -> str:
        return str(Case(self.sizes)) + f", padded on the {'right' if self.pads_right else 'left'}" * self.padded

    def vary(self, inputs: Mapping[str, InputSpec], arrays: Arrays) -> Arrays:
        """Give the dummy inputs this case's padding, and shift every other row of the float inputs."""
        random = np.random.default_rng(1)
        varied = dict(arrays)
        padding: Padding = "none" if not self.padded else "right" if self.pads_right else "left"
        for name, array in arrays.items():
            each = inputs[name]
            if is_text_mask(each):
                varied[name] = build_mask(len(array), array.shape[1], padding).astype(array.dtype)
            elif each.kind == "values" and array.dtype.kind == "f" and array.ndim > 1:
                # The mean of a long row of noise is always the same. So every other row gets offsets of its own.
                offsets = random.uniform(*each.span, [*array.shape[:2], *[1] * (array.ndim - 2)])
                if array.ndim == 3:
                    offsets = random.uniform(*each.span, [len(array), 1, array.shape[2]])
                mix = random.uniform(0, 0.9, len(array)) * (np.arange(len(array)) % 2)
                mix = mix.reshape(-1, *[1] * (array.ndim - 1))
                varied[name] = (array * (1 - mix) + offsets * mix).astype(array.dtype)
        return varied


def is_text_mask(spec: InputSpec) -> bool:
    """Check whether an input is a (batch, length) attention mask."""
    return spec.kind == "mask" and len(spec.shape) == 2 and str(spec.shape[1]).endswith(LENGTH)


def list_varied_cases(
    part: PartPlan, inputs: Mapping[str, InputSpec], weight_count: int, outputs_per_row: int
) -> Iterator[VariedCase]:
    """List short padded batches, one long input, and as many rows as are affordable for a model of this size."""
    traced = part.traced.sizes
    specs = [inputs[each.name] for each in part.inputs]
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
    # A probed model's only axis besides the batch is probably a length, whatever its name.
    has_unnamed_length = part.is_guessed and len(others) == 1 and traced[others[0]] < LONG_TEXT
    if long_axes := lengths or (others if has_unnamed_length else []):
        long = build_case(1, LONG_TEXT, "none", long_axes)
        if lengths or _count_elements(part, long) <= _MAX_ELEMENTS:
            yield long
    if batches:
        one = build_case(1, _ROW_LENGTH, "none")
        elements = _count_elements(part, one)
        tokens = _ROW_LENGTH * len(lengths)
        affordable = _MAX_MULTIPLICATIONS / max(1, weight_count * max(1, tokens + elements // _ELEMENTS_PER_TOKEN))
        # Short texts with as many tokens as the long one cost no more than it does.
        affordable = max(affordable, LONG_TEXT / tokens if tokens and elements < _ELEMENTS_PER_TOKEN else 0)
        limits = _MAX_ELEMENTS / max(elements, outputs_per_row, 1), _MAX_COMBINATIONS ** (1 / len(batches))
        if (rows := int(min(MOST_ROWS, affordable, *limits))) > max(traced[axis] for axis in batches) + 3:
            yield build_case(rows, _ROW_LENGTH, "right")


def _count_elements(part: PartPlan, case: Case) -> int:
    return sum(int(np.prod([case.size(dim) for dim in each.shape or ()])) for each in part.inputs)


@dataclass(frozen=True, repr=False, kw_only=True)
class EntryPointPlan(Plan):
    """The plan for a model that users call through another method than `forward`, which is verified too."""

    verify_entry_point: Callable[[Engine], Iterable[Check]]


def verify_forward(export: TracedExport, run: RunModel, is_single_pass: bool = True) -> tuple[Verification, Bundle]:
    """Verify each graph, and then all of them together through `run`.

    Without `is_single_pass` the graphs are the steps of a generation, and get only the plan's own test cases.
    """
    oracle, plan, finished = export.oracle, export.plan, export.finished
    spec = replace(finished.forward_spec, processor=find_processor_class(export.processor))
    engine = Engine(export.traced, FOR_A_FEW_RUNS)
    checks: list[Check] = []
    notes: list[str] = []
    min_tolerances: dict[str, float] = {}
    for name, each in export.captured.items():
        cases, untried = list_test_cases(each, has_table=True)
        references = list(run_references(oracle, each.part, cases))
        if is_single_pass:
            references += run_references(oracle, each.part, _list_further_cases(each, spec, references[0]))
            spec = _limit_to_verified_sizes(spec, each)
        min_tolerances |= compute_pooled_tolerances(references)
        runner = cast("Runner", _RealTokensOnly(engine.runner(name), references, spec))
        checks += verify_graph(oracle, references, runner, each, min_tolerances)
        notes += untried
    if finished is not export.traced:
        engine = Engine(finished, FOR_A_FEW_RUNS)
    if plan.whole:
        checks.append(_verify_chain(oracle, run, engine, plan.whole, min_tolerances))
    if isinstance(plan, EntryPointPlan):
        checks += plan.verify_entry_point(engine)
    ignored = _find_ignored_inputs(oracle, plan.whole or plan.parts[0], spec) if is_single_pass else ()
    spec = replace(spec, tolerances=min_tolerances, ignored=(*spec.ignored, *ignored))
    return Verification(tuple(checks), tuple(notes)), replace(finished, spec=spec)


def _list_further_cases(captured: Captured, spec: ForwardSpec, first: ReferenceRun) -> list[Case]:
    weight_count = sum(each.numel() for each in set(captured.weights.values()))
    rows = max(len(np.atleast_1d(each)) for each in first.inputs.values())
    outputs_per_row = sum(each.size for each in first.outputs.values()) // max(rows, 1)
    cases = list_varied_cases(captured.part, spec.inputs, weight_count, outputs_per_row)
    return list({str(case): case for case in cases}.values())


class _RealTokensOnly:
    """A runner that replaces its outputs at left padding by PyTorch's, so that only real tokens are compared.

    Under a causal mask those positions attend to nothing, and each attention kernel gives other values for them. A
    detector's queries are put in PyTorch's order.
    """

    def __init__(self, runner: Runner, references: Iterable[ReferenceRun], spec: ForwardSpec) -> None:
        self._runner = runner
        self.model = runner.model
        self._masks = [name for name, each in spec.inputs.items() if is_text_mask(each)]
        self._expected = {id(reference.inputs): reference.outputs for reference in references}

    def run(self, inputs: Arrays) -> Arrays:
        expected = self._expected[id(inputs)]
        outputs = align_queries(self._runner.run(inputs), expected)
        for mask in (inputs[name] for name in self._masks if name in inputs):
            leading = mask.cumsum(axis=1) == 0
            for name, array in outputs.items():
                if array.ndim > 2 and array.shape[:2] == mask.shape and array.shape == expected[name].shape:
                    where = leading.reshape(*mask.shape, *[1] * (array.ndim - 2))
                    outputs[name] = np.where(where, expected[name], array) if leading.any() else array
        return outputs


def _limit_to_verified_sizes(spec: ForwardSpec, captured: Captured) -> ForwardSpec:
    """Limit each axis on which the model takes an untraced branch at a size too large to test, so `run` refuses it."""
    part = captured.part
    axes = dict(spec.axes)
    for assumption, case in find_breaking_cases(captured.assumptions, part):
        grown = [(axis, size) for axis, size in case.sizes.items() if size > part.traced.sizes[axis] and axis in axes]
        for axis, size in () if part.affords(case) else grown:
            if not assumption.holds(Case({**case.sizes, axis: 2 * size})):
                axes[axis] = replace(axes[axis], longest=min(size - 1, axes[axis].longest or size))
    return replace(spec, axes=axes)


def _find_ignored_inputs(oracle: Oracle, part: PartPlan, spec: ForwardSpec) -> list[str]:
    """Find the outputs of a tokenizer that the model accepts, and that have no effect on its results."""
    if "input_ids" not in (each.name for each in part.inputs):
        return []
    inputs, expected = oracle.run_case(part, part.traced)
    ids = torch.tensor(inputs["input_ids"])
    alternating = (torch.arange(ids.numel()) % 2).reshape(ids.shape)
    candidates = {
        **dict.fromkeys(_PER_TOKEN, alternating),
        **dict.fromkeys(_PER_ROW, torch.ones(ids.shape[:1], dtype=torch.long)),
        "offset_mapping": torch.stack([alternating, alternating + 1], dim=-1),
    }

    def is_ignored(name: str) -> bool:
        try:
            _, outputs = oracle.run_case(
                replace(part, overrides={**part.overrides, name: candidates[name]}), part.traced
            )
        except Error:
            return False
        return all(np.array_equal(outputs[key], expected[key], equal_nan=True) for key in expected)

    known = {*spec.inputs, *spec.settings, *spec.ignored}
    return [name for name in candidates if name not in known and is_ignored(name)]


def _verify_chain(
    oracle: Oracle, run: RunModel, engine: Engine, whole: PartPlan, min_tolerances: Mapping[str, float]
) -> Check:
    """Run the graphs as `run` chains them, and compare with one whole pass of the model."""
    inputs, expected = oracle.run_case(whole, whole.traced)
    actual = run(engine, inputs)
    checks = []
    for name, array in expected.items():
        error = float(absolute_errors(actual[name], array).max())
        tolerance = max(compute_tolerance(array), min_tolerances.get(name, 0))
        checks.append(Check("all together", whole.traced, name, error, tolerance))
    worst = find_worst_check(checks)
    if not worst.error <= worst.allowed:
        raise Error(
            f"Each graph matches PyTorch, but together their {worst.output} is off by {worst.error:.2g}, where "
            f"the tolerance is {worst.allowed:.2g}. Export it whole, without layout=."
        )
    return worst
