"""What verification adds for a model that does not generate text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.rounding import allowed_error, errors, is_narrow
from nbtools.bundle.bundle import Bundle
from nbtools.conversion.capture import Captured
from nbtools.conversion.oracle import Oracle
from nbtools.conversion.plan import PartPlan, Plan
from nbtools.conversion.verify import Check, Verification, answers_for, cases_for, verify
from nbtools.runtime.engine import Engine
from nbtools.runtime.forward import forward
from nbtools.runtime.runner import Placement


def verify_forward(
    oracle: Oracle, plan: Plan, captured: Mapping[str, Captured], traced: Bundle, finished: Bundle
) -> tuple[Verification, Engine]:
    assert finished.forward is not None
    engine, checks, notes, floors = Engine(traced, Placement()), list[Check](), list[str](), dict[str, float]()
    for name, each in captured.items():
        cases, untried = cases_for(each, has_table=True)
        answers = list(answers_for(oracle, each.part, cases))
        floors |= _pooled_rounding(answer.outputs for answer in answers)
        checks += verify(oracle, answers, engine.runner(name), each, floors)
        notes += untried
    if finished is not traced:
        engine = Engine(finished, Placement())
    engine.bundle = replace(finished, forward=replace(finished.forward, rounding=floors))
    if plan.whole:
        checks.append(_verify_chain(oracle, engine, plan.whole, floors))
    return Verification(tuple(checks), tuple(notes)), engine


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


def _pooled_rounding(answers: Iterable[Mapping[str, np.ndarray]]) -> dict[str, float]:
    """One score near zero says nothing of the sums that made it. All the samples together do."""
    pools: dict[str, list[np.ndarray]] = {}
    for name, array in (pair for answer in answers for pair in answer.items()):
        if is_narrow(array):
            pools.setdefault(name, []).append(array.ravel())
    return {name: allowed_error(np.concatenate(pool)) for name, pool in pools.items()}
