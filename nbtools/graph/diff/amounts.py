"""By how much a weight changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nbtools.graph.weights import chunks


@dataclass(frozen=True)
class Amount:
    """Sums, so that the amounts of several weights add up. The sizes leave out what is NaN or infinite."""

    values: int = 0
    changed: int = 0
    not_finite: int = 0
    largest: float = 0.0
    squared_change: float = 0.0
    squared_size: float = 0.0

    @property
    def relative(self) -> float | None:
        """The norm of the change over the norm of the old weight."""
        return (self.squared_change / self.squared_size) ** 0.5 if 0 < self.squared_size < np.inf else None

    def __str__(self) -> str:
        if not self.changed:
            return "same values"
        share = "all" if self.changed == self.values else f"{self.changed:,} of"
        words = [f"{share} {self.values:,} values"]
        if self.largest:
            words.append(f"by up to {self.largest:.3g}")
        if self.largest and self.relative:
            words.append(f"{100 * self.relative:{'.3g' if self.relative < 1 else ',.0f'}}% in norm")
        if self.not_finite:
            words.append(f"{self.not_finite:,} to or from NaN or infinity")
        return ", ".join(words)


def total(amounts: Sequence[Amount]) -> Amount:
    return Amount(
        values=sum(amount.values for amount in amounts),
        changed=sum(amount.changed for amount in amounts),
        not_finite=sum(amount.not_finite for amount in amounts),
        largest=max((amount.largest for amount in amounts), default=0.0),
        squared_change=sum(amount.squared_change for amount in amounts),
        squared_size=sum(amount.squared_size for amount in amounts),
    )


def measure(old: ir.TensorProtocol, new: ir.TensorProtocol) -> Amount | None:
    """None where subtracting means nothing: across shapes, for text, and between floats and quantized integers."""
    if old.shape != new.shape or ir.DataType.STRING in (old.dtype, new.dtype):
        return None
    if old.dtype.is_floating_point() != new.dtype.is_floating_point():
        return None
    with np.errstate(all="ignore"):
        return total([_measure(*pieces) for pieces in zip(chunks(old.numpy()), chunks(new.numpy()), strict=True)])


def _measure(old: np.ndarray, new: np.ndarray) -> Amount:
    wide = np.complex128 if np.iscomplexobj(old) or np.iscomplexobj(new) else np.float64
    before, after = old.astype(wide), new.astype(wide)
    differs = _bits(old) != _bits(new) if old.dtype == new.dtype else _bits(before) != _bits(after)
    change = np.abs(after - before)
    unmeasured = ~np.isfinite(change)
    change[unmeasured] = before[unmeasured] = 0
    return Amount(
        values=old.size,
        changed=int(np.count_nonzero(differs)),
        not_finite=int(np.count_nonzero(differs & unmeasured)),
        largest=float(change.max(initial=0)),
        squared_change=float(np.square(change).sum()),
        squared_size=float(np.square(np.abs(before)).sum()),
    )


def _bits(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view(f"{'u' if array.itemsize <= 8 else 'V'}{array.itemsize}")
