"""Compare any model's outputs: as labels or scores if it gives logits, and otherwise as embeddings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbtools.base.errors import Error, explain_errors
from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import cosine_distance, kl_divergence, softmax
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.embeddings import compare_similarities
from nbtools.parity.forward.naming import name_inputs
from nbtools.parity.measurements import Exhibit

_MAX_LABELS = 5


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
    """The token on which the two sides differ most."""

    @property
    def actual_top(self) -> int:
        """The index in `labels` of the graph's top label."""
        return int(np.argmax(self.actual))


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels(Exhibit):
    """The likeliest labels of a classifier, on each side."""

    rankings: list[Ranking]
    """One for each input, in their order."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Scores(Exhibit):
    """One number for each input, as from a regression head or a cross-encoder."""

    inputs: list[str]
    expected: list[float]
    actual: list[float]


class GeneralCase(ForwardCase):
    """The default test case, which infers from the outputs how to show them."""

    def passes(self, inputs: Any, given: dict[str, Any]) -> Sequence[Mapping[str, Any]]:
        """`text_pair=` has the second text of each pair, and `text=` the texts that go with images."""
        if inputs is not None and "text_pair" in given and "input_ids" in self.spec.inputs:
            self.pairs = _pair_texts(inputs, given.pop("text_pair"))
            prepared = self._tokenize(*map(list, zip(*self.pairs, strict=True)))
        elif inputs is not None and "text" in given and {"input_ids", "pixel_values"} <= self.spec.inputs.keys():
            prepared = {**self._tokenize(given.pop("text")), **self.prepare_images(inputs)}
        else:
            return super().passes(inputs, given)
        return [{**{name: each for name, each in prepared.items() if name in self.spec.inputs}, **given}]

    def _tokenize(self, *texts: Any) -> dict[str, Any]:
        """Call the tokenizer itself, which gives a pair its token types."""
        if (tokenizer := self.configs.tokenizer) is None:
            raise Error("This model came with no tokenizer. Pass input_ids=.")
        # A model that was trained with no attention mask, as SigLIP, always saw its texts padded to the full length.
        padding = "longest" if "attention_mask" in tokenizer.model_input_names else "max_length"
        with explain_errors("The texts cannot be tokenized", "Pass plain texts, or one pair at a time."):
            padding = padding if tokenizer.pad_token else "do_not_pad"
            return dict(tokenizer(*texts, padding=padding, padding_side="right", return_tensors="np", verbose=False))

    def exhibit(self, expected: Arrays, actual: Arrays) -> Exhibit:
        logits = None if "embeddings" in expected else expected.get("logits")
        if logits is not None and logits.ndim in (2, 3) and logits.shape[-1] > 1:
            return self._compare_labels(logits, actual["logits"])
        name = next(each for each in ("embeddings", "pooler_output", *expected) if each in expected)
        theirs, ours = np.atleast_1d(expected[name]), np.atleast_1d(actual[name])
        inputs = name_inputs(self, len(theirs))
        as_embeddings = compare_similarities(expected, actual, name, inputs)
        if logits is None or theirs.size != len(theirs):
            return as_embeddings
        largest = np.abs(theirs - ours).max()
        return Scores(
            summary=f"Over {format_count(len(inputs), 'input')}, the score is at most {largest:.2g} off.",
            # The cosine of one score with another would compare only their signs.
            harm=cosine_distance(theirs.ravel(), ours.ravel()),
            measure=as_embeddings.measure,
            inputs=inputs,
            expected=theirs.ravel().tolist(),
            actual=ours.ravel().tolist(),
        )

    def _compare_labels(self, expected: np.ndarray, actual: np.ndarray) -> Labels:
        is_per_token = expected.ndim == 3
        rankings = []
        kls = []
        agreeing = 0
        for row, name in enumerate(name_inputs(self, len(expected))):
            positions, tokens = self.list_tokens(row, expected.shape[:2]) if is_per_token else (np.array([0]), [""])
            theirs, ours = (np.atleast_2d(each[row])[positions] for each in (expected, actual))
            kls.append(kl_divergence(theirs, ours))
            agreeing += int((theirs.argmax(-1) == ours.argmax(-1)).sum())
            worst = int(kls[-1].argmax())
            tops = (self._name_labels(each.argmax(-1).tolist(), each.shape[-1]) for each in (theirs, ours))
            labelled = [TokenLabel(*each) for each in zip(tokens, *tops, strict=True)] if is_per_token else []
            rankings.append(Ranking(*self._rank(theirs[worst], ours[worst]), name, labelled, tokens[worst]))
        kl = np.concatenate(kls)
        return Labels(
            summary=f"The top label is the same in {agreeing} of {format_count(len(kl), 'prediction')}.",
            harm=float(kl.mean()),
            rankings=rankings,
        )

    def list_tokens(self, row: int, shape: tuple[int, ...]) -> tuple[np.ndarray, list[str]]:
        """Return the positions of a row that are not padding, and the token or frame number at each."""
        mask, ids = (self.feeds[0].get(name) for name in ("attention_mask", "input_ids"))
        positions = np.flatnonzero(mask[row]) if mask is not None and mask.shape == shape else np.arange(shape[1])
        if ids is None or ids.shape != shape or (tokenizer := self.configs.tokenizer) is None:
            return positions, [str(position) for position in positions]
        return positions, [tokenizer.decode([token]).strip() for token in ids[row, positions].tolist()]

    def _rank(self, expected: np.ndarray, actual: np.ndarray) -> tuple[list[str], list[float], list[float]]:
        """Return the top labels' names, their probabilities in PyTorch, and those in the graph."""
        best = list(dict.fromkeys([*np.argsort(-expected, kind="stable")[:_MAX_LABELS].tolist(), int(actual.argmax())]))
        theirs, ours = (self._compute_probabilities(each)[best].tolist() for each in (expected, actual))
        return self._name_labels(best, len(expected)), theirs, ours

    def _compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Apply a sigmoid for a multi-label head, and a softmax for any other."""
        with suppress(Error):
            if self.configs.labels and getattr(self.configs.model, "problem_type", "") == "multi_label_classification":
                return np.asarray((1 + np.tanh(logits / 2)) / 2)
        return softmax(logits)

    def _name_labels(self, indices: list[int], count: int) -> list[str]:
        """Name each index by the config's labels, else by the tokenizer's vocabulary, else by its number."""
        names = self.configs.labels
        tokenizer = self.configs.tokenizer
        if len(names) != count:
            is_vocabulary = tokenizer is not None and len(tokenizer) <= count
            names = {index: tokenizer.decode([index]) for index in indices} if is_vocabulary else {}
        return [str(names.get(index, index)) for index in indices]


def _pair_texts(first: Any, second: Any) -> list[tuple[str, str]]:
    """Pair two lists of texts. A single text goes with each of the others."""
    sides = [list(each) if isinstance(each, list | tuple) else [each] for each in (first, second)]
    if not all(side and all(isinstance(text, str) and text.strip() for text in side) for side in sides):
        raise Error("Each side of a pair is a text that is not empty, or a list of them. Fill in both.")
    count = max(map(len, sides))
    if any(len(side) not in (1, count) for side in sides):
        raise Error(f"{len(sides[0])} texts cannot be paired with {len(sides[1])}. Give as many of each, or just one.")
    return list(zip(*(side * (count // len(side)) for side in sides), strict=True))
