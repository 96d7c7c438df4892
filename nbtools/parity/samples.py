"""What a decoder is compared on when the user gives no prompts."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtools.bundle.bundle import TextFacts
from nbtools.generation.prompts import tokenized

NEW_TOKENS = 16

# Of different lengths, so that one of them is padded.
_TEXTS = ["The lighthouse keeper climbed the stairs, and saw", "Water boils at"]
_RANDOM_LENGTH = 9


def default_prompts(facts: TextFacts, tokenizer: Any) -> dict[str, np.ndarray]:
    """Text where the model can take it, and otherwise random tokens."""
    room = (facts.declared_positions or 2**31) // 2
    if tokenizer is not None:
        ids, mask = tokenized(_TEXTS, tokenizer)
        if ids.shape[1] <= room and ids.max() < facts.vocab_size:
            return {"input_ids": ids, "attention_mask": mask}
    length = min(_RANDOM_LENGTH, room)
    ids = np.random.default_rng(0).integers(0, facts.vocab_size, (2, length))
    return {"input_ids": ids, "attention_mask": (np.arange(length) >= [[0], [length // 2]]).astype(np.int64)}
