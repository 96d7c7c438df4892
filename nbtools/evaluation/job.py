"""What an evaluation is asked to do, and the figures that it collects on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.data.datasets import ClassNames
from nbtools.evaluation.estimates import METRICS, Estimate, estimate_metric
from nbtools.evaluation.result import ChangedExample
from nbtools.runtime.engine import Engine


@dataclass(frozen=True)
class EvaluatedModel:
    """The graphs or their reference. It has either an engine or a PyTorch model."""

    name: str
    engine: Engine | None = None
    single_file: Engine | None = None
    """The graph that holds the whole search, where `engine` runs those inside it."""
    model: Any = None


@dataclass
class Job:
    """One call of `evaluate`: its checked arguments, and a few numbers for each example that has run."""

    bundle: Bundle
    examples: Sequence[Any]
    kind: str | None
    """Which of the kinds that the model takes the examples are."""
    labels: list[Any] | None
    has_file_labels: bool
    batch_size: int
    keywords: Mapping[str, Any]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    changes: dict[int, ChangedExample] = field(default_factory=dict)
    _sums: dict[str, list[tuple[float, float | None, float]]] = field(default_factory=lambda: defaultdict(list))

    def take_labels(self, kind: Literal["classes", "texts"]) -> list[Any] | None:
        """Return the labels for a metric that reads them as `kind`."""
        if kind == "texts" and isinstance(self.labels, ClassNames):
            self.warn("The data's classes are no texts to compare with, and were not used. Put those under 'label'.")
            self.labels = None
        return self.labels

    def refuse_labels(self, reason: str) -> None:
        """Refuse labels that the user passed. Those that came with a file are left out with a note."""
        if self.labels is not None and not self.has_file_labels:
            raise Error(f"This model has no use for labels: {reason}. Leave labels out.")
        if self.labels is not None:
            self.warn(f"The data's labels were not used: {reason}.")
        self.labels = None

    def refuse_batches(self, reason: str) -> None:
        if self.batch_size > 1:
            raise Error(f"{reason} Leave batch_size out.")

    def refuse_keywords(self) -> None:
        if self.keywords:
            raise Error(f"evaluate() takes no {next(iter(self.keywords))!r} for this model. Leave it out.")

    def warn(self, note: str) -> None:
        self.notes.append(note)
        self.warnings.append(note)

    def record(self, metric: str, actual: float, expected: float | None = None, *, count: float = 1) -> None:
        """Record one example's sum over `count` predictions. A comparison of the two sides has no `expected`."""
        self._sums[metric].append((actual, expected, count))

    def record_change(self, index: int, expected: str, actual: str, severity: float, label: str = "") -> None:
        """Record that an example's answer changed. Of a long text's windows, the worst is kept."""
        if index not in self.changes or severity > self.changes[index].severity:
            self.changes[index] = ChangedExample(index, self.examples[index], expected, actual, label, severity)

    def estimate_metrics(self) -> dict[str, Estimate]:
        estimates = {}
        for name in (name for name in METRICS if name in self._sums):
            actual, expected, counts = np.array(self._sums[name], np.float64).T
            if counts.sum():
                is_paired = self._sums[name][0][1] is not None
                estimates[name] = estimate_metric(METRICS[name], actual, expected if is_paired else None, counts)
        return estimates
