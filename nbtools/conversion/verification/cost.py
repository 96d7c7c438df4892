"""Estimate how many tokens a check can run through a model without making the export slow."""

from __future__ import annotations

import torch

from nbtools.conversion.mapped_weights import count_parameters

ROUTINE = 10**10
"""The budget, in multiply-adds, of a check that every export runs: a fraction of a second on two cores."""
TARGETED = 6 * 10**10
"""The budget of a check that this model gives a reason for, such as a length threshold in its config."""

# Comparing one logit in NumPy takes as long as this many multiply-adds.
_PER_LOGIT = 500


def count_affordable_tokens(model: torch.nn.Module, vocab_size: int, budget: int = ROUTINE) -> int:
    """Count the tokens that fit in `budget` multiply-adds, if `vocab_size` logits are compared for each token."""
    return budget // (count_parameters(model) + _PER_LOGIT * vocab_size)
