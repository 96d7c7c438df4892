"""Sensitivity analysis of a lossy step: the error that it causes in each module, and the bytes that it saves there."""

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
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet, HeldOutCheck
from nbtools.parity.sensitivity.repair import (
    AFTER,
    BEFORE,
    HIGHER,
    Mixture,
    Repair,
    Repairer,
    find_pareto_front,
    raise_precision,
)
from nbtools.parity.sensitivity.switchable_graph import SwitchableGraph
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.definition import Surgery
from nbtools.surgery.perform import perform
from nbtools.surgery.quantization.quantize_dynamic import pin_sensitive_layers
from nbtools.surgery.quantization.reuse import reusing_results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The higher precision is measured in this many of the worst modules, and assumed to help as much in the others.
_MEASURED_AT_HIGHER = 6
# The curve has a point near each of these fractions of the whole step's error.
_CURVE_FRACTIONS = (1, 0.7, 0.5, 0.3, 0.15, 0.07, 0.03, 0.015, 0.005, 0.001, 0)
# An infinite error is capped, so that errors can be added and compared.
_ERROR_CAP = 1e3
_MAX_REPEAT_ERROR = 1e-6
_SMALLEST_TIED_BYTES = 1024


@dataclass(frozen=True)
class Share:
    """One module's sensitivity to a lossy step.

    Attributes:
        module: The module's path, or a node's name in a file that records no modules.
        kl: The error when the step changes this module alone, in the blame's `measure`.
        nbytes: The bytes that the step saves here. Modules that share a weight each count it.
    """

    module: str
    kl: float
    nbytes: int


@dataclass(frozen=True)
class Point:
    """A mixed-precision model on the Pareto front of size against error.

    Attributes:
        nbytes: The size of its weights.
        kl: Its measured error against the model before the step, in the blame's `measure`.
        mixture: The modules that it excludes from the step, or keeps at a higher precision.
    """

    nbytes: int
    kl: float
    mixture: Mixture


@dataclass(frozen=True, eq=False, repr=False)
class Blame(Displayable):
    """Which modules are sensitive to a lossy step, and what it costs to spare them.

    Attributes:
        surgery: The step's surgery.
        ranking: A `Share` for each module that the step changed, worst first.
        kl: The error of the whole step, against the model before it.
        curve: `Point`s on the Pareto front, from the step as it is to the model before it.
        measure: The metric of every `kl` here: "KL", or the task's own, such as "1 - cosine".
        count: How many of `unit` the errors were measured on.
        unit: What was counted, such as "position" or "sample".
    """

    surgery: Surgery
    ranking: list[Share]
    kl: float
    curve: list[Point]
    measure: str
    count: int
    unit: str
    _after: Bundle
    repairer: Repairer

    def plot(self) -> Figure:
        """Plot the ranking, and the curve of error against bytes.

        Returns:
            A matplotlib figure.
        """
        figure: Figure = present("figure", self)
        return figure

    def view(self, module: str | None = None) -> View:
        """Show a module after the step in Netron.

        Args:
            module: The module's path. By default the most sensitive one.

        Returns:
            A `View`, which a notebook displays.
        """
        module = self.ranking[0].module if module is None else module
        if not isinstance(module, str):
            raise Error(f"view() takes the path of a module, such as {self.ranking[0].module!r}, not {module!r}.")
        nodes = [node for model in self._after.values() for node in model.graph.all_nodes()]
        is_ranked = any(share.module == module for share in self.ranking)
        if not is_ranked or any(is_inside(module_of(node), module) for node in nodes):
            return View(self._after, module)
        # A file that records no modules is ranked by node, and the step may have given that node another name.
        return View(self._after, node=self.repairer.find_node_output(module))

    def repair(self, max_kl: float = 0.02, *, held_out: Any = None) -> Repair:
        """Find the cheapest exclusions or higher precisions that keep the step's error within a budget.

        Args:
            max_kl: The budget, in this blame's `measure`.
            held_out: Inputs on which to check the result, in any form that `blame` takes. By default, inputs that the
                ranking did not see.

        Returns:
            The same surgery with those parameters, to apply in place of the step.

        Raises:
            Error: If only undoing the step would meet the budget, or the surgery has no `exclude` parameter.
        """
        with progress.task("Repairing"), reusing_results():
            return self.repairer.repair(self.predicted_and_measured, validate_max_kl(max_kl), held_out)

    @property
    def predicted_and_measured(self) -> list[tuple[float, float]]:
        """The error of each point of the curve: the sum of its modules' errors, and what was measured."""
        return [(point.mixture.error, point.kl) for point in self.curve]


