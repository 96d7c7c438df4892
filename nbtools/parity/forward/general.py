"""Any model's outputs: as labels or scores if it gives logits, and otherwise as embeddings."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import kl_divergence, softmax
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.embeddings import similarities
from nbtools.parity.forward.naming import name_inputs
from nbtools.parity.measurements import Exhibit

_MOST_LABELS = 5


@dataclass(frozen=True)
class TokenLabel:
    """The top label of one token or frame, on each side."""

    token: str
    expected: str
    actual: str


@dataclass(frozen=True)
class Ranking:
    """One input's likeliest labels, in PyTorch's order. The graph's own top label is always among them."""

    labels: list[str]
    expected: list[float]
    actual: list[float]
    input: str = ""
    tokens: list[TokenLabel] = field(default_factory=list)
    """For a model that labels each token or frame: all of them. The ranking is then that of `token`."""
    token: str = ""
    """The one on which the two sides differ most."""

    @property
    def actual_top(self) -> int:
        """Where the graph's top label stands in `labels`."""
        return int(np.argmax(self.actual))


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels(Exhibit):
    rankings: list[Ranking]
    """One for each input, in their order."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Scores(Exhibit):
    """One number for each input, as from a regression head or a cross-encoder."""

    inputs: list[str]
    expected: list[float]
    actual: list[float]


class GeneralCase(ForwardCase):
    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        logits = None if "embeddings" in expected else expected.get("logits")
        if logits is not None and logits.ndim in (2, 3) and logits.shape[-1] > 1:
            return self._labels(logits, actual["logits"])
        name = next(each for each in ("embeddings", "pooler_output", *expected) if each in expected)
        theirs, ours = np.atleast_1d(expected[name]), np.atleast_1d(actual[name])
        inputs = name_inputs(self, len(theirs))
        found = similarities(expected, actual, name, inputs)
        if logits is None or theirs.size != len(theirs):
            return found
        largest = np.abs(theirs - ours).max()
        return Scores(
            summary=f"Over {format_count(len(inputs), 'input')}, the score is at most {largest:.2g} off.",
            harm=found.harm,
            measure=found.measure,
            inputs=inputs,
            expected=theirs.ravel().tolist(),
            actual=ours.ravel().tolist(),
        )

    def _labels(self, expected: np.ndarray, actual: np.ndarray) -> Labels:
        is_per_token, rankings, kls, agreeing = expected.ndim == 3, [], [], 0
        for row, name in enumerate(name_inputs(self, len(expected))):
            places, tokens = self._tokens(row, expected.shape[:2]) if is_per_token else (np.array([0]), [""])
            theirs, ours = (np.atleast_2d(each[row])[places] for each in (expected, actual))
            kls.append(kl_divergence(theirs, ours))
            agreeing += int((theirs.argmax(-1) == ours.argmax(-1)).sum())
            worst = int(kls[-1].argmax())
            tops = (self._label_names(each.argmax(-1).tolist(), each.shape[-1]) for each in (theirs, ours))
            labelled = [TokenLabel(*each) for each in zip(tokens, *tops, strict=True)] if is_per_token else []
            rankings.append(Ranking(*self._rank(theirs[worst], ours[worst]), name, labelled, tokens[worst]))
        kl = np.concatenate(kls)
        return Labels(
            summary=f"The top label is the same in {agreeing} of {format_count(len(kl), 'prediction')}.",
            harm=float(kl.mean()),
            rankings=rankings,
        )

    def _tokens(self, row: int, shape: tuple[int, ...]) -> tuple[np.ndarray, list[str]]:
        """The places of a row that are not padding, and what stands there."""
        mask, ids = (self.feeds[0].get(name) for name in ("attention_mask", "input_ids"))
        places = np.flatnonzero(mask[row]) if mask is not None and mask.shape == shape else np.arange(shape[1])
        if ids is None or ids.shape != shape or (tokenizer := self.configs.tokenizer) is None:
            return places, [str(place) for place in places]
        return places, [tokenizer.decode([token]).strip() for token in ids[row, places].tolist()]

    def _rank(self, expected: np.ndarray, actual: np.ndarray) -> tuple[list[str], list[float], list[float]]:
        best = list(
            dict.fromkeys([*np.argsort(-expected, kind="stable")[:_MOST_LABELS].tolist(), int(actual.argmax())])
        )
        theirs, ours = (self._probabilities(each)[best].tolist() for each in (expected, actual))
        return self._label_names(best, len(expected)), theirs, ours

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        """A multi-label head judges each label by itself."""
        with suppress(Error):
            if self.configs.labels and getattr(self.configs.model, "problem_type", "") == "multi_label_classification":
                return np.asarray((1 + np.tanh(logits / 2)) / 2)
        return softmax(logits)

    def _label_names(self, indices: list[int], count: int) -> list[str]:
        names, tokenizer = self.configs.labels, self.configs.tokenizer
        if len(names) != count:
            is_vocabulary = tokenizer is not None and len(tokenizer) <= count
            names = {index: tokenizer.decode([index]) for index in indices} if is_vocabulary else {}
        return [str(names.get(index, index)) for index in indices]
