"""The metrics of an evaluation, and their confidence intervals.

Each metric is a function of a ratio of two sums, such as word errors over words. The tokens of one text are not
independent of each other, so it is the examples that are resampled, and both sides get the same ones.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nbtools.base.imports import preload

CONFIDENCE = 0.95
MIN_EXAMPLES = 5
"""Resampling fewer than these says nothing."""

# Even if they all lean the same way, a sign test needs six differences to rule out chance.
_MIN_DIFFERING = 6
_ROUNDING = 1e-5
_RESAMPLES = 2000
# Sums over groups of examples have the same distribution, and bound the time for a large set.
_MAX_GROUPS = 2000

Interval = tuple[float, float]
Outcome = Literal["same", "better", "worse", "within noise", "too few"]


class Metric(NamedTuple):
    """How a metric is computed from its ratio, and shown."""

    title: str
    is_higher_better: bool
    is_share: bool = False
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray


METRICS = {
    "accuracy": Metric("accuracy", True, is_share=True),
    "perplexity": Metric("perplexity", False, transform=np.exp),
    "wer": Metric("word error rate", False, is_share=True),
    "cer": Metric("character error rate", False, is_share=True),
    "rmse": Metric("RMS error", False, transform=np.sqrt),
    "iou": Metric("IoU", True),
    "kl": Metric("KL divergence", False),
    "agreement": Metric("agreement", True, is_share=True),
    "cosine": Metric("cosine", True),
    "neighbour_overlap": Metric("neighbour overlap", True, is_share=True),
    "relative_error": Metric("relative error", False, is_share=True, transform=np.sqrt),
}
"""By their keys in `Evaluation.metrics`, the most telling first."""


@dataclass(frozen=True)
class Estimate:
    """One metric on both sides. An interval is `None` if there are too few examples, or a result is not finite.

    A metric that compares the graphs with the reference, such as the KL, has no `outcome`, and the reference has the
    best possible value.
    """

    metric: Metric
    value: float
    interval: Interval | None
    reference_value: float
    reference_interval: Interval | None = None
    difference_interval: Interval | None = None
    outcome: Outcome | None = None

    @property
    def difference(self) -> float:
        return self.value - self.reference_value


def estimate_metric(metric: Metric, actual: np.ndarray, expected: np.ndarray | None, counts: np.ndarray) -> Estimate:
    """Estimate `metric` from each example's sum on the two sides, and the `counts` that those are sums over."""
    value, interval = _estimate_side(metric, actual, counts)
    if expected is None:
        return Estimate(metric, value, interval, float(metric.is_higher_better))
    reference, reference_interval = _estimate_side(metric, expected, counts)
    if _is_binary(metric, counts, actual, expected):
        paired: Interval | None = _compute_paired_proportion_interval(actual, expected)
    else:
        paired = _bootstrap(
            lambda ours, theirs, total: metric.transform(ours / total) - metric.transform(theirs / total),
            actual,
            expected,
            counts,
        )
    outcome = _judge_difference(metric, value, reference, paired, int((actual != expected).sum()))
    paired = None if outcome == "too few" else paired
    return Estimate(metric, value, interval, reference, reference_interval, paired, outcome)


def _judge_difference(
    metric: Metric, value: float, reference: float, paired: Interval | None, differing: int
) -> Outcome:
    if np.isclose(value, reference, rtol=_ROUNDING, atol=0):
        return "same"
    if np.isfinite(value - reference):
        if paired is None:
            return "too few"
        if paired[0] <= 0 <= paired[1]:
            return "within noise"
        if differing < _MIN_DIFFERING:
            return "too few"
    return "better" if (value > reference) == metric.is_higher_better else "worse"


def _estimate_side(metric: Metric, sums: np.ndarray, counts: np.ndarray) -> tuple[float, Interval | None]:
    with np.errstate(over="ignore"):
        value = float(metric.transform(sums.sum() / counts.sum()))
    if not _is_binary(metric, counts, sums):
        return value, _bootstrap(lambda part, total: metric.transform(part / total), sums, counts)
    preload("scipy.stats")
    from scipy import stats

    # Resampling would give 20 right answers out of 20 an interval of no width.
    low, high = stats.binomtest(int(sums.sum()), len(sums)).proportion_ci(CONFIDENCE, "wilson")
    return value, (float(low), float(high))


def _is_binary(metric: Metric, counts: np.ndarray, *sides: np.ndarray) -> bool:
    """Whether each example is simply right or wrong."""
    is_proportion = metric.is_share and metric.is_higher_better
    return bool(is_proportion and (counts == 1).all() and np.isin(sides, (0, 1)).all())


def _compute_paired_proportion_interval(actual: np.ndarray, expected: np.ndarray) -> Interval:
    """Bonett and Price's interval (2012), which also holds when few answers differ. SciPy has none for pairs."""
    from scipy import stats

    count = len(actual) + 2
    gained, lost = ((actual > expected).sum() + 1) / count, ((actual < expected).sum() + 1) / count
    margin = stats.norm.ppf((1 + CONFIDENCE) / 2) * np.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return float(max(-1, gained - lost - margin)), float(min(1, gained - lost + margin))


def _bootstrap(statistic: Callable[..., np.ndarray], *columns: np.ndarray) -> Interval | None:
    """Return the percentile interval of `statistic`, which takes the sum of each column."""
    if len(columns[0]) < MIN_EXAMPLES or not np.isfinite(columns).all():
        return None
    preload("scipy.stats")
    from scipy import stats

    groups = [np.bincount(np.arange(len(column)) % _MAX_GROUPS, column) for column in columns]
    count = len(groups[0])
    # The plain percentile interval is too narrow for few examples. This is Hesterberg's expanded one (2015).
    width = np.sqrt(count / (count - 1)) * stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)

    def compute(*resampled: np.ndarray, axis: int) -> np.ndarray:
        return statistic(*(each.sum(axis) for each in resampled))

    options = {"n_resamples": _RESAMPLES, "batch": 200, "confidence_level": 2 * stats.norm.cdf(width) - 1}
    with np.errstate(all="ignore"), warnings.catch_warnings():
        # A resample may hold no words at all. The interval is then left out.
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)
        result = stats.bootstrap(groups, compute, paired=True, method="percentile", rng=0, **options)
    low, high = map(float, result.confidence_interval)
    return (low, high) if np.isfinite([low, high]).all() else None
