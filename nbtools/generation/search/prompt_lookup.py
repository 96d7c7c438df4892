"""Prompt lookup: a drafter that copies its draft tokens from earlier in the same sequence."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbtools.generation.search.drafters import DraftLength, Proposal

DRAFT_LENGTHS = (1, 3, 5)
"""How many tokens to draft after a match of one, two or three tokens. On a CPU, five make a step a fifth longer."""


class PromptLookup:
    """Drafts what followed the last few tokens when they occurred before.

    Args:
        lengths: How many tokens to draft after a match of one token, of two, and so on. By default `DRAFT_LENGTHS`.
        adaptive_length: Shortens the drafts while few are accepted.
    """

    COST = 0.04
    """The target model's time for one more token, as a fraction of its decode step."""

    def __init__(self, lengths: Sequence[int] | None = None, adaptive_length: DraftLength | None = None) -> None:
        self._lengths = lengths
        self._adaptive_length = adaptive_length

    def propose(self, token_ids: np.ndarray, is_finished: np.ndarray, limit: int) -> list[Proposal]:
        if self._adaptive_length:
            limit = min(limit, self._adaptive_length.choose())
        drafts = [
            row[-1:].repeat(limit) if has_ended else find_draft_tokens(row, self._lengths)[:limit]
            for row, has_ended in zip(token_ids, is_finished, strict=True)
        ]
        # The shortest row's draft sets the length for all.
        return [Proposal(np.array(tokens)) for tokens in zip(*drafts, strict=False)]

    def observe(self, accepted: int, drafted: int) -> None:
        if self._adaptive_length:
            self._adaptive_length.observe(accepted, drafted)


def find_draft_tokens(token_ids: np.ndarray, lengths: Sequence[int] | None = None) -> np.ndarray:
    """Return what followed the latest earlier occurrence of the sequence's ending. The longest match decides."""
    # The positions that directly follow a match, narrowed down as the match grows.
    candidates = np.arange(1, len(token_ids))
    count = 0
    for match_length, draft_length in enumerate((lengths or DRAFT_LENGTHS)[: len(token_ids) - 1], 1):
        far_enough = candidates[candidates >= match_length]
        matching = far_enough[token_ids[far_enough - match_length] == token_ids[-match_length]]
        if not matching.size:
            break
        candidates, count = matching, draft_length
    return np.resize(token_ids[candidates[-1] :], count)
