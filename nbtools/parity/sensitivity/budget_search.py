"""Search for the mixed-precision model that meets a budget of error or of size.

Every module starts at the lowest precision. Its sensitivity is measured on some of the calibration data, and the
modules that gain the most for their bytes are raised first. The curve and the result come from held-out data.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nbtools.base import progress
from nbtools.base.display import Displayable, present
from nbtools.base.errors import Error
from nbtools.base.wording import format_bytes
from nbtools.bundle.bundle import Bundle
from nbtools.graph.weights import weight_bytes
from nbtools.parity.measurements import BUDGETS
from nbtools.parity.sensitivity.blame import Point, blame
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet, HeldOutCheck
from nbtools.parity.sensitivity.repair import AIM, Mixture, Repairer, UnmetBudgetError
from nbtools.runtime.runner import RuntimeOptions
from nbtools.surgery.definition import Surgery
from nbtools.surgery.perform import perform

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# `max_bytes` is about the weights. Where it can, the search leaves this much for the graph, so that the files fit too.
_ROOM_FOR_GRAPH = 0.01
# The held-out data also shaped the curve, so a result at the very edge of the budget may miss it on other data.
_MARGIN = 0.1
# About how much the error grows from one of the candidate surgeries to the next smaller one.
_ERROR_GROWTH = 1.3


@dataclass(frozen=True)
class Budget:
    """The largest error and the largest size that the user accepts. At least one is set."""

    max_kl: float | None
    max_bytes: float | None

    def fits(self, nbytes: int) -> bool:
        return self.max_bytes is None or nbytes <= self.max_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Search(Displayable):
    """How `s.quantize` chose its step: the curve of error against size, and the chosen point.

    Attributes:
        surgery: The chosen surgery.
        kl: Its error on the held-out data, in `measure`, against the model before it.
        nbytes: The size of its weights.
        nbytes_before: The size of the weights before it.
        curve: The `Point`s that were measured on the held-out data, from the smallest model on.
        max_kl: The budget of error, or `None`.
        max_bytes: The budget of size, or `None`.
        measure: The metric of every `kl` here: "KL", or the task's own, such as "1 - cosine".
        checked_on: What the held-out data was, in words.
    """

    surgery: Surgery
    kl: float
    nbytes: int
    nbytes_before: int
    curve: list[Point]
    max_kl: float | None
    max_bytes: float | None
    measure: str
    checked_on: str

    def plot(self) -> Figure:
        """Plot the curve of error against size, with the budget and the chosen point.

        Returns:
            A matplotlib figure.
        """
        figure: Figure = present("figure", self)
        return figure

    def summarize(self) -> str:
        """State the result beside its budget."""
        share = self.nbytes / max(self.nbytes_before, 1)
        size = f"The weights take {format_bytes(self.nbytes)}, {share:.0%} of {format_bytes(self.nbytes_before)}"
        if self.max_bytes is not None:
            size += f", within the budget of {format_bytes(self.max_bytes)}"
        error = f"On {self.checked_on}, the {self.measure} from the model before is {self.kl:.2g}"
        if self.max_kl is not None:
            error += f", within the budget of {self.max_kl:g}"
        elif not self.kl <= BUDGETS[self.measure]:
            error += f", which is past parity's default budget of {BUDGETS[self.measure]:g}"
        return f"{size}. {error}."


@dataclass(frozen=True, eq=False)
class BudgetSearch:
    """Finds the best mixture for one model and budget.

    Attributes:
        before: The graphs to quantize.
        single_file: The graph around them that holds the whole search, if there is one. Its constants count too.
        build_ranking_set: Builds the inputs on which the modules' sensitivity is measured.
        held_out: Measures a candidate on inputs that neither the calibration nor the ranking saw.
        checked_on: Those inputs, in words.
    """

    before: Bundle
    single_file: Bundle | None
    runtime_options: RuntimeOptions
    budget: Budget
    build_ranking_set: Callable[[], EvaluationSet]
    held_out: HeldOutCheck
    checked_on: str

    def run(self, candidates: Sequence[Surgery], gentlest: Surgery | None) -> Search:
        """`candidates` treat all modules alike, and each is smaller than the one before. `gentlest` ends the curve."""
        surgery, *smaller = candidates
        outcome = perform(surgery, self.before)
        if not outcome.matched:
            reason = Counter(skip.reason for skip in outcome.skipped).most_common(1)[0][0]
            raise Error(f"No layer of this model can be quantized. For most, {reason}. If a step did that, undo it.")
        after = outcome.bundle
        if self.budget.max_kl is None or not (point := self._measure(after)).kl <= AIM * self.budget.max_kl:
            return self._mix_precisions(surgery, after)
        # No module has to be spared, so the only gain that is left lies in a coarser format.
        curve = [point, *([self._measure(perform(gentlest, self.before).bundle)] if gentlest else [])]
        for candidate in smaller:
            if _ERROR_GROWTH * point.kl > AIM * self.budget.max_kl:
                break
            curve.append(self._measure(perform(candidate, self.before).bundle))
            if curve[-1].kl <= AIM * self.budget.max_kl and curve[-1].nbytes < point.nbytes:
                surgery, point = candidate, curve[-1]
        return self._conclude(surgery, point, curve)

    def _mix_precisions(self, surgery: Surgery, after: Bundle) -> Search:
        ranking_set, check = self.build_ranking_set(), self.held_out
        ranked = blame(surgery, self.before, after, self.runtime_options, ranking_set, lambda _: check, check)
        if self.budget.max_kl is None:
            chosen, bundle = self._fill_size_budget(ranked.repairer, weight_bytes(after))
            return self._conclude(chosen, self._measure(bundle), ranked.curve)
        try:
            repair = ranked.repairer.repair(ranked.predicted_and_measured, self.budget.max_kl, None, _MARGIN)
        except UnmetBudgetError as error:
            raise Error(f"{error.args[0]} Raise max_kl. The session is unchanged.") from error
        chosen = repair.with_parameters()
        return self._conclude(chosen, Point(repair.nbytes, repair.kl, Mixture()), ranked.curve)

    def _fill_size_budget(self, repairer: Repairer, smallest: int) -> tuple[Surgery, Bundle]:
        """Take the most accurate mixture that fits. A mixture's size is a prediction, so the result is counted too."""
        assert self.budget.max_bytes is not None
        limit = (1 - _ROOM_FOR_GRAPH) * self.budget.max_bytes
        room = limit - smallest
        while True:
            mixture = repairer.find_most_accurate(room)
            surgery = repairer.build_surgery(mixture)
            bundle = perform(surgery, self.before).bundle
            if (excess := self._count_bytes(surgery, weight_bytes(bundle)) - limit) <= 0 or not mixture.nbytes:
                return surgery, bundle
            room = mixture.nbytes - excess

    def _count_bytes(self, surgery: Surgery, inner_bytes: int) -> int:
        return inner_bytes if self.single_file is None else weight_bytes(perform(surgery, self.single_file).bundle)

    def _measure(self, bundle: Bundle) -> Point:
        with progress.combine_progress("checking on the held-out data"):
            return Point(weight_bytes(bundle), self.held_out.measure_bundle(bundle), Mixture())

    def _conclude(self, surgery: Surgery, chosen: Point, curve: Sequence[Point]) -> Search:
        budget, measure = self.budget, self.held_out.measure
        around = self._count_bytes(surgery, chosen.nbytes) - chosen.nbytes
        chosen, *curve = (replace(each, nbytes=each.nbytes + around) for each in (chosen, *curve))
        if not budget.fits(chosen.nbytes):
            raise Error(
                f"The two budgets cannot both be met: a {measure} within {budget.max_kl:g} takes "
                f"{format_bytes(chosen.nbytes)}. Raise max_kl or max_bytes, or give only one. The session is unchanged."
            )
        points = sorted({each.nbytes: each for each in (*curve, chosen)}.values(), key=lambda each: each.nbytes)
        sizes = chosen.nbytes, weight_bytes(self.single_file or self.before)
        return Search(surgery, chosen.kl, *sizes, points, budget.max_kl, budget.max_bytes, measure, self.checked_on)
