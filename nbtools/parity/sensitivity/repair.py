"""Repair a lossy step with mixed precision.

The modules' errors are assumed to add up, which gives a Pareto front of size against error. The cheapest mixture on it
that should meet the budget is then built, and checked on inputs that the ranking did not see.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.wording import format_bytes
from nbtools.bundle.bundle import Bundle
from nbtools.graph.values import name_of
from nbtools.graph.weights import weight_bytes
from nbtools.parity.sensitivity.evaluation_set import HeldOutCheck
from nbtools.surgery.definition import Surgery
from nbtools.surgery.perform import perform
from nbtools.surgery.quantization.selection import as_list, get_module_label

BEFORE, AFTER, HIGHER = range(3)
"""The forms that a module can have: as it was, as the step made it, and at the surgery's higher precision."""

# The surgery parameters that name modules to leave out, or to keep at a higher precision.
_EXCLUDE = "exclude"
_HIGHER_PARAMETERS = ("blockwise", "eight_bits")
# Of mixtures whose errors are within 3% of each other, only the cheapest is kept. Among many modules each has a
# smaller share of the error, and the steps are then finer.
_BUCKET_WIDTH = math.log(1.03)
# Other text gives another KL, so a repair aims at this fraction of the budget.
AIM = 0.8
# A repair that keeps less than this fraction of what the step saved has only undone the step.
_MIN_SAVING = 0.02


class UnmetBudgetError(Error):
    """No mixture meets a budget of error. The reason is kept apart from the advice, which depends on the caller."""

    def __str__(self) -> str:
        return " ".join(self.args)


@dataclass(frozen=True)
class Mixture:
    """A choice of precision for each module, with its extra bytes over the step and its predicted error."""

    nbytes: int = 0
    error: float = 0.0
    forms: tuple[tuple[str, int], ...] = ()
    """Each module that does not stay as the step made it."""

    def __add__(self, other: Mixture) -> Mixture:
        return Mixture(self.nbytes + other.nbytes, self.error + other.error, self.forms + other.forms)

    def named(self, form: int) -> list[str]:
        """List the modules that have `form`."""
        return [module for module, each in self.forms if each == form]


def find_pareto_front(choices: Sequence[Sequence[Mixture]]) -> list[Mixture]:
    """Compute the Pareto front of taking one option from each of `choices`, from the smallest to the most accurate."""
    mixtures, width = [Mixture()], min(_BUCKET_WIDTH, 1 / max(len(choices), 1))
    for options in choices:
        candidates = [mixture + option for mixture in mixtures for option in options]
        mixtures = []
        for each in sorted(candidates, key=lambda each: (each.nbytes, len(each.forms), each.error)):
            if not mixtures or _bucket(each.error, width) < _bucket(mixtures[-1].error, width):
                mixtures.append(each)
    return mixtures


def _bucket(error: float, width: float) -> float:
    """Put an error into a bucket on a logarithmic scale."""
    return math.floor(math.log(error) / width) if error > 0 else -math.inf


@dataclass(frozen=True, repr=False, eq=False)
class Repair(Surgery):
    """A surgery with the exclusions or higher precisions that meet a budget. Apply it as any other `Surgery`.

    Attributes:
        kl: Its error on the held-out inputs, in `measure`.
        max_kl: The budget.
        measure: The metric of `kl` and `max_kl`: "KL", or the task's own.
        count: How many of `unit` the error was measured on.
        unit: What was counted, such as "position" or "sample".
        nbytes: The size of the weights after this surgery.
        nbytes_before: The size of the weights before it.
    """

    kl: float
    max_kl: float
    measure: str
    count: int
    unit: str
    nbytes: int
    nbytes_before: int


def raise_precision(surgery: Surgery) -> Surgery | None:
    """Return the surgery with every module at its higher precision, or `None` if it has no such option."""
    name = _find_higher_parameter(surgery)
    return None if name is None else surgery.with_parameters(**{name: "*"})


def _find_higher_parameter(surgery: Surgery) -> str | None:
    parameters, given = surgery.definition.__signature__.parameters, surgery.parameters
    # `eight_bits` would add nothing to 8 bits in blocks of 16, and with no `bits` it would lower the rest to 4.
    if "eight_bits" in parameters and given.get("bits") != 4:
        is_coarser = given.get("bits") == 8 and (given.get("block_size") or 16) > 16
        if not is_coarser and (given.get("bits") == 8 or given.get("eight_bits") is None):
            return None
    return next((name for name in _HIGHER_PARAMETERS if name in parameters and surgery.definition.is_built_in), None)


