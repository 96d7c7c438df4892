"""What verification adds for a model that does not generate text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from nbtools.base.errors import Error
from nbtools.base.rounding import allowed_error, errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.forward import ForwardFacts
from nbtools.conversion.assumptions import breaking_cases
from nbtools.conversion.capture import Captured
from nbtools.conversion.forward_cases import is_text_mask, list_varied_cases
from nbtools.conversion.oracle import Oracle
from nbtools.conversion.plan import Case, PartPlan, Plan
from nbtools.conversion.verify import (
    FOR_A_FEW_RUNS,
    Answer,
    Check,
    Verification,
    answers_for,
    cases_for,
    pooled_rounding,
    verify,
)
from nbtools.runtime.engine import Engine
from nbtools.runtime.feeding import Arrays
from nbtools.runtime.forward import forward
from nbtools.runtime.runner import Runner

# What tokenizers can return besides the ids.
_PER_TOKEN = ("attention_mask", "token_type_ids", "special_tokens_mask")
_PER_ROW = ("length", "overflow_to_sample_mapping")


@dataclass(frozen=True, repr=False, kw_only=True)
class EntryPointPlan(Plan):
    """For a model that its users call in another way than by `forward`."""

    verify_entry_point: Callable[[Engine], Iterable[Check]]


def verify_forward(
    oracle: Oracle, plan: Plan, captured: Mapping[str, Captured], traced: Bundle, finished: Bundle
) -> tuple[Verification, Bundle]:
    facts = finished.forward
    assert facts is not None
    engine, checks, notes, floors = Engine(traced, FOR_A_FEW_RUNS), list[Check](), list[str](), dict[str, float]()
    for name, each in captured.items():
        cases, untried = cases_for(each, has_table=True)
        answers = list(answers_for(oracle, each.part, cases))
        if not facts.sound:
            answers += answers_for(oracle, each.part, _list_further_cases(each, facts, answers[0]))
            facts = _limit_to_verified_sizes(facts, each)
        floors |= pooled_rounding(answers)
        runner = cast("Runner", _RealTokensOnly(engine.runner(name), answers, facts))
        checks += verify(oracle, answers, runner, each, floors)
        notes += untried
    if finished is not traced:
        engine = Engine(finished, FOR_A_FEW_RUNS)
    if plan.whole:
        checks.append(_verify_chain(oracle, engine, plan.whole, floors))
    if isinstance(plan, EntryPointPlan):
        checks += plan.verify_entry_point(engine)
    ignored = () if facts.sound else _find_ignored_inputs(oracle, plan.whole or plan.parts[0], facts)
    facts = replace(facts, rounding=floors, ignored=(*facts.ignored, *ignored))
    return Verification(tuple(checks), tuple(notes)), replace(finished, forward=facts)


def _list_further_cases(captured: Captured, facts: ForwardFacts, first: Answer) -> list[Case]:
    weight_count = sum(each.numel() for each in set(captured.weights.values()))
    rows = max(len(np.atleast_1d(each)) for each in first.inputs.values())
    outputs_per_row = sum(each.size for each in first.outputs.values()) // max(rows, 1)
    cases = list_varied_cases(captured.part, facts.inputs, weight_count, outputs_per_row)
    return list({str(case): case for case in cases}.values())


class _RealTokensOnly:
    """A runner whose outputs at left padding are PyTorch's.

    Under a causal mask those places attend to nothing, and each attention kernel makes something else of that.
    """

    def __init__(self, runner: Runner, answers: Iterable[Answer], facts: ForwardFacts) -> None:
        self._runner, self.model = runner, runner.model
        self._masks = [name for name, each in facts.inputs.items() if is_text_mask(each)]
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


def _limit_to_verified_sizes(facts: ForwardFacts, captured: Captured) -> ForwardFacts:
    """From some size on the model takes a branch that was not traced. If that is too large to try, `run` refuses it."""
    part, axes = captured.part, dict(facts.axes)
    for assumption, case in breaking_cases(captured.assumptions, part):
        grown = [(axis, size) for axis, size in case.sizes.items() if size > part.traced.sizes[axis] and axis in axes]
        for axis, size in () if part.affords(case) else grown:
            if not assumption.holds(Case({**case.sizes, axis: 2 * size})):
                axes[axis] = replace(axes[axis], longest=min(size - 1, axes[axis].longest or size))
    return replace(facts, axes=axes)


def _find_ignored_inputs(oracle: Oracle, part: PartPlan, facts: ForwardFacts) -> list[str]:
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

    known = {*facts.inputs, *facts.settings, *facts.ignored}
    return [name for name in candidates if name not in known and is_ignored(name)]


def _verify_chain(oracle: Oracle, engine: Engine, whole: PartPlan, floors: Mapping[str, float]) -> Check:
    """The parts as `run` chains them, against one whole pass of the model."""
    inputs, expected = oracle.answer(whole, whole.traced)
    actual = forward(engine, inputs)
    checks = [
        Check("all together", whole.traced, name, float(errors(actual[name], array).max()), allowed)
        for name, array in expected.items()
        for allowed in [max(allowed_error(array), floors.get(name, 0))]
    ]
    worst = max(checks, key=lambda check: check.error / (check.allowed or 1))
    if not worst.error <= worst.allowed:
        raise Error(
            f"Each part matches PyTorch, but together their {worst.output} is off by {worst.error:.2g}, where "
            f"rounding explains {worst.allowed:.2g}. Export it whole, without layout=."
        )
    return worst
