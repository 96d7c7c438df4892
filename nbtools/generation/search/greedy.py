"""One text for each row: greedy search and sampling."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nbtools.base import progress
from nbtools.generation.search.logits_processors import LogitsProcessors, chosen


def continued(
    texts: np.ndarray,
    logits: np.ndarray,
    advance: Callable[[np.ndarray], np.ndarray],
    rules: LogitsProcessors,
    by_chance: bool,
    padding: int | None,
) -> np.ndarray:
    """`texts` to their ends. `logits` are those after them, and `advance` gives those after one more token."""
    has_ended = np.zeros(len(texts), bool)
    while True:
        tokens = chosen(rules.scored(texts, logits), by_chance)
        if padding is not None:
            tokens[has_ended] = padding
        texts = np.concatenate([texts, tokens[:, None]], axis=1)
        has_ended |= rules.ends(tokens, texts.shape[1])
        if has_ended.all():
            return texts
        progress.report(f"token {texts.shape[1]}")
        logits = advance(tokens)
