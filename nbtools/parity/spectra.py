"""A waveform as how loud each pitch is over time."""

from __future__ import annotations

import numpy as np

_WINDOW = 512
_HOP = _WINDOW // 4


def magnitudes(waves: np.ndarray) -> np.ndarray:
    """From (..., sample) to (..., frame, frequency), the frequencies rising to half the sampling rate."""
    padded = np.pad(waves, [(0, 0)] * (waves.ndim - 1) + [(_WINDOW // 2, _WINDOW // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW, axis=-1)[..., ::_HOP, :]
    with np.errstate(all="ignore"):
        return np.abs(np.fft.rfft(frames * np.hanning(_WINDOW)))
