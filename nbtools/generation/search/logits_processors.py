"""transformers' logits processors and stopping criteria, applied to NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers import LogitsProcessor, StoppingCriteria

ArrayProcessor = Callable[[np.ndarray, np.ndarray], np.ndarray]

# These processors only ban tokens, but copy the scores several times to do so, so they are replaced. Each entry reads
# from the processor which tokens it bans, and at which sequence lengths.
_BANS: dict[type, Callable[[Any], tuple[torch.Tensor, Callable[[int], bool]]]] = {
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

# These keep nothing from one call to the next, so they may also see draft tokens that are then rejected.
_STATELESS = {
    *_BANS,
    transformers.EncoderNoRepeatNGramLogitsProcessor,
    transformers.EncoderRepetitionPenaltyLogitsProcessor,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.ExponentialDecayLengthPenalty,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.MinPLogitsWarper,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.WhisperTimeStampLogitsProcessor,
}


class LogitsProcessors:
    """The logits processors and stopping criteria of one call.

    Attributes:
        end_tokens: The tokens that end a sequence.
        stops_by_length_or_eos: Whether there are no other stopping criteria, so that `should_stop` is complete.
    """

    def __init__(
        self, processors: Sequence[LogitsProcessor], criteria: Sequence[StoppingCriteria], vocab_size: int
    ) -> None:
        self._processors = [_adapt_to_arrays(each, vocab_size) for each in processors]
        self._originals, self._criteria, self._vocab_size = processors, criteria, vocab_size
        by_length = [each for each in criteria if type(each) is transformers.MaxLengthCriteria]
        by_eos = [each for each in criteria if type(each) is transformers.EosTokenCriteria]
        self._max_length = by_length[0].max_length if by_length else None
        self.end_tokens = {token for each in by_eos for token in each.eos_token_id.flatten().tolist()}
        self.stops_by_length_or_eos = len(by_length) == 1 and len(by_length) + len(by_eos) == len(criteria)

    def apply(self, token_ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Apply the processors to the scores of each row's next token. `scores` may be overwritten."""
        for processor in self._processors:
            scores = processor(token_ids, scores)
        return scores

    def select_stateless(self) -> LogitsProcessors:
        """Return the processors for a draft model. The others, such as the user's own, see only the final tokens."""
        stateless = [each for each in self._originals if type(each) in _STATELESS]
        return LogitsProcessors(stateless, self._criteria, self._vocab_size)

    def find_finished_rows(self, token_ids: np.ndarray, scores: tuple[torch.Tensor, ...] | None) -> np.ndarray:
        """Tell for each row whether any stopping criterion ends it here. `scores` are those that the call keeps."""
        if self.stops_by_length_or_eos:
            return self.should_stop(token_ids[:, -1], token_ids.shape[1])
        criteria = transformers.StoppingCriteriaList(self._criteria)
        return np.asarray(criteria(torch.from_numpy(token_ids), scores), bool)

    def should_stop(self, tokens: np.ndarray, length: int) -> np.ndarray:
        """Tell for each of `tokens` whether it ends its sequence, which has `length` tokens with it."""
        is_full = self._max_length is not None and length >= self._max_length
        stops = [is_full or token in self.end_tokens for token in tokens.ravel().tolist()]
        return np.array(stops).reshape(tokens.shape)


def _adapt_to_arrays(processor: LogitsProcessor, vocab_size: int) -> ArrayProcessor:
    if type(processor) not in _BANS:
        return partial(_apply_with_torch, processor)
    tokens, applies = _BANS[type(processor)](processor)
    in_vocabulary = np.array([each for each in tokens.flatten().tolist() if 0 <= each < vocab_size], int)
    return partial(_ban_tokens, in_vocabulary, applies)


def _ban_tokens(
    banned: np.ndarray, applies: Callable[[int], bool], token_ids: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    if applies(token_ids.shape[1]):
        scores[:, banned] = -np.inf
    return scores


def _apply_with_torch(processor: LogitsProcessor, token_ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
    # A copy, since a user's processor may keep what it was given or what it returns, and ours is overwritten.
    return np.array(processor(torch.from_numpy(token_ids), torch.from_numpy(scores)).float().numpy())
