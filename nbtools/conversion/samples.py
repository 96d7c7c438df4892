"""Inputs for a part, at any sizes, made from its plan alone."""

from __future__ import annotations

import numpy as np

from nbtools.bundle.roles import Role
from nbtools.conversion.plan import BATCH, LENGTH, TOTAL, Case, PartPlan, PortPlan
from nbtools.runtime.inputs import positions_from


def sample(part: PartPlan, case: Case, vocab_size: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    mask = _mask(case)

    def array_for(each: PortPlan) -> np.ndarray:
        shape = [case.size(dim) for dim in each.shape]
        match each.port.role:
            case Role.TOKENS:
                return random.integers(0, vocab_size, shape, np.int64)
            case Role.MASK:
                return mask
            case Role.POSITIONS:
                return np.ascontiguousarray(positions_from(mask)[:, -case.size(LENGTH) :])
        return random.standard_normal(shape, np.float32)

    return {each.name: array_for(each) for each in part.inputs}


def at_real_tokens(array: np.ndarray, output: PortPlan, case: Case) -> np.ndarray:
    """`array` without its padded positions, where values mean nothing and differ between attention kernels."""
    for index, axis in output.dynamic_axes.items():
        if axis in (LENGTH, TOTAL):
            return np.moveaxis(array, index, 1)[_mask(case)[:, -case.size(axis) :] == 1]
    return array


def _mask(case: Case) -> np.ndarray:
    """When padded, the first row is full and the last holds a single token."""
    rows, total = case.size(BATCH), case.size(TOTAL)
    padding = np.linspace(0, (total - 1) * case.padded, rows).astype(int)
    return (np.arange(total) >= padding[:, None]).astype(np.int64)
