"""How much of a difference is PyTorch's own rounding, measured against the same pass in float64."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.data.metrics import absolute_errors

Arrays = Mapping[str, np.ndarray]

# Two float32 passes each have an error of their own, and the largest of many is noisy. docs/parity.md has the figures.
_TIMES_ITS_OWN = 8
_HOPELESS = 100


def is_in_doubt(error: float, allowed: float) -> bool:
    """Beyond the usual bound, but not by so much that no model's rounding could explain it."""
    return allowed < error <= _HOPELESS * allowed


def measured_rounding(model: Any, run: Callable[[Any], Arrays], expected: Arrays) -> dict[str, float]:
    """What rounding explains in each output of a model that magnifies it. `run` makes the pass on a given model."""
    progress.report("measuring PyTorch's own rounding")
    try:
        exact = run(copy.deepcopy(model).double())
    except (RuntimeError, TypeError, Error):
        # The model has float32 written into it, so the usual bound stands.
        return {}
    own = {name: float(absolute_errors(array, exact[name]).max(initial=0)) for name, array in expected.items()}
    return {name: _TIMES_ITS_OWN * error for name, error in own.items() if np.isfinite(error)}


def in_float64(arrays: Arrays) -> dict[str, np.ndarray]:
    return {name: array.astype(np.float64) if array.dtype.kind == "f" else array for name, array in arrays.items()}
