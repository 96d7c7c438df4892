"""Several tokens for one reading of the weights, where a text repeats words from its prompt or from itself.

A step is bound by that reading, so a few guessed tokens ride along for little. The search still chooses each token
from its own logits: a right guess only means that those are there already.
"""

from __future__ import annotations

import numpy as np

from nbtools.runtime.decoder import Decoder

GUESSES = (1, 3, 5)
"""How many tokens to guess after a match of one, two, or three. On a CPU, five more make a step a fifth longer."""


class PromptLookup:
    """Takes the place of `Decoding.advance` for a single text, which may grow to `longest` tokens."""

    def __init__(self, decoding: Decoder, text: np.ndarray, longest: int) -> None:
        self._decoding, self._text, self._longest = decoding, text, longest
        self._ready: list[tuple[int, np.ndarray]] = []
        """The guesses that are in the cache, each with the logits after it."""

    def advance(self, tokens: np.ndarray) -> np.ndarray:
        self._text = np.append(self._text, tokens)
        if not (self._ready and self._ready[0][0] == tokens.item()):
            self._decoding.roll_back(len(self._ready))
            # The last token of all is never fed.
            fed = np.append(tokens, guessed(self._text)[: self._longest - 1 - len(self._text)])
            self._ready = list(zip(fed.tolist(), self._decoding.advance(fed[None])[0], strict=True))
        return self._ready.pop(0)[1][None, None]


def guessed(text: np.ndarray) -> np.ndarray:
    """What followed when `text` last ended as it does now. The longer that match, the more is guessed."""
    followers, count = np.arange(1, len(text)), 0
    for back, guesses in enumerate(GUESSES[: len(text) - 1], 1):
        far_enough = followers[followers >= back]
        if not (matching := far_enough[text[far_enough - back] == text[-back]]).size:
            break
        followers, count = matching, guesses
    return np.resize(text[followers[-1] :], count)
