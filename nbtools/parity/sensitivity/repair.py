"""The cheapest mixtures of precisions, if the harms of the modules simply added up.

From a blame to the same surgery with what it should spare, checked on inputs that the ranking did not see.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.wording import format_bytes
from nbtools.bundle.bundle import Bundle
from nbtools.graph.values import name_of
from nbtools.graph.weights import weight_bytes
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.definition import Surgery
from nbtools.surgery.perform import perform
from nbtools.surgery.quantization.selection import as_list, label_of

BEFORE, AFTER, HIGHER = range(3)
"""The forms that a module can have: as it was, as the step made it, and at the surgery's higher precision."""

# Of mixtures whose harms lie closer than this ratio, only the cheapest is kept.
_GRAIN = math.log(1.03)


@dataclass(frozen=True)
class Mixture:
    nbytes: int = 0
    harm: float = 0.0
    forms: tuple[tuple[str, int], ...] = ()
    """Each module that does not stay as the step made it."""

    def __add__(self, other: Mixture) -> Mixture:
        return Mixture(self.nbytes + other.nbytes, self.harm + other.harm, self.forms + other.forms)

    def named(self, form: int) -> list[str]:
        return [module for module, each in self.forms if each == form]


def front(choices: Iterable[Sequence[Mixture]]) -> list[Mixture]:
    """One option from each of `choices`. From the smallest to the least harmful, each better than the one before."""
    mixtures = [Mixture()]
    for options in choices:
        candidates = [mixture + option for mixture in mixtures for option in options]
        mixtures = []
        for each in sorted(candidates, key=lambda each: (each.nbytes, len(each.forms), each.harm)):
            if not mixtures or _grade(each.harm) < _grade(mixtures[-1].harm):
                mixtures.append(each)
    return mixtures


def _grade(harm: float) -> float:
    return math.floor(math.log(harm) / _GRAIN) if harm > 0 else -math.inf


_EXCLUDE = "exclude"
_HIGHER = ("blockwise", "eight_bits")
# Other text gives another KL, so the aim lies below the budget.
_AIM = 0.8
# A repair that keeps less than this share of what the step saved has only undone the step.
_LEAST_SAVING = 0.02


@dataclass(frozen=True, repr=False, eq=False)
class Repair(Surgery):
    """A surgery, with what was measured of it."""

    kl: float
    """On the held-out inputs."""
    max_kl: float
    measure: str
    count: int
    unit: str
    nbytes: int
    nbytes_before: int


def at_higher_precision(surgery: Surgery) -> Surgery | None:
    """The surgery with every module at its higher precision, if it has one."""
    name = _higher_parameter(surgery)
    return None if name is None else surgery.definition(**{**surgery.parameters, name: "*"})


def _higher_parameter(surgery: Surgery) -> str | None:
    parameters = surgery.definition.__signature__.parameters
    return next((name for name in _HIGHER if name in parameters and surgery.definition.is_built_in), None)


@dataclass(frozen=True, eq=False)
class Repairer:
    surgery: Surgery
    before: Bundle
    runtime_options: RuntimeOptions
    mixtures: Sequence[Mixture]
    checks: Callable[[Any], Sequence[EvaluationSet]]

    def output_of(self, label: str) -> str:
        nodes = (node for model in self.before.values() for node in model.graph.all_nodes())
        return next((name_of(node.outputs[0]) for node in nodes if label_of(node) == label), label)

    def repair(self, curve: Sequence[tuple[float, float]], max_kl: float, held_out: Any) -> Repair:
        """`curve` pairs the added-up harm of some mixtures with what was measured of them."""
        if _EXCLUDE not in self.surgery.definition.__signature__.parameters:
            raise Error(f"repair() needs a parameter exclude=, a list of modules. Give {self.surgery.name} one.")
        checks, engine = self.checks(held_out), Engine(self.before, self.runtime_options)
        baselines = [check.outputs(engine) for check in checks]
        del engine
        added, measured = np.array(curve[::-1]).T
        expected = np.interp([each.harm for each in self.mixtures], added, np.maximum.accumulate(measured))
        aim, whole, full = _AIM * max_kl, self.mixtures[-1].nbytes, weight_bytes(self.before)
        is_tried_as_it_is, at = curve[0][1] <= max_kl, -1
        while True:
            later = (index for index in range(at + 1, len(self.mixtures)) if expected[index] <= aim)
            at = 0 if is_tried_as_it_is and at < 0 else next(later, len(self.mixtures))
            if at == len(self.mixtures) or (at and whole and self.mixtures[at].nbytes > (1 - _LEAST_SAVING) * whole):
                raise self._unmet(max_kl, checks[0].measure, expected, full - whole)
            surgery = self._with(self.mixtures[at])
            progress.report(f"checking {surgery.recipe_step}")
            outcome = perform(surgery, self.before)
            if not outcome.matched and at:
                raise self._unmet(max_kl, checks[0].measure, expected, full - whole)
            engine = Engine(outcome.bundle, self.runtime_options)
            kl = max(check.harm(baseline, engine) for check, baseline in zip(checks, baselines, strict=True))
            if kl <= max_kl:
                spec = checks[0].measure, sum(checks[0].counts), checks[0].unit, weight_bytes(outcome.bundle), full
                return Repair(surgery.definition, surgery.parameters, kl, max_kl, *spec)
            aim = min(aim, expected[at]) * min(max(_AIM * max_kl / kl, 0.1), _AIM)

    def _with(self, mixture: Mixture) -> Surgery:
        parameters = dict(self.surgery.parameters)
        for name, form in ((_EXCLUDE, BEFORE), (_higher_parameter(self.surgery), HIGHER)):
            if name and mixture.named(form):
                parameters[name] = [*as_list(parameters.get(name)), *mixture.named(form)]
        return self.surgery.definition(**parameters)

    def _unmet(self, max_kl: float, measure: str, expected: np.ndarray, smallest: int) -> Error:
        limit = (1 - _LEAST_SAVING) * self.mixtures[-1].nbytes
        at = max((index for index, each in enumerate(self.mixtures[:-1]) if each.nbytes <= limit), default=0)
        return Error(
            f"The budget of {max_kl:g} cannot be met by {self.surgery.name}, short of undoing it. The least {measure} "
            f"to expect is about {expected[at]:.2g}, at {format_bytes(smallest + self.mixtures[at].nbytes)}. "
            "Raise max_kl, or choose a gentler surgery."
        )
