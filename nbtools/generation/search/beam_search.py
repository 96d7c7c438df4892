"""Beam search on NumPy arrays, with transformers' arithmetic and its order among equal scores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from transformers import GenerationConfig

from nbtools.base import progress
from nbtools.compat.transformers_generation import get_eos_token_ids, get_pad_token_id
from nbtools.generation.search.logits_processors import LogitsProcessors

_EXCLUDED = np.float32(-1e9)
"""Added to the score of a hypothesis to rule it out, as transformers does."""
_BLOCK = 256
"""How many scores share one maximum in `_top_k_by_blocks`."""


@dataclass(frozen=True)
class Hypotheses:
    """Several candidate sequences for each prompt.

    Attributes:
        steps: (prompt, hypothesis, step, 2): the token of each step so far, and the decoder row that it continued.
        scores: (prompt, hypothesis).
    """

    steps: np.ndarray
    scores: np.ndarray

    def select(self, order: np.ndarray) -> Hypotheses:
        """Take, for each prompt, the hypotheses that its row of `order` names."""
        prompts = np.arange(len(order))[:, None]
        return Hypotheses(self.steps[prompts, order], self.scores[prompts, order])


class NumpyBeamSearch:
    """One beam search. `prompts` has a row for each beam, and `config` is as transformers has prepared it."""

    def __init__(self, prompts: np.ndarray, processors: LogitsProcessors, config: GenerationConfig) -> None:
        self._prompts = prompts
        self._processors = processors
        self._config = config
        self._num_beams = config.num_beams
        end_tokens = get_eos_token_ids(config)
        # Enough that a full set of beams goes on, even if every end token is among each beam's best.
        self._num_candidates = max(2, 1 + len(end_tokens)) * self._num_beams
        self._padding_step = np.array([(get_pad_token_id(config) or end_tokens[0]) if end_tokens else -1, -1])
        shape = len(prompts) // self._num_beams, self._num_beams
        self._running = Hypotheses(np.zeros((*shape, 0, 2), np.int64), np.full(shape, _EXCLUDED))
        self._running.scores[:, 0] = 0
        self._best = Hypotheses(self._running.steps, np.full(shape, _EXCLUDED))
        self._is_finished = np.zeros(shape, bool)
        self._may_improve = np.ones((shape[0], 1), bool)

    def run(
        self, logits: np.ndarray, decode_step: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Search to the end, and return the fields of transformers' output.

        `logits` come from the prefill. `decode_step` maps tokens and the rows they continue to the next logits.
        """
        with np.errstate(invalid="ignore"):
            while self._step(logits):
                progress.report(f"token {self._prompts.shape[1] + self._running.steps.shape[2]}")
                logits = decode_step(*self._running.steps[:, :, -1].reshape(-1, 2).T)
        return self._build_result()

    def _step(self, logits: np.ndarray) -> bool:
        """Extend the beams by one token, and return whether the search goes on."""
        candidates = self._find_candidates(logits)
        length = candidates.steps.shape[2]
        stops = self._processors.should_stop(candidates.steps[:, :, -1, 0], self._prompts.shape[1] + length)
        unfinished = Hypotheses(candidates.steps, candidates.scores + stops * _EXCLUDED)
        self._running = unfinished.select(_top_k(unfinished.scores, self._num_beams))
        self._keep_finished(candidates, stops, length)
        self._may_improve &= (self._best_possible_score(length) > self._score_to_beat()).any(axis=1, keepdims=True)
        has_enough = self._config.early_stopping is True and self._is_finished.all()
        return bool(self._may_improve.any() and not has_enough and not stops.all())

    def _find_candidates(self, logits: np.ndarray) -> Hypotheses:
        """Find the best one-token continuations of each prompt's running beams."""
        steps = self._running.steps
        token_ids = np.concatenate([self._prompts, steps[..., 0].reshape(len(logits), -1)], axis=1)
        scores = self._processors.apply(token_ids, torch.from_numpy(logits).log_softmax(-1).numpy())
        scores += self._running.scores.reshape(len(logits), 1)
        scores = scores.reshape(len(steps), -1)
        best = np.array([_top_k_by_blocks(each, self._num_candidates) for each in scores])
        beams, tokens = np.divmod(best, logits.shape[1])
        prompts = np.arange(len(steps))[:, None]
        new_step = np.stack([tokens, beams + prompts * self._num_beams], axis=-1)
        return Hypotheses(np.concatenate([steps[prompts, beams], new_step[:, :, None]], axis=2), scores[prompts, best])

    def _keep_finished(self, candidates: Hypotheses, stops: np.ndarray, length: int) -> None:
        """Merge finished candidates into the best so far: those among the top `num_beams` of a prompt still open."""
        is_eligible = stops & (np.arange(self._num_candidates) < self._num_beams)
        is_full = self._is_finished.all(axis=1, keepdims=True) & (self._config.early_stopping is True)
        scores = self._apply_length_penalty(candidates.scores, length)
        scores = scores + is_full * _EXCLUDED + ~self._may_improve * _EXCLUDED + ~is_eligible * _EXCLUDED
        padding = np.broadcast_to(self._padding_step, (*self._is_finished.shape, 1, 2))
        earlier = np.concatenate([self._best.steps, padding], axis=2)
        merged = Hypotheses(np.concatenate([earlier, candidates.steps], axis=1), np.hstack([self._best.scores, scores]))
        order = _top_k(merged.scores, self._num_beams)
        self._best = merged.select(order)
        self._is_finished = np.hstack([self._is_finished, is_eligible])[np.arange(len(order))[:, None], order]

    def _best_possible_score(self, length: int) -> np.ndarray:
        if self._config.early_stopping == "never" and self._config.length_penalty > 0:
            length = self._config.max_length - self._prompts.shape[1]
        return self._apply_length_penalty(self._running.scores[:, :1], length)

    def _score_to_beat(self) -> np.ndarray:
        return np.where(self._is_finished, self._best.scores.min(axis=1, keepdims=True), _EXCLUDED)

    def _apply_length_penalty(self, scores: np.ndarray, length: int) -> np.ndarray:
        return np.asarray(scores / np.float32(length**self._config.length_penalty))

    def _build_result(self) -> dict[str, np.ndarray]:
        returned = self._config.num_return_sequences
        steps = np.concatenate(list(self._best.steps[:, :returned]))
        steps = steps[:, : (steps[..., 1] >= 0).sum(axis=1).max()]
        return {
            "sequences": np.hstack([self._prompts[:: self._num_beams].repeat(returned, axis=0), steps[..., 0]]),
            "sequences_scores": self._best.scores[:, :returned].flatten(),
            "beam_indices": steps[..., 1].astype(np.int32),
        }


def _top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the `k` largest scores, from torch so that ties break as in transformers."""
    return np.asarray(torch.from_numpy(scores).topk(k).indices.numpy())


def _top_k_by_blocks(scores: np.ndarray, k: int) -> np.ndarray:
    """Compute `_top_k` of a long row by sorting only the scores that reach the best blocks' maxima, barring ties."""
    maxima = np.sort(np.maximum.reduceat(scores, np.arange(0, len(scores), _BLOCK)))
    if len(maxima) > k and maxima[-1] > maxima[-k - 1]:
        contenders = np.flatnonzero(scores >= maxima[-k - 1])
        best = contenders[np.argsort(-scores[contenders])[: k + 1]]
        if (scores[best[:-1]] > scores[best[1:]]).all():
            return best[:-1]
    return _top_k(scores, k)
