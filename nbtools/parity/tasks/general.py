"""Any model's outputs: as labels if it gives logits, and otherwise as embeddings."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbtools.base.wording import counted
from nbtools.parity.measurements import Exhibit, kl_divergence, probabilities
from nbtools.parity.tasks.embeddings import similarities
from nbtools.parity.tasks.trial import ForwardTrial
from nbtools.runtime.feeding import Arrays

_MOST_ROWS = 4
_MOST_LABELS = 5


@dataclass(frozen=True)
class Ranking:
    """One input's likeliest labels, in PyTorch's order."""

    labels: list[str]
    expected: list[float]
    actual: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels(Exhibit):
    rankings: list[Ranking]


class GeneralTrial(ForwardTrial):
    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        logits = expected.get("logits")
        if "embeddings" not in expected and logits is not None and logits.ndim in (2, 3) and logits.shape[-1] > 1:
            return self._labels(self._real(logits), self._real(actual["logits"]))
        name = next(each for each in ("embeddings", "pooler_output", *expected) if each in expected)
        return similarities(expected, actual, name)

    def _real(self, logits: np.ndarray) -> np.ndarray:
        mask = self.feeds[0].get("attention_mask")
        is_per_token = mask is not None and mask.shape == logits.shape[:-1]
        return logits[mask == 1] if is_per_token else logits.reshape(-1, logits.shape[-1])

    def _labels(self, expected: np.ndarray, actual: np.ndarray) -> Labels:
        kl, agreeing = kl_divergence(expected, actual), int((expected.argmax(-1) == actual.argmax(-1)).sum())
        shown = np.sort(np.argsort(-kl, kind="stable")[:_MOST_ROWS])
        return Labels(
            summary=f"The top label is the same in {agreeing} of {counted(len(kl), 'prediction')}.",
            harm=float(kl.mean()),
            rankings=[self._ranking(probabilities(expected[row]), probabilities(actual[row])) for row in shown],
        )

    def _ranking(self, expected: np.ndarray, actual: np.ndarray) -> Ranking:
        best, tokenizer = np.argsort(-expected)[:_MOST_LABELS].tolist(), self.configs.tokenizer
        names = self.configs.labels
        if len(names) != len(expected):
            is_vocabulary = tokenizer is not None and len(tokenizer) <= len(expected)
            names = {index: tokenizer.decode([index]) for index in best} if is_vocabulary else {}
        return Ranking([str(names.get(at, at)) for at in best], expected[best].tolist(), actual[best].tolist())
