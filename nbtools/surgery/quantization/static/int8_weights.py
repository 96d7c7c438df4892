"""Round a layer's weight to int8 and its bias to int32, with a scale for each output channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_INT8_MAX = 127
# Half of int32, which leaves the other half for the sum of products that the bias is added to.
_BIAS_MAX = 2**30
_SMALLEST_SCALE = 1e-20


@dataclass(frozen=True)
class Int8Weight:
    """A weight that is `integers * scales`, with the scales along `axis`."""

    integers: np.ndarray
    scales: np.ndarray
    axis: int


def quantize_weight(
    array: np.ndarray, axis: int, smallest_scales: np.ndarray | float = 0.0, is_depthwise: bool = False
) -> Int8Weight:
    """Round `array` symmetrically, with its output channels on `axis`, so that no CPU's sums saturate.

    An x86 CPU without VNNI adds each two neighbouring products of uint8 and int8 in 16 bits. The usual remedy is 7-bit
    weights. It is enough, though, that each such pair of weights adds up to at most 128, which costs far less.
    A depthwise kernel widens its numbers first, and needs no such limit.
    """
    channels = np.moveaxis(array, axis, 0)
    # Kernels run over a convolution's weight with the input channels innermost.
    rows = np.moveaxis(channels, 1, -1).reshape(len(channels), -1)
    extent = np.abs(rows).max(axis=1)
    if not is_depthwise:
        extent = np.maximum(extent, np.abs(rows[:, :-1:2] + rows[:, 1::2]).max(axis=1, initial=0))
    scales = np.maximum(extent / _INT8_MAX, np.maximum(smallest_scales, _SMALLEST_SCALE)).astype(np.float32)
    steps = array / scales.reshape([-1 if each == axis else 1 for each in range(array.ndim)])
    return Int8Weight(np.ascontiguousarray(np.rint(steps, out=steps).astype(np.int8)), scales, axis)


def measure_output_shift(array: np.ndarray, weight: Int8Weight, input_means: np.ndarray) -> np.ndarray:
    """Compute by how much rounding `array` to `weight` moves the mean of each output channel.

    Bias correction subtracts that. Activations are far from centred, so it is often most of the weights' error.
    """

    def sum_over_inputs(each: np.ndarray) -> np.ndarray:
        channels = np.moveaxis(each, weight.axis, 0)
        by_input = channels.sum(axis=tuple(range(2, each.ndim)), dtype=np.float32)
        means = input_means.reshape(-1, by_input.shape[1], 1)
        return np.asarray(by_input.reshape(len(means), -1, by_input.shape[1]) @ means).ravel()

    return np.asarray(sum_over_inputs(weight.integers) * weight.scales - sum_over_inputs(array))


def find_smallest_scales(bias: np.ndarray, input_scale: float) -> np.ndarray:
    """Return the weight scales below which `bias` would overflow int32, as it does in a channel with tiny weights."""
    return np.abs(bias.astype(np.float64)) / (input_scale * _BIAS_MAX)


def quantize_bias(bias: np.ndarray, input_scale: float, weight_scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bias in int32 and its scales, which have to be those of the sum of products."""
    scales = np.float32(input_scale) * weight_scales
    return np.rint(bias.astype(np.float64) / scales).astype(np.int32), scales
