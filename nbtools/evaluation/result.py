"""The result of `s.evaluate`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from nbtools.base.display import Displayable, present
from nbtools.evaluation.estimates import Estimate, Interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True, eq=False)
class ChangedExample:
    """An example whose answer changed.

    Attributes:
        index: Its place in the data, counted from 0.
        input: The example as it was given, or its path.
        expected: The reference's answer.
        actual: The graphs' answer.
        label: The right answer, or "" without labels.
        severity: How far the two sides are apart, by which a display orders the examples.
    """

    index: int
    input: Any
    expected: str
    actual: str
    label: str = ""
    severity: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Displayable):
    """How the graphs and their reference do on the user's data.

    Attributes:
        metrics: The graphs' figures, under keys such as "accuracy", "perplexity", "kl" and "wer".
        reference_metrics: The reference's, under the same keys.
        intervals: The 95% confidence interval of each of `metrics`, or `None` if there is too little data.
        difference_intervals: Likewise of the graphs' figure minus the reference's, where each side has its own.
        changed: The indices of the examples whose answer changed.
        changes: Those examples, each with its `.index`, its `.input`, and the `.expected` and `.actual` answers.
        latency: The seconds for one run of the graphs, under "p50", "p90" and "p99".
        reference_latency: The reference's.
        size: The bytes of the graphs' weights.
        reference_size: The reference's.
        notes: What was cut, left out or assumed. They quote none of the data.
    """

    estimates: Mapping[str, Estimate]
    count: int
    changes: tuple[ChangedExample, ...]
    answer: str
    """What has to differ for an example to count as changed, such as "top label"."""
    reference_name: str
    latency: dict[str, float]
    reference_latency: dict[str, float]
    latency_unit: str
    size: int
    reference_size: int
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    """Those of the notes without which the figures would mislead."""
    get_bundle: Callable[[], object]
    """A weak reference to the state that was evaluated."""
    shows_data: bool = True

    @property
    def metrics(self) -> dict[str, float]:
        return {name: each.value for name, each in self.estimates.items()}

    @property
    def reference_metrics(self) -> dict[str, float]:
        return {name: each.reference_value for name, each in self.estimates.items()}

    @property
    def intervals(self) -> dict[str, Interval | None]:
        return {name: each.interval for name, each in self.estimates.items()}

    @property
    def difference_intervals(self) -> dict[str, Interval | None]:
        return {name: each.difference_interval for name, each in self.estimates.items() if each.outcome}

    @property
    def changed(self) -> list[int]:
        return [each.index for each in self.changes]

    def remove_data(self) -> Evaluation:
        """Return a copy that holds figures and indices only, and may therefore go into a report."""
        changes = tuple(ChangedExample(each.index, None, "", "") for each in self.changes)
        return replace(self, changes=changes, shows_data=False)

    def plot(self) -> Figure:
        """Plot each metric with its confidence interval, the difference from the reference, and the latency.

        Returns:
            A matplotlib figure.
        """
        figure: Figure = present("figure", self)
        return figure
