"""Speculative decoding: the target model checks several draft tokens in one pass.

A decode step is bound by reading the weights, so a few draft tokens add little to it. The search still takes one token
at a time, from that position's own logits, so logits processors, stopping criteria and streamers see what they see
without a draft. An accepted draft token only means that the next logits have been computed already.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from nbtools.generation.search.drafters import Drafter, Proposal
from nbtools.generation.search.logits_processors import LogitsProcessors
from nbtools.runtime.decoder import Decoder

NO_DRAFT = -1


@dataclass(frozen=True)
class DraftedRow:
    """The new tokens of one sequence, the draft token checked against each, and the length of each pass's draft."""

    token_ids: np.ndarray
    draft_ids: np.ndarray
    draft_lengths: list[int]


class SpeculationRequest(Protocol):
    """What a search needs from a call that asks for speculative decoding."""

    rows: list[DraftedRow]
    """Each search adds its sequences here."""

    def create_drafter(
        self, target: Decoder, processors: LogitsProcessors, max_length: int, do_sample: bool
    ) -> Drafter:
        """Create the drafter of one search, whose prefill `target` has just run."""


class SpeculativeDecoder:
    """Gives a search the logits after each token, and runs the decoder only when it has not computed them yet.

    The rows of a batch stay at one length, so a draft is followed for as long as every row accepts it.

    Args:
        decoder: The target model, after its prefill.
        drafter: What proposes draft tokens. With `None`, every token takes a pass.
        max_length: The length past which nothing is drafted.
    """

    def __init__(self, decoder: Decoder, drafter: Drafter | None, max_length: int) -> None:
        self._decoder = decoder
        self._drafter = drafter
        self._max_length = max_length
        self._pending: deque[tuple[Proposal, np.ndarray]] = deque()
        """The draft tokens in the KV cache that are not accepted yet, each with the logits that follow it."""
        self._checked: dict[int, np.ndarray] = {}
        """The draft tokens that the search has reached, by position."""
        self._draft_lengths: dict[int, int] = {}
        """The length of each pass's draft, by the position at which it starts."""
        self._latest_length = 0

    @property
    def proposal(self) -> Proposal | None:
        """The draft tokens for the position whose logits were returned last."""
        return self._pending[0][0] if self._pending else None

    def advance(self, token_ids: np.ndarray, is_finished: np.ndarray) -> np.ndarray:
        """Return the logits after `token_ids`, which are one token longer than in the call before."""
        if self._pending and np.array_equal(self._pending[0][0].tokens, token_ids[:, -1]):
            logits = self._pending.popleft()[1]
        else:
            proposals = self._draft_again(token_ids, is_finished)
            fed = np.stack([token_ids[:, -1], *(each.tokens for each in proposals)], axis=1)
            logits, *later = self._decoder.advance(fed).swapaxes(0, 1)
            self._pending = deque(zip(proposals, later, strict=True))
        if self._pending:
            self._checked[token_ids.shape[1]] = self._pending[0][0].tokens
        return np.ascontiguousarray(logits, np.float32)

    def list_rows(self, sequences: np.ndarray, start: int, ends: np.ndarray) -> list[DraftedRow]:
        """Describe the tokens of each finished sequence from the position `start` up to its own end."""
        draft_ids = np.full_like(sequences, NO_DRAFT)
        for position, tokens in self._checked.items():
            draft_ids[:, position] = tokens
        return [
            DraftedRow(row[start:end], drafts[start:end], [n for at, n in self._draft_lengths.items() if at < end])
            for row, drafts, end in zip(sequences, draft_ids, ends, strict=True)
        ]

    def _draft_again(self, token_ids: np.ndarray, is_finished: np.ndarray) -> list[Proposal]:
        """Roll back the rejected draft tokens, and ask for new ones."""
        if self._drafter is None:
            return []
        self._decoder.roll_back(len(self._pending))
        self._drafter.observe(self._latest_length - len(self._pending), self._latest_length)
        # The very last token is never fed.
        free_positions = self._max_length - 1 - token_ids.shape[1]
        proposals = self._drafter.propose(token_ids, is_finished, free_positions) if free_positions > 0 else []
        self._latest_length = self._draft_lengths[token_ids.shape[1]] = len(proposals)
        return proposals


def sample_with_rejection(target: torch.Tensor, draft: torch.Tensor, draft_tokens: np.ndarray) -> np.ndarray:
    """Sample each row's token from `target`, so that it equals the one drawn from `draft` as often as possible.

    A draft token is accepted with the probability min(1, target / draft). Otherwise the token comes from the part of
    `target` that exceeds `draft` (Leviathan et al., 2023, "Fast Inference from Transformers via Speculative Decoding").
    """
    rows, tokens = torch.arange(len(target)), torch.from_numpy(draft_tokens)
    is_accepted = torch.rand(len(target)) * draft[rows, tokens] < target[rows, tokens]
    residual = (target - draft).clamp(min=0)
    # Equal distributions leave no residual. Their token is always accepted, but something has to be drawn.
    residual = torch.where(residual.sum(-1, keepdim=True) > 0, residual, target)
    return np.asarray(torch.where(is_accepted, tokens, torch.multinomial(residual, 1)[:, 0]))
