"""Which modules make a lossy step harmful, and what it costs to spare them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base import progress
from nbtools.base.arguments import validate_max_kl
from nbtools.base.display import Displayable, present
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.graph.provenance import is_inside, module_of
from nbtools.graph.view import View
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet
from nbtools.parity.sensitivity.repair import (
    AFTER,
    BEFORE,
    HIGHER,
    Mixture,
    Repair,
    Repairer,
    at_higher_precision,
    front,
)
from nbtools.parity.sensitivity.switchable_graph import SwitchableGraph
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.definition import Surgery
from nbtools.surgery.perform import perform

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The higher precision is measured in this many of the worst modules, and in the others taken to help as much.
_MEASURED_AT_HIGHER = 6
# The curve has a point near each of these shares of the whole harm.
_SHARES = (1, 0.7, 0.5, 0.3, 0.15, 0.07, 0.03, 0.015, 0.005, 0.001, 0)
_AS_GOOD_AS_INFINITE = 1e3
_REPEATABLE = 1e-6
_SMALLEST_TIED_BYTES = 1024


@dataclass(frozen=True)
class Share:
    module: str
    kl: float
    """The harm when the step changes this module alone, in the blame's `measure`."""
    nbytes: int
    """What the step saves here. Modules that share a weight each count it."""


@dataclass(frozen=True)
class Point:
    """A mixture of precisions that was run."""

    nbytes: int
    kl: float
    mixture: Mixture


@dataclass(frozen=True, eq=False, repr=False)
class Blame(Displayable):
    surgery: Surgery
    ranking: list[Share]
    """Worst first."""
    kl: float
    """The harm of the whole step, against the model before it."""
    curve: list[Point]
    """From the step as it is to the model before it."""
    measure: str
    count: int
    unit: str
    """The harm rests on `count` of these, such as positions."""
    _after: Bundle
    _repairer: Repairer

    def plot(self) -> Figure:
        """The ranking, and the curve of quality against bytes."""
        figure: Figure = present("figure", self)
        return figure

    def view(self, module: str | None = None) -> View:
        """Netron on `module` after the step; by default on the worst one."""
        module = self.ranking[0].module if module is None else module
        if not isinstance(module, str):
            raise Error(f"view() takes the path of a module, such as {self.ranking[0].module!r}, not {module!r}.")
        nodes = [node for model in self._after.values() for node in model.graph.all_nodes()]
        is_ranked = any(share.module == module for share in self.ranking)
        if not is_ranked or any(is_inside(module_of(node), module) for node in nodes):
            return View(self._after, module)
        # A file that records no modules is ranked by node, and the step may have given that node another name.
        return View(self._after, node=self._repairer.output_of(module))

    def repair(self, max_kl: float = 0.02, *, held_out: Any = None) -> Repair:
        """The same surgery, with the cheapest exclusions or higher precisions that keep the harm within `max_kl`.

        It is carried out and checked on `held_out`, by default on inputs that the ranking did not see.
        """
        curve = [(point.mixture.harm, point.kl) for point in self.curve]
        with progress.task("Repairing"):
            return self._repairer.repair(curve, validate_max_kl(max_kl), held_out)