def blame(
    surgery: Surgery,
    before: Bundle,
    after: Bundle,
    runtime_options: RuntimeOptions,
    evaluation_set: EvaluationSet,
    build_held_out: Callable[[Any], HeldOutCheck],
    curve_check: HeldOutCheck | None = None,
) -> Blame:
    """Measure each module's sensitivity on `evaluation_set`.

    `build_held_out` builds the check of a repair. With `curve_check`, the curve is measured by that.
    """
    pinned = pin_sensitive_layers(surgery, before)
    higher = raise_precision(pinned)
    switchable = SwitchableGraph(
        [before, after, *([perform(higher, before).bundle] if higher else [])], runtime_options
    )
    if not switchable.weights:
        raise Error(f"{surgery.name} changed no module, so there is nothing to blame. See step.skipped for why.")
    baseline = evaluation_set.run(switchable.engine({}))

    def measure(choice: Mapping[str, int], activity: str) -> float:
        with progress.combine_progress(activity):
            return evaluation_set.measure_error(baseline, switchable.engine(choice))

    if not measure({}, "the model before the step") <= _MAX_REPEAT_ERROR:
        raise Error(
            "blame() needs a model that gives the same finite result twice, and this one does not. "
            "If it draws random numbers, turn that off through its inputs."
        )
    count = len(switchable.weights)
    errors = {
        name: measure({name: AFTER}, f"{name} ({at} of {count})") for at, name in enumerate(switchable.weights, 1)
    }
    worst_first = sorted(errors, key=lambda module: -errors[module])
    tried = worst_first[:_MEASURED_AT_HIGHER] if higher else []
    higher_errors = {module: measure({module: HIGHER}, f"{module} at a higher precision") for module in tried}
    mixtures = find_pareto_front(list(_list_options(switchable, errors, higher_errors)))

    def measure_point(choice: Mapping[str, int]) -> float:
        if curve_check is None:
            return measure(choice, "the curve")
        with progress.combine_progress("the curve, on the held-out data"):
            return curve_check.measure_engine(switchable.engine(choice))

    curve = [
        Point(switchable.nbytes(choice), measure_point(choice), each)
        for each, choice in _sample_front(mixtures, errors)
    ]
    ranking = [Share(module, errors[module], _count_saved_bytes(switchable, [module], AFTER)) for module in worst_first]
    repairer = Repairer(pinned, before, mixtures, build_held_out)
    count = sum(evaluation_set.counts)
    return Blame(
        surgery, ranking, curve[0].kl, curve, evaluation_set.measure, count, evaluation_set.unit, after, repairer
    )


def _list_options(
    switchable: SwitchableGraph, errors: Mapping[str, float], higher_errors: Mapping[str, float]
) -> Iterator[list[Mixture]]:
    """Yield the options for each group of tied modules, each with its error and its extra bytes over the step."""
    capped = {module: min(error, _ERROR_CAP) for module, error in errors.items()}
    # How much of the error is left at the higher precision, for the modules where that was not measured.
    ratios = [min(error / capped[name], 1) for name, error in higher_errors.items() if capped[name]]
    ratio = float(np.median(ratios or [1]))
    for group in _group_tied_modules(switchable):
        # Naming a module also names those inside it.
        covered = [module for module in errors if any(is_inside(module, name) for name in group)]
        saved = _count_saved_bytes(switchable, covered, AFTER)
        options = [
            Mixture(0, sum(capped[module] for module in group)),
            Mixture(max(saved, 0), 0, tuple((module, BEFORE) for module in group)),
        ]
        if higher_errors:
            error = sum(min(higher_errors.get(module, ratio * capped[module]), capped[module]) for module in group)
            cost = max(saved - _count_saved_bytes(switchable, covered, HIGHER), 0)
            options.append(Mixture(cost, error, tuple((module, HIGHER) for module in group)))
        yield options


def _group_tied_modules(switchable: SwitchableGraph) -> list[list[str]]:
    """Group the modules that share a weight. They have to change together, or it would be stored twice."""
    groups: list[tuple[list[str], set[int]]] = []
    for module, forms in switchable.weights.items():
        weights = {number for number, size in forms[BEFORE].items() if size > _SMALLEST_TIED_BYTES}
        joined = [group for group in groups if group[1] & weights]
        groups = [group for group in groups if group not in joined]
        names = [name for group in joined for name in group[0]]
        groups.append(([*names, module], weights.union(*(group[1] for group in joined))))
    return [modules for modules, _ in groups]


def _count_saved_bytes(switchable: SwitchableGraph, modules: Sequence[str], form: int) -> int:
    """Count the bytes that `modules` save in `form`, against the model before the step."""
    old, new = (
        {number: size for module in modules for number, size in switchable.weights[module][each].items()}
        for each in (BEFORE, form)
    )
    return sum(old.values()) - sum(new.values())


def _sample_front(
    mixtures: Sequence[Mixture], modules: Mapping[str, float]
) -> Iterator[tuple[Mixture, dict[str, int]]]:
    """Pick the mixtures for the curve, each with the form that it gives every module."""
    whole = mixtures[0].error
    picked = (next(each for each in mixtures if each.error <= fraction * whole) for fraction in _CURVE_FRACTIONS)
    for mixture in dict.fromkeys(picked):
        choice = dict.fromkeys(modules, AFTER)
        for form in (HIGHER, BEFORE):
            names = mixture.named(form)
            choice |= {module: form for module in modules if any(is_inside(module, name) for name in names)}
        yield mixture, choice
