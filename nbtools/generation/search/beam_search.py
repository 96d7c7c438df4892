"""Beam search, with transformers' arithmetic and its order among equal scores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.generation.search.logits_processors import LogitsProcessors

_OUT = np.float32(-1e9)
"""Added to the score of a text that is out of the running."""
_BLOCK = 256


@dataclass(frozen=True)
class Beams:
    """Several texts for each prompt. The arrays start with (prompt, text)."""

    steps: np.ndarray
    """For each step so far, the token and the row that it continued."""
    scores: np.ndarray

    def picked(self, order: np.ndarray) -> Beams:
        prompts = np.arange(len(order))[:, None]
        return Beams(self.steps[prompts, order], self.scores[prompts, order])


class BeamSearch:
    def __init__(self, prompts: np.ndarray, rules: LogitsProcessors, config: Any) -> None:
        """`prompts` has a row for each beam, and `config` is the generation config as transformers has prepared it."""
        self._prompts, self._rules, self._config, self._width = prompts, rules, config, config.num_beams
        ends = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
        # So many that a full set goes on, even if every end token is among each beam's best.
        self._tried = max(2, 1 + len(ends)) * self._width
        self._blank = np.array([(int(config._pad_token_tensor) or ends[0]) if ends else -1, -1])
        shape = len(prompts) // self._width, self._width
        self._running = Beams(np.zeros((*shape, 0, 2), np.int64), np.full(shape, _OUT))
        self._running.scores[:, 0] = 0
        self._kept, self._is_finished = Beams(self._running.steps, np.full(shape, _OUT)), np.zeros(shape, bool)
        self._may_improve = np.ones((shape[0], 1), bool)

    def run(self, logits: np.ndarray, advance: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
        """`logits` are those after the prompts. `advance` gives those after tokens that continue the named rows."""
        with np.errstate(invalid="ignore"):
            while self._step(logits):
                progress.report(f"token {self._prompts.shape[1] + self._running.steps.shape[2]}")
                logits = advance(*self._running.steps[:, :, -1].reshape(-1, 2).T)
        return self._result()

    def _step(self, logits: np.ndarray) -> bool:
        """Whether to go on."""
        tried = self._continuations(logits)
        count = tried.steps.shape[2]
        ends = self._rules.ends(tried.steps[:, :, -1, 0], self._prompts.shape[1] + count)
        going = Beams(tried.steps, tried.scores + ends * _OUT)
        self._running = going.picked(_top(going.scores, self._width))
        self._keep_finished(tried, ends, count)
        self._may_improve &= (self._best_hope(count) > self._score_to_beat()).any(axis=1, keepdims=True)
        has_enough = self._config.early_stopping is True and self._is_finished.all()
        return bool(self._may_improve.any() and not has_enough and not ends.all())

    def _continuations(self, logits: np.ndarray) -> Beams:
        steps, rows = self._running.steps, len(logits)
        texts = np.concatenate([self._prompts, steps[..., 0].reshape(rows, -1)], axis=1)
        scores = self._rules.scored(texts, torch.from_numpy(logits).log_softmax(-1).numpy())
        scores += self._running.scores.reshape(rows, 1)
        scores, prompts = scores.reshape(len(steps), -1), np.arange(len(steps))[:, None]
        best = np.array([_top_of_many(each, self._tried) for each in scores])
        beams, tokens = np.divmod(best, logits.shape[1])
        new = np.stack([tokens, beams + prompts * self._width], axis=-1)
        return Beams(np.concatenate([steps[prompts, beams], new[:, :, None]], axis=2), scores[prompts, best])

    def _keep_finished(self, tried: Beams, ends: np.ndarray, count: int) -> None:
        """A text counts only if it ends among the first `num_beams`, and while its prompt is still open."""
        counts = ends & (np.arange(self._tried) < self._width)
        is_full = self._is_finished.all(axis=1, keepdims=True) & (self._config.early_stopping is True)
        scores = self._by_length(tried.scores, count) + is_full * _OUT + ~self._may_improve * _OUT + ~counts * _OUT
        blanks = np.broadcast_to(self._blank, (*self._is_finished.shape, 1, 2))
        earlier = np.concatenate([self._kept.steps, blanks], axis=2)
        rivals = Beams(np.concatenate([earlier, tried.steps], axis=1), np.hstack([self._kept.scores, scores]))
        order = _top(rivals.scores, self._width)
        self._kept = rivals.picked(order)
        self._is_finished = np.hstack([self._is_finished, counts])[np.arange(len(order))[:, None], order]

    def _best_hope(self, count: int) -> np.ndarray:
        may_grow = self._config.early_stopping == "never" and self._config.length_penalty > 0
        length = self._config.max_length - self._prompts.shape[1] if may_grow else count
        return self._by_length(self._running.scores[:, :1], length)

    def _score_to_beat(self) -> np.ndarray:
        return np.where(self._is_finished, self._kept.scores.min(axis=1, keepdims=True), _OUT)

    def _by_length(self, scores: np.ndarray, length: int) -> np.ndarray:
        return np.asarray(scores / np.float32(length**self._config.length_penalty))

    def _result(self) -> dict[str, np.ndarray]:
        wanted = self._config.num_return_sequences
        steps = np.concatenate(list(self._kept.steps[:, :wanted]))
        steps = steps[:, : (steps[..., 1] >= 0).sum(axis=1).max()]
        return {
            "sequences": np.hstack([self._prompts[:: self._width].repeat(wanted, axis=0), steps[..., 0]]),
            "sequences_scores": self._kept.scores[:, :wanted].flatten(),
            "beam_indices": steps[..., 1].astype(np.int32),
        }


def _top(scores: np.ndarray, count: int) -> np.ndarray:
    return np.asarray(torch.from_numpy(scores).topk(count).indices.numpy())


def _top_of_many(scores: np.ndarray, count: int) -> np.ndarray:
    """`_top`, which has to look only at the few that reach the peaks of the best blocks, unless some are equal."""
    peaks = np.sort(np.maximum.reduceat(scores, np.arange(0, len(scores), _BLOCK)))
    if len(peaks) > count and peaks[-1] > peaks[-count - 1]:
        near = np.flatnonzero(scores >= peaks[-count - 1])
        best = near[np.argsort(-scores[near])[: count + 1]]
        if (scores[best[:-1]] > scores[best[1:]]).all():
            return best[:-1]
    return _top(scores, count)