def blame(
    surgery: Surgery,
    before: Bundle,
    after: Bundle,
    runtime_options: RuntimeOptions,
    evidence: EvaluationSet,
    checks: Callable[[Any], Sequence[EvaluationSet]],
) -> Blame:
    """`checks` makes the evidence on which a repair is tried."""
    higher = at_higher_precision(surgery)
    hybrid = SwitchableGraph([before, after, *([perform(higher, before).bundle] if higher else [])], runtime_options)
    if not hybrid.weights:
        raise Error(f"{surgery.name} changed no module, so there is nothing to blame. See step.skipped for why.")
    baseline = evidence.outputs(hybrid.engine({}))

    def harm(choice: Mapping[str, int], doing: str) -> float:
        with progress.summed_up(doing):
            return evidence.harm(baseline, hybrid.engine(choice))

    if not harm({}, "the model before the step") <= _REPEATABLE:
        raise Error(
            "blame() needs a model that gives the same finite result twice, and this one does not. "
            "If it draws random numbers, turn that off through its inputs."
        )
    count = len(hybrid.weights)
    alone = {name: harm({name: AFTER}, f"{name} ({at} of {count})") for at, name in enumerate(hybrid.weights, 1)}
    worst_first = sorted(alone, key=lambda module: -alone[module])
    tried = worst_first[:_MEASURED_AT_HIGHER] if higher else []
    finer = {module: harm({module: HIGHER}, f"{module} at a higher precision") for module in tried}
    mixtures = front(_choices(hybrid, alone, finer))
    curve = [Point(hybrid.nbytes(mix), harm(mix, "the curve"), each) for each, mix in _sampled(mixtures, alone)]
    ranking = [Share(module, alone[module], _saved(hybrid, [module], AFTER)) for module in worst_first]
    repairer = Repairer(surgery, before, runtime_options, mixtures, checks)
    count = sum(evidence.counts)
    return Blame(surgery, ranking, curve[0].kl, curve, evidence.measure, count, evidence.unit, after, repairer)


def _choices(
    hybrid: SwitchableGraph, alone: Mapping[str, float], finer: Mapping[str, float]
) -> Iterator[list[Mixture]]:
    """For each group of modules, its forms, with their bytes counted from those that the step leaves."""
    capped = {module: min(harm, _AS_GOOD_AS_INFINITE) for module, harm in alone.items()}
    ratio = float(np.median([min(finer[name], capped[name]) / capped[name] for name in finer if capped[name]] or [1]))
    for group in _tied(hybrid):
        # Naming a module also names those inside it.
        covered = [module for module in alone if any(is_inside(module, name) for name in group)]
        saved = _saved(hybrid, covered, AFTER)
        options = [
            Mixture(0, sum(capped[module] for module in group)),
            Mixture(max(saved, 0), 0, tuple((module, BEFORE) for module in group)),
        ]
        if finer:
            harm = sum(min(finer.get(module, ratio * capped[module]), capped[module]) for module in group)
            cost = max(saved - _saved(hybrid, covered, HIGHER), 0)
            options.append(Mixture(cost, harm, tuple((module, HIGHER) for module in group)))
        yield options


def _tied(hybrid: SwitchableGraph) -> list[list[str]]:
    """Modules that share a weight change together, or it would be stored twice."""
    groups: list[tuple[list[str], set[int]]] = []
    for module, forms in hybrid.weights.items():
        weights = {number for number, size in forms[BEFORE].items() if size > _SMALLEST_TIED_BYTES}
        joined = [group for group in groups if group[1] & weights]
        groups = [group for group in groups if group not in joined]
        names = [name for group in joined for name in group[0]]
        groups.append(([*names, module], weights.union(*(group[1] for group in joined))))
    return [modules for modules, _ in groups]


def _saved(hybrid: SwitchableGraph, modules: Sequence[str], form: int) -> int:
    old, new = ({n: size for m in modules for n, size in hybrid.weights[m][each].items()} for each in (BEFORE, form))
    return sum(old.values()) - sum(new.values())


def _sampled(mixtures: Sequence[Mixture], modules: Mapping[str, float]) -> Iterator[tuple[Mixture, dict[str, int]]]:
    """A few of them, each with the form that it gives every module."""
    whole = mixtures[0].harm
    for mixture in dict.fromkeys(next(each for each in mixtures if each.harm <= share * whole) for share in _SHARES):
        choice = dict.fromkeys(modules, AFTER)
        for form in (HIGHER, BEFORE):
            names = mixture.named(form)
            choice |= {module: form for module in modules if any(is_inside(module, name) for name in names)}
        yield mixture, choice
