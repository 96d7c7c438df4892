"""The further tolerance that a graph gets for inputs and outputs that `cast_ports` has made float16."""

from __future__ import annotations

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data.metrics import compute_float16_tolerance
from nbtools.graph.port_casts import list_float16_casts

# PyTorch gets an export's inputs unrounded, and the model magnifies that difference.
_ROUNDINGS_OF_AN_INPUT = 8


def count_port_roundings(bundle: Bundle) -> int:
    """Estimate by how many roundings to float16 the bundle's results may differ from PyTorch's, for its casts alone."""
    casts = [(part, value) for part, model in bundle.inside.items() for value in list_float16_casts(model)]
    is_read_again = len(bundle.inside) > 1
    if any(
        is_read_again or value.is_graph_input() or value.name in bundle.inside.named(part, Role.PRESENT)
        for part, value in casts
    ):
        return _ROUNDINGS_OF_AN_INPUT
    return int(bool(casts))


def compute_cast_tolerance(expected: np.ndarray, actual: np.ndarray, roundings: int = 0) -> float:
    """Return what to add to an output's tolerance for `roundings`, or for coming in float16 unlike its reference."""
    roundings = max(roundings, actual.dtype == np.float16 != expected.dtype)
    return roundings * compute_float16_tolerance(expected) if roundings else 0.0
