"""Inputs for a part, at any sizes, made from its plan alone."""

from __future__ import annotations

import numpy as np

from nbtools.bundle.roles import Role
from nbtools.conversion.plan import BATCH, LENGTH, SOURCE_LENGTH, TOTAL, Case, PartPlan, PortPlan
from nbtools.data.cases import Padding, build_mask
from nbtools.runtime.inputs import positions_from, random_features


def sample(part: PartPlan, case: Case) -> dict[str, np.ndarray]:
    if part.draw:
        return part.draw(case)
    random = np.random.default_rng(list(case.sizes.values()))

    def array_for(each: PortPlan) -> np.ndarray:
        shape = [case.size(dim) for dim in each.shape or ()]
        if each.vocab_size:
            return random.integers(0, each.vocab_size, shape, np.int64)
        match each.role:
            case Role.MASK:
                return _mask(part, case, TOTAL)
            case Role.SOURCE_MASK:
                return _mask(part, case, SOURCE_LENGTH)
            case Role.POSITIONS:
                return np.ascontiguousarray(positions_from(_mask(part, case, TOTAL))[:, -case.size(LENGTH) :])
        return random_features(shape, random)

    return {each.name: array_for(each) for each in part.inputs}


def at_real_tokens(array: np.ndarray, output: PortPlan, part: PartPlan, case: Case) -> np.ndarray:
    """`array` without its padded positions, where values mean nothing and differ between attention kernels."""
    for index, axis in output.dynamic_axes.items():
        if axis != BATCH and output.port:
            return np.moveaxis(array, index, 1)[_mask(part, case, axis)[:, -case.size(axis) :] == 1]
    return array


def _mask(part: PartPlan, case: Case, axis: str) -> np.ndarray:
    """When padded, the first row is full and the last holds one token. A source is padded on the right."""
    is_source = axis == SOURCE_LENGTH
    role, total = (Role.SOURCE_MASK, case.size(axis)) if is_source else (Role.MASK, case.size(TOTAL))
    is_padded = case.padded and any(each.role == role for each in part.inputs)
    side: Padding = "right" if is_source or case.pads_right else "left"
    # PyTorch refuses the reversed stride that NumPy may leave on an axis of size 1.
    return build_mask(case.size(BATCH), total, side if is_padded else "none").copy()
