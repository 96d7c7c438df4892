"""Widen the tolerance for a model that amplifies rounding errors, by comparing its float32 pass with a float64 one."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.memory import NotEnoughMemory
from nbtools.conversion.mapped_weights import copy_model
from nbtools.data.metrics import absolute_errors

Arrays = Mapping[str, np.ndarray]

# Two float32 passes each have an error of their own, and the largest of many is noisy. docs/parity.md has the figures.
_SAFETY_FACTOR = 8


def measure_rounding_error(
    model: torch.nn.Module, run: Callable[[torch.nn.Module], Arrays], expected: Arrays
) -> dict[str, float]:
    """Measure a tolerance for each output, from how far the float32 results `expected` are from float64 ones.

    `run` makes the same pass on the model that it is given. The result is empty if the model cannot run in float64.
    """
    progress.report("measuring PyTorch's own rounding")
    try:
        exact = run(copy_model(model, torch.float64))
    except NotEnoughMemory:
        raise
    except (RuntimeError, TypeError, Error):
        # The model hard-codes float32, so the usual tolerance applies.
        return {}
    own = {name: float(absolute_errors(array, exact[name]).max(initial=0)) for name, array in expected.items()}
    return {name: _SAFETY_FACTOR * error for name, error in own.items() if np.isfinite(error)}


def in_float64(arrays: Arrays) -> dict[str, np.ndarray]:
    """Cast the floating-point arrays to float64."""
    return {name: array.astype(np.float64) if array.dtype.kind == "f" else array for name, array in arrays.items()}
