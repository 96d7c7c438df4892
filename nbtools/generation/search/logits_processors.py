"""transformers' logits processors and stopping criteria, applied to arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

Processor = Callable[[np.ndarray, np.ndarray], np.ndarray]

# These only rule tokens out, which they do by way of several copies of the vocabulary. For each: the tokens, and the
# lengths of the text at which they are ruled out.
_BANS: dict[type, Callable[[Any], tuple[Any, Callable[[int], bool]]]] = {
    transformers.MinLengthLogitsProcessor: lambda each: (each.eos_token_id, lambda length: length < each.min_length),
    transformers.MinNewTokensLengthLogitsProcessor: lambda each: (
        each.eos_token_id,
        lambda length: length < each.prompt_length_to_skip + each.min_new_tokens,
    ),
    transformers.SuppressTokensLogitsProcessor: lambda each: (each.suppress_tokens, lambda length: True),
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda each: (
        each.begin_suppress_tokens,
        lambda length: length == each.begin_index,
    ),
}


class LogitsProcessors:
    def __init__(self, processors: Any, criteria: Any, vocab_size: int) -> None:
        self._processors = [_for_arrays(each, vocab_size) for each in processors]
        lengths = [each for each in criteria if type(each) is transformers.MaxLengthCriteria]
        ends = [each for each in criteria if type(each) is transformers.EosTokenCriteria]
        self.are_plain = len(lengths) == 1 and len(lengths) + len(ends) == len(criteria)
        """Whether a text ends only by its length or at an end token, so that `ends` can tell."""
        self._longest = lengths[0].max_length if lengths else None
        self.end_tokens = {token for each in ends for token in each.eos_token_id.flatten().tolist()}

    def scored(self, texts: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The scores of each text's next token, after the processors. `scores` may be written over."""
        for processor in self._processors:
            scores = processor(texts, scores)
        return scores

    def ends(self, tokens: np.ndarray, length: int) -> np.ndarray:
        """Which of `tokens` end their text, if it has `length` with them."""
        is_full = self._longest is not None and length >= self._longest
        found = [is_full or token in self.end_tokens for token in tokens.ravel().tolist()]
        return np.array(found).reshape(tokens.shape)


def chosen(scores: np.ndarray, by_chance: bool) -> np.ndarray:
    """One token for each row. It is drawn as transformers draws it, so that a seed gives the same text."""
    if by_chance:
        return np.asarray(torch.multinomial(torch.from_numpy(scores).softmax(-1), 1))[:, 0]
    return np.asarray(scores.argmax(axis=-1))


def _for_arrays(processor: Any, vocab_size: int) -> Processor:
    if type(processor) not in _BANS:
        return partial(_through_torch, processor)
    tokens, applies = _BANS[type(processor)](processor)
    return partial(
        _banned, np.array([each for each in tokens.flatten().tolist() if 0 <= each < vocab_size], int), applies
    )


def _banned(tokens: np.ndarray, applies: Callable[[int], bool], texts: np.ndarray, scores: np.ndarray) -> np.ndarray:
    if applies(texts.shape[1]):
        scores[:, tokens] = -np.inf
    return scores


def _through_torch(processor: Any, texts: np.ndarray, scores: np.ndarray) -> np.ndarray:
    # A copy, since a user's processor may keep what it was given or what it returns, and ours is written over.
    return np.array(processor(torch.from_numpy(texts), torch.from_numpy(scores)).float().numpy())
