"""Prompt lookup: speculative decoding whose draft tokens are copied from earlier in the same sequence.

A decode step is bound by reading the weights, so a few draft tokens add little to it. The search still chooses each
token from its own logits. A correct draft token only means that the next logits have been computed already.
"""

from __future__ import annotations

import numpy as np

from nbtools.runtime.decoder import Decoder

DRAFT_LENGTHS = (1, 3, 5)
"""How many tokens to draft after a match of one, two or three tokens. On a CPU, five make a step a fifth longer."""


class PromptLookup:
    """Stands in for a `Decoder` of a single sequence, and feeds it draft tokens along with each real one."""

    def __init__(self, decoder: Decoder, prompt: np.ndarray, max_length: int) -> None:
        self._decoder = decoder
        self._token_ids = prompt
        self._max_length = max_length
        self._drafts: list[tuple[int, np.ndarray]] = []
        """The draft tokens that are in the KV cache, each with the logits that follow it."""

    def advance(self, tokens: np.ndarray) -> np.ndarray:
        """Return the logits after one more token. The decoder runs only if that token is not the next draft token."""
        self._token_ids = np.append(self._token_ids, tokens)
        if not (self._drafts and self._drafts[0][0] == tokens.item()):
            self._decoder.roll_back(len(self._drafts))
            # The very last token is never fed.
            free_positions = self._max_length - 1 - len(self._token_ids)
            fed = np.append(tokens, find_draft_tokens(self._token_ids)[:free_positions])
            self._drafts = list(zip(fed.tolist(), self._decoder.advance(fed[None])[0], strict=True))
        return self._drafts.pop(0)[1][None, None]


def find_draft_tokens(token_ids: np.ndarray) -> np.ndarray:
    """Return what followed the latest earlier occurrence of the sequence's ending. A longer match drafts more."""
    # The positions that directly follow a match, narrowed down as the match grows.
    candidates = np.arange(1, len(token_ids))
    count = 0
    for match_length, draft_length in enumerate(DRAFT_LENGTHS[: len(token_ids) - 1], 1):
        far_enough = candidates[candidates >= match_length]
        matching = far_enough[token_ids[far_enough - match_length] == token_ids[-match_length]]
        if not matching.size:
            break
        candidates, count = matching, draft_length
    return np.resize(token_ids[candidates[-1] :], count)
