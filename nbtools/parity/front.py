"""The cheapest mixtures of precisions, if the harms of the modules simply added up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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
