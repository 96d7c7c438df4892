"""GPTQ: round a matrix one input at a time, and let the inputs that are left make up for each error.

It minimizes the error of the layer's output, `trace((W - Q).T @ H @ (W - Q))`, where `H` is the covariance of the
layer's input (Frantar et al., 2022). The recurrence is in the equivalent LDL form (Chee et al., 2023), which needs no
inverse. Each block's grid is chosen first, so the inputs can be taken by falling variance with no `g_idx` in the file.
A pass of coordinate descent over the integers and the scales then takes off another few percent.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nbtools.base import progress
from nbtools.surgery.quantization.rounding import (
    BlockGrid,
    QuantizedMatrix,
    build_quantized_matrix,
    round_scales,
    slice_channels,
)

# At 8 bits a step is so small that clipping gains nothing.
_CLIPPINGS = {4: (0.96, 0.92, 0.88, 0.83), 8: ()}
# Added to the diagonal, as a fraction of its median: a few outlier channels would make the mean far too large.
_DAMPING = 0.1
# A fraction of each entry's own size, which covers the rounding of float32 sums in those channels.
_RELATIVE_DAMPING = 0.01
# A tied embedding is also read directly, and there every channel's error counts.
_TIED_DAMPING = 0.5
_INPUTS_AT_ONCE = 64


@dataclass(frozen=True)
class Hessian:
    """The damped covariance of a layer's input, factorized.

    Attributes:
        matrix: The covariance.
        order: The inputs, by falling variance.
        feedback: In that order, how much of each earlier input's error is added to an input before it is rounded.
        importance: For each input, the cost of the rounding error that is left in it.
    """

    matrix: np.ndarray
    order: np.ndarray
    feedback: np.ndarray
    importance: np.ndarray

    @classmethod
    def from_covariance(cls, covariance: np.ndarray, rows: int, is_tied: bool) -> Hessian:
        """Damp and factorize `covariance`, which was summed over `rows` inputs. Fewer rows get more damping."""
        matrix, size = covariance.astype(np.float64), len(covariance)
        variances = matrix.diagonal().copy()
        matrix /= np.median(variances[variances > 0]) if variances.any() else 1
        damping = _DAMPING + size / rows + (_TIED_DAMPING if is_tied else 0)
        np.fill_diagonal(matrix, matrix.diagonal() * (1 + _RELATIVE_DAMPING) + damping)
        rising = np.argsort(variances, kind="stable")
        upper = np.linalg.cholesky(matrix[np.ix_(rising, rising)])[::-1, ::-1]
        importance = np.empty(size, np.float32)
        importance[rising[::-1]] = np.square(upper.diagonal())
        feedback = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)
        return cls(matrix.astype(np.float32), rising[::-1], feedback, importance)


def round_with_gptq(matrix: np.ndarray, grid: BlockGrid, hessian: Hessian, activity: str) -> Iterator[QuantizedMatrix]:
    """Round `matrix`, which is (inputs, outputs). Yields the result in slices of output channels."""
    for blocks in slice_channels(matrix, grid):
        progress.report(activity)
        scales, zero_points, divisors = grid.fit(blocks, _CLIPPINGS[grid.bits], hessian.importance)
        weights = blocks.reshape(-1, blocks.shape[-1])[: len(matrix)]
        steps = _round_in_order(weights, grid, scales, zero_points, hessian)
        _refine(weights, grid, steps, scales, zero_points, divisors, hessian.matrix)
        yield build_quantized_matrix(grid.split_blocks(steps), scales, zero_points, divisors)


def _round_in_order(
    weights: np.ndarray, grid: BlockGrid, scales: np.ndarray, zero_points: np.ndarray, hessian: Hessian
) -> np.ndarray:
    """Return the rounded weights over their scales."""
    order, feedback = hessian.order, hessian.feedback
    steps, errors = np.empty_like(weights), np.empty_like(weights)
    for start in range(0, len(order), _INPUTS_AT_ONCE):
        inputs = order[start : start + _INPUTS_AT_ONCE]
        targets = weights[inputs] + feedback[start : start + len(inputs), :start] @ errors[:start]
        for at, (row, target) in enumerate(zip(inputs.tolist(), targets, strict=True), start):
            block = row // grid.block_size
            target += feedback[at, start:at] @ errors[start:at]
            steps[row] = grid.round(target / scales[block], zero_points[block])
            errors[at] = weights[row] - steps[row] * scales[block]
    return steps


def _refine(
    weights: np.ndarray,
    grid: BlockGrid,
    steps: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray,
    divisors: np.ndarray | None,
    covariance: np.ndarray,
) -> None:
    """Give each integer and then each scale its best value while all others stay, in `steps` and `scales`."""
    errors = weights - steps * np.repeat(scales, grid.block_size, axis=0)[: len(steps)]
    for block, start in enumerate(range(0, len(steps), grid.block_size)):
        rows = slice(start, start + grid.block_size)
        own, block_steps, scale = covariance[rows, rows], steps[rows], scales[block]
        # In units of this block's scale.
        gradient, moves = covariance[rows] @ errors / scale, np.zeros_like(block_steps)
        for at, row in enumerate(block_steps):
            best = row + (gradient[at] - own[at] @ moves) / own[at, at]
            moves[at] = grid.round(best, zero_points[block]) - row
        block_steps += moves
        gradient -= own @ moves
        curvature = (block_steps * (own @ block_steps)).sum(axis=0)
        factor = 1 + (block_steps * gradient).sum(axis=0) / np.where(curvature > 0, curvature, 1)
        scales[block] = round_scales(scale * factor, divisors)
        errors[rows] = weights[rows] - block_steps * scales[block]
