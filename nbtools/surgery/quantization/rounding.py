"""The quantization grid of a weight matrix in blocks, and round-to-nearest (RTN) on it.

A matrix is (inputs, outputs) here, and a block is `block_size` consecutive inputs of one output channel.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_MAX_BLOCK_SCALE = 255
_SMALLEST_SCALE = np.float32(1e-30)
# Output channels are rounded apart, this many at a time, so that a large vocabulary needs little memory.
_CHANNELS_AT_ONCE = 2048


@dataclass(frozen=True)
class QuantizedMatrix:
    """`weight = (integers - zero_points) * scales`, with one scale and zero point for each block.

    Attributes:
        integers: uint8, as (inputs, outputs), with the inputs padded to whole blocks.
        scales: As (blocks, outputs).
        zero_points: uint8, as (blocks, outputs).
        divisors: With compact scales, one for each output channel: `scales * divisors` are whole numbers up to 255.
    """

    integers: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray
    divisors: np.ndarray | None


@dataclass(frozen=True)
class BlockGrid:
    """How weights are stored.

    Attributes:
        bits: The size of one weight.
        block_size: How many weights share a scale.
        compact_scales: Whether the scales are themselves quantized to 8 bits (double quantization).
    """

    bits: int
    block_size: int
    compact_scales: bool

    @property
    def largest(self) -> int:
        return 2**self.bits - 1

    @property
    def is_symmetric(self) -> bool:
        """At 8 bits, a zero point for each block would cost as many bytes as its scale, and gain little."""
        return self.bits == 8 and self.compact_scales

    def split_blocks(self, matrix: np.ndarray) -> np.ndarray:
        """Pad the first axis with zeros to whole blocks, and return float32 as (blocks, block_size, outputs)."""
        padded = np.pad(matrix.astype(np.float32, copy=False), ((0, -len(matrix) % self.block_size), (0, 0)))
        return np.ascontiguousarray(padded).reshape(-1, self.block_size, matrix.shape[1])

    def fit(
        self, blocks: np.ndarray, clippings: Sequence[float] = (), importance: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Choose the scales, zero points and divisors. By default, each block's grid spans all its weights.

        Args:
            blocks: What `split_blocks` returned.
            clippings: Fractions of that span to try as well. Each block takes the one with the least squared error.
            importance: The weight of each input in that error.
        """
        low, high = np.minimum(blocks.min(axis=1), 0), np.maximum(blocks.max(axis=1), 0)
        span = np.maximum(-low, high) / (self.largest // 2) if self.is_symmetric else (high - low) / self.largest
        span = np.maximum(span, _SMALLEST_SCALE)
        divisors = _MAX_BLOCK_SCALE / span.max(axis=0) if self.compact_scales else None

        def build(fraction: float, rounding: np.ufunc) -> tuple[np.ndarray, np.ndarray]:
            scales = round_scales(span * fraction, divisors, rounding)
            centres = 0 if self.is_symmetric else (low + high) * (fraction / 2) / scales
            return scales, np.clip(np.rint(np.full_like(scales, self.largest / 2) - centres), 0, self.largest)

        scales, zero_points = build(1, np.ceil)
        if importance is not None and clippings:
            weights = self.split_blocks(importance[:, None]).transpose(0, 2, 1)
            least = self._measure_error(blocks, scales, zero_points, weights)
            for candidate in (build(fraction, np.rint) for fraction in clippings):
                error = self._measure_error(blocks, *candidate, weights)
                scales, zero_points = np.where(error < least, candidate, (scales, zero_points))
                least = np.minimum(error, least)
        return scales, zero_points, divisors

    def round(self, steps: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
        """Round `steps`, which are weights over their scales, to the nearest value that the grid holds."""
        return np.minimum(np.maximum(np.rint(steps), -zero_points), self.largest - zero_points)

    def _measure_error(
        self, blocks: np.ndarray, scales: np.ndarray, zero_points: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        steps = blocks / scales[:, None]
        steps -= self.round(steps, zero_points[:, None])
        return (weights @ np.square(steps, out=steps))[:, 0] * np.square(scales)


def round_scales(scales: np.ndarray, divisors: np.ndarray | None, rounding: np.ufunc = np.rint) -> np.ndarray:
    """Return the nearest positive scales that can be stored."""
    if divisors is None:
        return np.maximum(scales, _SMALLEST_SCALE)
    return np.clip(rounding(scales * divisors), 1, _MAX_BLOCK_SCALE) / divisors


def round_to_nearest(matrix: np.ndarray, grid: BlockGrid) -> Iterator[QuantizedMatrix]:
    """Round each weight on its own. Yields the result in slices of output channels."""
    for blocks in slice_channels(matrix, grid):
        scales, zero_points, divisors = grid.fit(blocks)
        steps = grid.round(blocks / scales[:, None], zero_points[:, None])
        yield build_quantized_matrix(steps, scales, zero_points, divisors)


def slice_channels(matrix: np.ndarray, grid: BlockGrid) -> Iterator[np.ndarray]:
    """Yield `matrix` in slices of output channels, each split into blocks."""
    for start in range(0, matrix.shape[1], _CHANNELS_AT_ONCE):
        yield grid.split_blocks(matrix[:, start : start + _CHANNELS_AT_ONCE])


def build_quantized_matrix(
    steps: np.ndarray, scales: np.ndarray, zero_points: np.ndarray, divisors: np.ndarray | None
) -> QuantizedMatrix:
    """`steps` are the rounded weights over their scales, as (blocks, block_size, outputs)."""
    integers = (steps + zero_points[:, None]).astype(np.uint8).reshape(-1, steps.shape[-1])
    return QuantizedMatrix(integers, scales, zero_points.astype(np.uint8), divisors)
