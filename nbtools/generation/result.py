"""What `generate` returns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbtools.base.display import Displayable


@dataclass(frozen=True, eq=False, repr=False)
class Generation(Displayable):
    sequences: np.ndarray
    """The tokens as transformers returns them, the prompt included."""
    text: list[str] | None
    """The new text of each sequence; `None` for a model with no tokenizer."""
    sequences_scores: np.ndarray | None = None
    """The final score of each beam."""
    scores: tuple[np.ndarray, ...] | None = None
    """With `output_scores=True`: each step's scores, after the logits processors."""
    logits: tuple[np.ndarray, ...] | None = None
    """With `output_logits=True`: each step's raw logits."""
    beam_indices: np.ndarray | None = None
