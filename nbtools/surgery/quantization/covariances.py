"""The covariance of each layer's input on calibration data, measured on the graphs a few layers at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.memory import check_memory
from nbtools.bundle.bundle import Bundle
from nbtools.graph.weights import weight_bytes
from nbtools.runtime.calibration import CalibrationSet
from nbtools.runtime.engine import low_memory_options
from nbtools.runtime.probe import ProbingEngine

Operands = frozenset[tuple[str, str]]
"""The values that are multiplied by one weight, each as the name of its graph and its own."""

# All covariances together are about as large as the model. A fixed share keeps the passes few at any depth.
_SHARE_OF_WEIGHTS = 0.25
_MIN_BYTES_AT_ONCE = 512_000_000
# The factorization holds about this many float64 copies of one covariance.
_FACTORIZATION_COPIES = 4
_ROWS_AT_ONCE = 256
_MAX_NORM_RATIO = 3


class Covariance:
    """The sum of `x.T @ x` over a layer's inputs.

    Attributes:
        rows: How many input vectors it has seen.
    """

    def __init__(self, size: int) -> None:
        self.rows = 0
        self._sum = np.zeros((size, size), np.float32)
        self._waiting: list[np.ndarray] = []
        self._summed_rows = 0

    def add(self, activations: np.ndarray) -> None:
        # A copy, since the array may be an input that its owner fills anew for the next run.
        self._waiting.append(np.array(activations, np.float32).reshape(-1, len(self._sum)))
        self.rows += len(self._waiting[-1])
        # For a short sentence, updating the sum would cost more than its product.
        if self.rows - self._summed_rows >= _ROWS_AT_ONCE:
            self.compute()

    def compute(self) -> np.ndarray:
        if self._waiting:
            rows = np.concatenate(self._waiting)
            with np.errstate(over="ignore", invalid="ignore"):
                _limit_norms(rows)
                self._sum += rows.T @ rows
            self._waiting, self._summed_rows = [], self.rows
        return self._sum


def _limit_norms(rows: np.ndarray) -> None:
    """Shorten the rows that are far longer than the rest, such as the massive activations of a text's first token.

    GPTQ would otherwise spend the accuracy of every other token on theirs.
    """
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if (limit := _MAX_NORM_RATIO * np.median(norms)) > 0:
        rows *= (limit / np.maximum(norms, limit))[:, None]


def measure_covariances(
    bundle: Bundle, calibration: CalibrationSet, sizes: Mapping[Operands, int]
) -> Iterator[tuple[Operands, Covariance]]:
    """Yield a covariance for each key of `sizes`, which gives the length of those operands' last axis."""
    limit = max(_MIN_BYTES_AT_ONCE, _SHARE_OF_WEIGHTS * weight_bytes(bundle))
    groups = list(_group_by_bytes(sizes, limit))
    largest = max(sizes.values(), default=0) ** 2
    needed = max((sum(4 * sizes[key] ** 2 for key in group) for group in groups), default=0)
    check_memory(
        needed + 8 * _FACTORIZATION_COPIES * largest, "GPTQ", "Exclude the widest layers, or leave calibration out."
    )
    for number, group in enumerate(groups, 1):
        covariances = {key: Covariance(sizes[key]) for key in group}
        with progress.task(f"measuring activations, pass {number} of {len(groups)}"):
            _fill_covariances(bundle, calibration, covariances)
        for key in group:
            if not np.isfinite(covariances[key].compute()).all():
                raise Error(
                    f"On the calibration data, {min(key)[1]!r} holds NaN or overflows. "
                    "Check the scale of the data, or exclude the layer that reads this value."
                )
            yield key, covariances.pop(key)


def _group_by_bytes(sizes: Mapping[Operands, int], limit: float) -> Iterator[Sequence[Operands]]:
    group: list[Operands] = []
    total = 0
    for key, size in sizes.items():
        if group and total + 4 * size**2 > limit:
            yield group
            group, total = [], 0
        group.append(key)
        total += 4 * size**2
    if group:
        yield group


def _fill_covariances(bundle: Bundle, calibration: CalibrationSet, covariances: Mapping[Operands, Covariance]) -> None:
    readers: dict[tuple[str, str], list[Covariance]] = {}
    for operands, covariance in covariances.items():
        for operand in operands:
            readers.setdefault(operand, []).append(covariance)

    def listen(part: str, name: str, activations: np.ndarray) -> None:
        for covariance in readers.get((part, name), ()):
            covariance.add(activations)

    parts: dict[object, str] = {model.graph: part for part, model in bundle.items()}
    calibration.run(
        ProbingEngine(
            bundle, low_memory_options(bundle), lambda value: (parts.get(value.graph), value.name) in readers, listen
        )
    )
