"""What proposes draft tokens in speculative decoding: the interface, the length of a draft, and a draft model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from nbtools.data.inputs import compute_position_ids
from nbtools.generation.search.logits_processors import LogitsProcessors
from nbtools.runtime.decoder import Decoder

# The acceptance rate starts at 95%, an 8-bit draft's, and older passes count less and less.
_PRIOR_ACCEPTED, _PRIOR_REJECTED = 9.5, 0.5
_DECAY = 0.9

NEAR_TIE = 0.15
"""Most tokens that an 8-bit draft gets wrong in greedy search lead the runner-up by less than this many logits."""


@dataclass(frozen=True)
class Proposal:
    """One draft token for each row.

    Attributes:
        tokens: The token ids.
        probabilities: The (row, vocabulary) distribution that they were sampled from. `None` if they were not sampled.
    """

    tokens: np.ndarray
    probabilities: torch.Tensor | None = None


class Drafter(Protocol):
    """Proposes the next few tokens cheaply. It decides how fast a search is, and never what it returns."""

    def propose(self, token_ids: np.ndarray, is_finished: np.ndarray, limit: int) -> list[Proposal]:
        """Draft up to `limit` tokens after `token_ids`. A finished row repeats its last token."""

    def observe(self, accepted: int, drafted: int) -> None:
        """Be told how many tokens of the latest draft were accepted, before the next one is asked for."""


class DraftLength:
    """Chooses how many tokens to draft, from the recent acceptance rate.

    It reads no clock, so that a seed repeats a sampled text.

    Args:
        most: The longest draft.
        cost: The time that one more draft token takes, as a fraction of the target model's decode step.
        is_constant: Whether every draft has the length `most`.
    """

    def __init__(self, most: int, cost: float, is_constant: bool = False) -> None:
        self._lengths = np.arange(most if is_constant else 1, most + 1)
        self._cost = cost
        self._accepted, self._rejected = _PRIOR_ACCEPTED, _PRIOR_REJECTED

    def choose(self) -> int:
        """Return the length that gives the most tokens for its time. A token counts if all before it are accepted."""
        rate = self._accepted / (self._accepted + self._rejected)
        expected_tokens = np.cumsum(rate ** np.arange(self._lengths[-1] + 1))[self._lengths]
        return int(self._lengths[np.argmax(expected_tokens / (1 + self._cost * self._lengths))])

    def observe(self, accepted: int, drafted: int) -> None:
        """Count a draft. Only its first wrong token is a rejection, since the rest were never checked."""
        if drafted:
            self._accepted = _DECAY * self._accepted + accepted
            self._rejected = _DECAY * self._rejected + (accepted < drafted)


class ModelDrafter:
    """Drafts with a smaller or quantized model, which keeps a KV cache of its own.

    Args:
        decoder: The draft model. It has run either nothing or the whole prompt.
        prompt_mask: The attention mask of the prompt.
        processors: The logits processors that may be applied to tokens that are then rejected.
        length: Chooses the length of each draft.
        do_sample: Whether draft tokens are sampled.
        confidence_threshold: A draft ends after a token to which the draft model gives less than this probability.
        min_margin: A draft ends after a token whose score leads the runner-up's by less than this.
    """

    COST = 0.45
    """An 8-bit draft's step, with the target's time for one more token. See docs/benchmarks.md."""

    def __init__(
        self,
        decoder: Decoder,
        prompt_mask: np.ndarray,
        processors: LogitsProcessors,
        length: DraftLength,
        do_sample: bool,
        confidence_threshold: float = 0,
        min_margin: float = 0,
    ) -> None:
        self._decoder = decoder
        self._prompt_mask = prompt_mask
        self._processors = processors
        self._length = length
        self._do_sample = do_sample
        self._confidence_threshold = confidence_threshold
        self._min_margin = min_margin
        self._ended_at_near_tie = False

    def propose(self, token_ids: np.ndarray, is_finished: np.ndarray, limit: int) -> list[Proposal]:
        # All but the last token are accepted draft tokens or older. Anything after them in the cache was rejected.
        self._decoder.roll_back(max(0, self._decoder.length - (token_ids.shape[1] - 1)))
        proposals: list[Proposal] = []
        self._ended_at_near_tie = False
        for _ in range(min(limit, self._length.choose())):
            scores = self._processors.apply(token_ids, self._compute_logits(token_ids))
            if not np.isfinite(scores.max(axis=1)).all():
                # A draft model that overflows has no distribution to sample from, and must not end the search.
                break
            needs_probabilities = self._do_sample or self._confidence_threshold
            probabilities = torch.from_numpy(scores).softmax(-1) if needs_probabilities else None
            sampled_from = probabilities if self._do_sample else None
            tokens = scores.argmax(axis=1) if sampled_from is None else torch.multinomial(sampled_from, 1).numpy()[:, 0]
            tokens = np.where(is_finished, token_ids[:, -1], tokens)
            # The token is proposed whatever it is. Dropping it for its value would bias the rejection sampling.
            proposals.append(Proposal(tokens, sampled_from))
            token_ids = np.concatenate([token_ids, tokens[:, None]], axis=1)
            self._ended_at_near_tie = self._is_near_tie(scores, tokens, ~is_finished)
            if self._ended_at_near_tie or self._ends_draft(tokens, probabilities, ~is_finished):
                break
        return proposals

    def observe(self, accepted: int, drafted: int) -> None:
        # A wrong token at a near tie has wasted no later ones, and so is no reason for shorter drafts.
        near_ties = int(self._ended_at_near_tie)
        self._length.observe(min(accepted, drafted - near_ties), drafted - near_ties)

    def _compute_logits(self, token_ids: np.ndarray) -> np.ndarray:
        """Run the tokens that the draft model has not seen, and return the logits after the last."""
        if self._decoder.length:
            logits = self._decoder.advance(token_ids[:, self._decoder.length :], last_only=True)
        else:
            mask = np.ones_like(token_ids)
            mask[:, : self._prompt_mask.shape[1]] = self._prompt_mask
            logits = self._decoder.step(token_ids, mask, compute_position_ids(mask))
        return np.ascontiguousarray(logits[:, -1], np.float32)

    def _is_near_tie(self, scores: np.ndarray, tokens: np.ndarray, is_running: np.ndarray) -> bool:
        return bool(self._min_margin) and any(
            np.count_nonzero(scores[row] > scores[row, tokens[row]] - self._min_margin) > 1
            for row in np.flatnonzero(is_running)
        )

    def _ends_draft(self, tokens: np.ndarray, probabilities: torch.Tensor | None, is_running: np.ndarray) -> bool:
        if not self._processors.end_tokens.isdisjoint(tokens[is_running].tolist()):
            return True
        if probabilities is None:
            return False
        confidence = probabilities.numpy()[is_running, tokens[is_running]]
        return bool(confidence.min() < self._confidence_threshold)
