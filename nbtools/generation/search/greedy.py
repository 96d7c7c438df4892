"""Greedy search and sampling, which keep one sequence for each row."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.generation.search.drafters import Proposal
from nbtools.generation.search.logits_processors import LogitsProcessors
from nbtools.generation.search.speculative import SpeculativeDecoder, sample_with_rejection


@dataclass
class GreedyOrSampling:
    """One greedy search or sampling over a batch.

    Attributes:
        processors: The logits processors and stopping criteria.
        do_sample: Whether tokens are sampled.
        pad_token: What follows the end of a row. With `None`, a finished row goes on until all have finished.
        streamer: Gets each step's tokens, as in transformers.
        kept: For `"scores"` and `"logits"`, if they are to be returned, those of each step so far.
    """

    processors: LogitsProcessors
    do_sample: bool
    pad_token: int | None
    streamer: Any = None
    kept: dict[str, tuple[torch.Tensor, ...]] = field(default_factory=dict)

    def run(
        self, token_ids: np.ndarray, logits: np.ndarray, decoder: SpeculativeDecoder
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search until every row has finished. `logits` come from the prefill of `token_ids`.

        Returns:
            The prompts with their new tokens, and the length at which each row finished.
        """
        is_finished = np.zeros(len(token_ids), bool)
        ends = np.full(len(token_ids), token_ids.shape[1])
        while True:
            self._keep("logits", logits)
            scores = self.processors.apply(token_ids, logits)
            self._keep("scores", scores)
            tokens = select_tokens(scores, self.do_sample, decoder.proposal)
            if self.pad_token is not None:
                tokens[is_finished] = self.pad_token
            token_ids = np.concatenate([token_ids, tokens[:, None]], axis=1)
            ends += ~is_finished
            is_finished |= self.processors.find_finished_rows(token_ids, self.kept.get("scores"))
            if self.streamer is not None:
                self.streamer.put(torch.from_numpy(tokens))
            if is_finished.all():
                break
            progress.report(f"token {token_ids.shape[1]}")
            logits = decoder.advance(token_ids, is_finished & (self.pad_token is not None))
        if self.streamer is not None:
            self.streamer.end()
        return token_ids, ends

    def _keep(self, name: str, array: np.ndarray) -> None:
        if name in self.kept:
            self.kept[name] += (torch.tensor(array),)


def select_tokens(scores: np.ndarray, do_sample: bool, proposal: Proposal | None = None) -> np.ndarray:
    """Pick one token for each row. Sampling uses torch's RNG as transformers does, so a seed gives the same text.

    Only a `proposal` that was itself sampled changes the random numbers, and it keeps the distribution.
    """
    if not do_sample:
        return np.asarray(scores.argmax(axis=-1))
    probabilities = torch.from_numpy(scores).softmax(-1)
    if proposal is not None and proposal.probabilities is not None:
        return sample_with_rejection(probabilities, proposal.probabilities, proposal.tokens)
    return np.asarray(torch.multinomial(probabilities, 1))[:, 0]
