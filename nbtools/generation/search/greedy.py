"""Greedy search and sampling, which keep one sequence for each row."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from nbtools.base import progress
from nbtools.generation.search.logits_processors import LogitsProcessors


def run_greedy_or_sampling(
    token_ids: np.ndarray,
    logits: np.ndarray,
    decode_step: Callable[[np.ndarray], np.ndarray],
    processors: LogitsProcessors,
    do_sample: bool,
    pad_token: int | None,
) -> np.ndarray:
    """Run greedy search or sampling until every row has finished, and return the prompts with their new tokens.

    `logits` come from the prefill of `token_ids`. `decode_step` takes one token for each row and gives the next logits.
    """
    is_finished = np.zeros(len(token_ids), bool)
    while True:
        tokens = select_tokens(processors.apply(token_ids, logits), do_sample)
        if pad_token is not None:
            tokens[is_finished] = pad_token
        token_ids = np.concatenate([token_ids, tokens[:, None]], axis=1)
        is_finished |= processors.should_stop(tokens, token_ids.shape[1])
        if is_finished.all():
            return token_ids
        progress.report(f"token {token_ids.shape[1]}")
        logits = decode_step(tokens)


def select_tokens(scores: np.ndarray, do_sample: bool) -> np.ndarray:
    """Pick one token for each row. Sampling uses torch's RNG as transformers does, so a seed gives the same text."""
    if do_sample:
        return np.asarray(torch.multinomial(torch.from_numpy(scores).softmax(-1), 1))[:, 0]
    return np.asarray(scores.argmax(axis=-1))
