"""Measurements and the verdict on them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from nbtools.base.display import Displayable, present
from nbtools.parity.measurements import Exhibit, OutputGap, Trace
from nbtools.parity.trial import Trial

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Finding = Literal["rounding", "near tie", "within budget", "damaged", "different search", "broken"]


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
    trial: Trial | None = None

    @property
    def ok(self) -> bool:
        return self.finding in ("rounding", "near tie", "within budget")

    def __bool__(self) -> bool:
        """So that `assert s.parity()` can fail."""
        return self.ok

    @property
    def max_error(self) -> float:
        """The largest absolute difference in any logit or output."""
        return max([float(trace.errors.max()) for trace in self.traces] + [gap.error for gap in self.outputs])

    @property
    def kl(self) -> float | None:
        """The mean KL divergence per position, in nats; `None` for a graph with no logits."""
        return float(np.concatenate([trace.kl for trace in self.traces]).mean()) if self.traces else None

    @property
    def telling_row(self) -> int:
        """The sequence that says the most: one whose text parts, or else the one with the largest error."""
        ranks = [(trace.divergence is not None, trace.errors.max() / (trace.allowed or 1)) for trace in self.traces]
        return ranks.index(max(ranks))

    def plot(self, row: int | None = None) -> Figure:
        """Error and KL per token with the two texts aligned, for sequence `row` or the most telling one."""
        figure: Figure = present("figure", self, row)
        return figure
