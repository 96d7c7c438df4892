"""The result of a parity check: the verdict, and the measurements behind it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from nbtools.base.arguments import to_python
from nbtools.base.display import Displayable, present
from nbtools.base.errors import Error
from nbtools.graph.view import View
from nbtools.parity.case import ParityCase
from nbtools.parity.locate.location import Location
from nbtools.parity.locate.nodes import locate_between
from nbtools.parity.measurements import KL, CaseResult, Exhibit, OutputGap, PassageScores, Trace
from nbtools.runtime.engine import Engine

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Finding = Literal["rounding", "near tie", "within budget", "damaged", "different search", "broken", "incomplete"]


@dataclass(frozen=True, eq=False, repr=False)
class Parity(Displayable):
    """How the graphs compare with their reference. It is falsy unless `ok`.

    Attributes:
        ok: Whether the graphs pass.
        finding: "rounding", "near tie" or "within budget" for a pass, and otherwise "broken", "damaged", "different
            search" or "incomplete".
        verdict: The finding in words, with its figures and the cause of a failure.
        max_error: The largest absolute difference, on the samples or on a failed test case.
        kl: The mean KL divergence per position, in nats, or `None` for a graph with no logits.
        cases: The test cases that were run beside the samples, up to the first that failed.
        exhibit: For a model that does not generate text, both sides' results in the task's own terms.
        traces: For a model that generates text, the measurements of each sequence.
        passages: For a lossy model that generates text, the measurements of the built-in passages.
        budget: The error that a lossy graph may have, or `None` if the graph has to be exact.
        outputs: For any other model, the measurements of each output.
        test_case: What `locate` runs again: the test case that failed, or else the samples.
        engine: The graphs that were compared. It is never loaded, so it costs no memory.
        baseline: For a plain file, the graph that it was compared with, which the verdict calls `baseline_name`.
        show: For a plain file, opens a view with the numbers of `test_case`.
    """

    finding: Finding
    verdict: str
    traces: tuple[Trace, ...] = ()
    outputs: tuple[OutputGap, ...] = ()
    exhibit: Exhibit | None = None
    cases: tuple[CaseResult, ...] = ()
    test_case: ParityCase | None = None
    engine: Engine | None = None
    baseline: Engine | None = None
    baseline_name: str = ""
    show: Callable[..., View] | None = None
    passages: tuple[PassageScores, ...] = ()
    budget: float | None = None

    @property
    def ok(self) -> bool:
        """Whether the graphs pass."""
        return self.finding in ("rounding", "near tie", "within budget")

    def __bool__(self) -> bool:
        """Follow `ok`, so that `assert s.parity()` can fail."""
        return self.ok

    @property
    def max_error(self) -> float:
        """The largest absolute difference in any logit or output."""
        on_samples = [float(trace.errors.max()) for trace in self.traces] + [gap.error for gap in self.outputs]
        return max(on_samples + [case.error for case in self.cases if case.has_failed])

    @property
    def kl(self) -> float | None:
        """The mean KL divergence per position, in nats; `None` for a graph with no logits."""
        if self.exhibit and self.exhibit.measure == KL:
            return self.exhibit.harm
        if measured := [gap.kl for gap in self.outputs if gap.kl is not None]:
            return max(measured)
        scored: list[Trace | PassageScores] = [*self.traces, *self.passages]
        return float(np.concatenate([each.kl for each in scored]).mean()) if scored else None

    @property
    def telling_row(self) -> int:
        """The index of the worst sequence: one whose text diverges, or else the one with the largest error."""
        ranks = [(trace.divergence is not None, trace.errors.max() / (trace.allowed or 1)) for trace in self.traces]
        return ranks.index(max(ranks))

    def locate(self) -> Location | None:
        """Run the same inputs again, and find the first module that differs from PyTorch's.

        Against another graph, find the first node that departs, or else the first that gives a NaN or an infinity.

        Returns:
            The module, the node, its source line and the error at each depth, or `None` if nothing differs.
        """
        if self.test_case is not None and self.engine is not None and self.baseline is not None:
            baseline = None if self.finding == "rounding" else self.baseline
            found = locate_between(self.test_case, self.engine, baseline, self.baseline_name, self.budget is not None)
            return found and replace(found, show=self.show)
        if self.test_case is None or self.engine is None or self.test_case.model is None:
            raise Error(
                "This comparison cannot be run again value by value. Use step.locate() on a step of the history."
            )
        from nbtools.parity.locate.search import locate

        is_right = all(trace.errors.max() <= trace.allowed for trace in self.traces)
        is_right &= all(gap.error <= gap.allowed for gap in self.outputs)
        is_right &= not any(case.has_failed for case in self.cases)
        return locate(self.test_case, self.engine, is_wrong=not is_right)

    def plot(self, row: int | None = None) -> Figure:
        """Plot the error and KL per token with both texts aligned, or the task's results side by side.

        Args:
            row: The index of the sequence to show, for a model that generates text. By default the worst one.

        Returns:
            A matplotlib figure.
        """
        figure: Figure = present("figure", self, to_python(row))
        return figure
