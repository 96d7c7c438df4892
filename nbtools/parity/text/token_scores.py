"""Reduce two sides' logits to a few numbers for each position, so that no logits have to be kept."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from nbtools.base.errors import Error

# Small enough for the copies in float64 to stay in the processor's cache.
_CHUNK_SIZE = 2**18


class TokenScores(NamedTuple):
    """Each array has an entry for each position."""

    kl: np.ndarray
    expected_top: np.ndarray
    actual_top: np.ndarray
    expected_nll: np.ndarray
    actual_nll: np.ndarray
    """The negative log-likelihood of each target token. There may be fewer targets than positions."""


def score_tokens(expected: np.ndarray, actual: np.ndarray, targets: np.ndarray | None = None) -> TokenScores:
    """Compare logits of shape (positions, vocabulary). One that is not a number counts as infinitely wrong.

    This uses torch, which is several times faster at it than NumPy.
    """
    if expected.shape[-1] != actual.shape[-1]:
        raise Error(
            f"The reference has {expected.shape[-1]} tokens and the graph {actual.shape[-1]}. Pass its own model."
        )
    targets = np.zeros(0, np.int64) if targets is None else targets
    rows = max(1, _CHUNK_SIZE // expected.shape[-1])
    chunks = []
    for start in range(0, len(expected), rows):
        log_p, log_q = (
            torch.tensor(logits[start : start + rows], dtype=torch.float64).log_softmax(-1)
            for logits in (expected, actual)
        )
        kl = torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum(-1)
        wanted = targets[start : start + rows]
        chunks.append([kl.numpy(), *(-each.numpy()[np.arange(len(wanted)), wanted] for each in (log_p, log_q))])
    kl, theirs, ours = (
        np.nan_to_num(np.concatenate(each), nan=np.inf, posinf=np.inf).clip(min=0) for each in zip(*chunks, strict=True)
    )
    return TokenScores(kl, expected.argmax(-1), actual.argmax(-1), theirs, ours)
