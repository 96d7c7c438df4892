"""What verification adds for a model that does not generate text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nbtools.base.errors import Error
from nbtools.base.rounding import allowed_error, errors
from nbtools.bundle.bundle import Bundle
from nbtools.conversion.capture import Captured
from nbtools.conversion.oracle import Oracle
from nbtools.conversion.plan import PartPlan, Plan
from nbtools.conversion.verify import (
    FOR_A_FEW_RUNS,
    Check,
    Verification,
    answers_for,
    cases_for,
    pooled_rounding,
    verify,
)
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward import forward


def verify_forward(
    oracle: Oracle, plan: Plan, captured: Mapping[str, Captured], traced: Bundle, finished: Bundle
) -> tuple[Verification, Bundle]:
    assert finished.forward is not None
    engine, checks, notes, floors = Engine(traced, FOR_A_FEW_RUNS), list[Check](), list[str](), dict[str, float]()
    for name, each in captured.items():
        cases, untried = cases_for(each, has_table=True)
        answers = list(answers_for(oracle, each.part, cases))
        floors |= pooled_rounding(answers)
        checks += verify(oracle, answers, engine.runner(name), each, floors)
        notes += untried
    if finished is not traced:
        engine = Engine(finished, FOR_A_FEW_RUNS)
    if plan.whole:
        checks.append(_verify_chain(oracle, engine, plan.whole, floors))
    return Verification(tuple(checks), tuple(notes)), replace(
        finished, forward=replace(finished.forward, rounding=floors)
    )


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
