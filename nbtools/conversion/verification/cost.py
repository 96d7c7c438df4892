"""How many tokens a check can run through a model without making the export slow."""

from __future__ import annotations

from typing import Any

ROUTINE = 10**10
"""The multiply-adds of a check that every export runs: a fraction of a second on two cores."""
TARGETED = 6 * 10**10
"""Those of a check that this model gives a reason for, such as a threshold in its config."""

# Comparing one logit in NumPy takes as long as so many multiply-adds.
_PER_LOGIT = 500


def count_affordable_tokens(model: Any, vocab_size: int, budget: int = ROUTINE) -> int:
    """`vocab_size` is the number of logits that are compared for each token."""
    return budget // int(sum(weight.numel() for weight in model.parameters()) + _PER_LOGIT * vocab_size)
