"""The test cases that an export's verification and default parity share: batch sizes, lengths and padding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.graph.weights import tensors_by_part

Padding = Literal["none", "left", "right"]

_MANY_PARAMETERS = 1e8
LONG_TEXT = 1024
"""The positions of the long test case, for a model that has as many."""


@dataclass(frozen=True)
class CaseShape:
    """The sizes of one forward pass. A model without a KV cache or an encoder ignores those fields."""

    __test__ = False

    rows: int
    length: int
    past: int = 0
    """How many tokens are in the KV cache already."""
    source_length: int = 2
    """The length of an encoder's input."""
    padding: Padding = "none"


MEDIUM_CASE = CaseShape(rows=1, length=66, source_length=66)
# The most revealing come first, because an expensive model runs only the first few.
SHORT_CASES = (
    CaseShape(rows=1, length=6, past=9, source_length=2),
    CaseShape(rows=3, length=17, source_length=17, padding="left"),
    CaseShape(rows=1, length=1, source_length=1),
    CaseShape(rows=4, length=9, source_length=11, padding="right"),
    CaseShape(rows=5, length=2, past=1, source_length=3),
    CaseShape(rows=2, length=3, past=8, source_length=8, padding="left"),
    MEDIUM_CASE,
    CaseShape(rows=8, length=1, source_length=4),
)
LONG_CASE = CaseShape(rows=1, length=LONG_TEXT, source_length=LONG_TEXT)
MOST_ROWS = 256
"""The largest batch that a small model gets. Many rows reach data-dependent branches, such as a router's choice."""


def build_mask(rows: int, length: int, padding: Padding, shortest: int = 1) -> np.ndarray:
    """Build an attention mask whose first row is full, and whose last has `shortest` real entries if it is padded."""
    real = np.linspace(length, length if padding == "none" else min(shortest, length), rows).astype(int)
    mask = (np.arange(length) < real[:, None]).astype(np.int64)
    return mask[:, ::-1].copy() if padding == "left" else mask


def is_large(bundle: Bundle) -> bool:
    """Whether each pass of the model takes so long that parity should run none that it can do without."""
    return count_parameters(bundle) > _MANY_PARAMETERS


def count_parameters(bundle: Bundle) -> int:
    return max(1, sum(tensor.size for _, _, tensor in tensors_by_part(bundle)))