@dataclass(frozen=True, eq=False)
class Repairer:
    """Searches the Pareto front in `mixtures` for a repair of `surgery`."""

    surgery: Surgery
    before: Bundle
    mixtures: Sequence[Mixture]
    build_held_out: Callable[[Any], HeldOutCheck]

    def find_node_output(self, label: str) -> str:
        """Name the first output of the node that the ranking calls `label`."""
        nodes = (node for model in self.before.values() for node in model.graph.all_nodes())
        return next((name_of(node.outputs[0]) for node in nodes if get_module_label(node) == label), label)

    def repair(self, curve: Sequence[tuple[float, float]], max_kl: float, held_out: Any, margin: float = 0) -> Repair:
        """Try mixtures from the cheapest on, aiming lower after each miss, until one meets `max_kl` on `held_out`.

        `curve` pairs the predicted error of some mixtures with their measured one, starting with the step itself.
        `margin` is the fraction of the budget that has to be left over.
        """
        if _EXCLUDE not in self.surgery.definition.__signature__.parameters:
            raise Error(f"repair() needs a parameter exclude=, a list of modules. Give {self.surgery.name} one.")
        check = self.build_held_out(held_out)
        predicted, measured = np.array(curve[::-1]).T
        expected = np.interp([each.error for each in self.mixtures], predicted, np.maximum.accumulate(measured))
        aim = AIM * max_kl
        # A step that met the budget on the ranking's inputs is first tried as it is.
        index = 0 if curve[0][1] <= max_kl else self._find_mixture(expected, aim, start=0)
        while index is not None:
            surgery = self.build_surgery(self.mixtures[index])
            progress.report(f"checking {surgery.recipe_step}")
            outcome = perform(surgery, self.before)
            if index and not outcome.matched:
                break
            kl = check.measure_bundle(outcome.bundle)
            if kl <= (1 - margin) * max_kl:
                sizes = weight_bytes(outcome.bundle), weight_bytes(self.before)
                figures = kl, max_kl, check.measure, check.count, check.unit, *sizes
                return Repair(surgery.definition, surgery.parameters, *figures, calibration=surgery.calibration)
            aim = min(aim, expected[index]) * min(max(AIM * max_kl / kl, 0.1), AIM)
            index = self._find_mixture(expected, aim, start=index + 1)
        raise self._unmet_budget_error(max_kl, check.measure, expected)

    def find_most_accurate(self, extra_bytes: float) -> Mixture:
        """Find the most accurate mixture that adds at most `extra_bytes` to the step, and does not undo it."""
        limit = min(extra_bytes, self._max_extra_bytes)
        return next((each for each in reversed(self.mixtures) if each.nbytes <= limit), self.mixtures[0])

    def _find_mixture(self, expected: np.ndarray, aim: float, start: int) -> int | None:
        """Find the first mixture from `start` on whose expected error is within `aim`, unless it undoes the step."""
        index = next((index for index in range(start, len(self.mixtures)) if expected[index] <= aim), None)
        return None if index and self.mixtures[index].nbytes > self._max_extra_bytes else index

    @property
    def _max_extra_bytes(self) -> float:
        return (1 - _MIN_SAVING) * self.mixtures[-1].nbytes

    def build_surgery(self, mixture: Mixture) -> Surgery:
        parameters = dict(self.surgery.parameters)
        for name, form in ((_EXCLUDE, BEFORE), (_find_higher_parameter(self.surgery), HIGHER)):
            if name and mixture.named(form):
                parameters[name] = [*as_list(parameters.get(name)), *mixture.named(form)]
        return self.surgery.with_parameters(**parameters)

    def _unmet_budget_error(self, max_kl: float, measure: str, expected: np.ndarray) -> Error:
        smallest = weight_bytes(self.before) - self.mixtures[-1].nbytes
        affordable = (index for index, each in enumerate(self.mixtures[:-1]) if each.nbytes <= self._max_extra_bytes)
        at = max(affordable, default=0)
        size = format_bytes(smallest + self.mixtures[at].nbytes)
        return UnmetBudgetError(
            f"The budget of {max_kl:g} cannot be met by {self.surgery.name}, short of undoing it. "
            f"The least {measure} to expect is about {expected[at]:.2g}, at {size}.",
            "Raise max_kl, or choose a gentler surgery.",
        )
