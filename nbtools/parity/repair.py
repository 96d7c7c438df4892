"""From a blame to the same surgery with what it should spare, checked on inputs that the ranking did not see."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.wording import byte_size
from nbtools.bundle.bundle import Bundle
from nbtools.graph.contents import weight_bytes
from nbtools.graph.values import name_of
from nbtools.parity.evidence import Evidence
from nbtools.parity.front import BEFORE, HIGHER, Mixture
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import Placement
from nbtools.surgery.definition import Surgery
from nbtools.surgery.lossy.selection import as_list, label_of
from nbtools.surgery.perform import perform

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
    placement: Placement
    mixtures: Sequence[Mixture]
    checks: Callable[[Any], Sequence[Evidence]]

    def output_of(self, label: str) -> str:
        nodes = (node for model in self.before.values() for node in model.graph.all_nodes())
        return next((name_of(node.outputs[0]) for node in nodes if label_of(node) == label), label)

    def repair(self, curve: Sequence[tuple[float, float]], max_kl: float, held_out: Any) -> Repair:
        """`curve` pairs the added-up harm of some mixtures with what was measured of them."""
        if _EXCLUDE not in self.surgery.definition.__signature__.parameters:
            raise Error(f"repair() needs a parameter exclude=, a list of modules. Give {self.surgery.name} one.")
        checks, engine = self.checks(held_out), Engine(self.before, self.placement)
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
            engine = Engine(outcome.bundle, self.placement)
            kl = max(check.harm(baseline, engine) for check, baseline in zip(checks, baselines, strict=True))
            if kl <= max_kl:
                facts = checks[0].measure, sum(checks[0].counts), checks[0].unit, weight_bytes(outcome.bundle), full
                return Repair(surgery.definition, surgery.parameters, kl, max_kl, *facts)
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
            f"to expect is about {expected[at]:.2g}, at {byte_size(smallest + self.mixtures[at].nbytes)}. "
            "Raise max_kl, or choose a gentler surgery."
        )
