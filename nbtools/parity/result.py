"""Measurements and the verdict on them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from nbtools.base.arguments import to_python
from nbtools.base.display import Displayable, present
from nbtools.base.errors import Error
from nbtools.parity.case import ParityCase
from nbtools.parity.locate.location import Location
from nbtools.parity.measurements import KL, CaseResult, Exhibit, OutputGap, Trace
from nbtools.runtime.engine import Engine

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Finding = Literal["rounding", "near tie", "within budget", "damaged", "different search", "broken", "incomplete"]


@dataclass(frozen=True, eq=False, repr=False)
class Parity(Displayable):
    finding: Finding
    verdict: str
    traces: tuple[Trace, ...] = ()
    """For a model that generates: one for each sequence."""
    outputs: tuple[OutputGap, ...] = ()
    """For any other graph: one for each output."""
    exhibit: Exhibit | None = None
    """Both sides' results in the task's own terms."""
    cases: tuple[CaseResult, ...] = ()
    """The test cases that were run beside the samples, up to the first that failed."""
    test_case: ParityCase | None = None
    """What `locate` runs again: the test case that failed, or else the samples."""
    engine: Engine | None = None
    """The graphs that were judged. It is never loaded, so it costs no memory."""

    @property
    def ok(self) -> bool:
        return self.finding in ("rounding", "near tie", "within budget")

    def __bool__(self) -> bool:
        """So that `assert s.parity()` can fail."""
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
        return float(np.concatenate([trace.kl for trace in self.traces]).mean()) if self.traces else None

    @property
    def telling_row(self) -> int:
        """The sequence that says the most: one whose text parts, or else the one with the largest error."""
        ranks = [(trace.divergence is not None, trace.errors.max() / (trace.allowed or 1)) for trace in self.traces]
        return ranks.index(max(ranks))

    def locate(self) -> Location | None:
        """The first module whose output departs from PyTorch's, on the same inputs; `None` if none does."""
        if self.test_case is None or self.engine is None or self.test_case.model is None:
            raise Error(
                "locate() compares modules with PyTorch's, and this comparison had no PyTorch model. "
                "Use first_broken_step() to find the step, and its blame() to rank the modules."
            )
        from nbtools.parity.locate.search import locate

        is_right = all(trace.errors.max() <= trace.allowed for trace in self.traces)
        is_right &= all(gap.error <= gap.allowed for gap in self.outputs)
        is_right &= not any(case.has_failed for case in self.cases)
        return locate(self.test_case, self.engine, is_wrong=not is_right)

    def plot(self, row: int | None = None) -> Figure:
        """Error and KL per token with the two texts aligned, for sequence `row` or the most telling one."""
        figure: Figure = present("figure", self, to_python(row))
        return figure
