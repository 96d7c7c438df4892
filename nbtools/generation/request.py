"""One validated call of `generate`, and how to read the sequences that it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbtools.data.generation_settings import DEFAULT_NEW_TOKENS

_OTHER_STOPPING_CRITERIA = ("stop_strings", "stopping_criteria", "max_time")


@dataclass(frozen=True)
class Request:
    """A validated call of `generate`, in a form that both an adapter and the PyTorch model take.

    Attributes:
        inputs: The model's input tensors, under its own keywords.
        given: The settings to pass on to `generate`.
        settings: All effective settings, including those of the model's generation config.
        prompt: The token ids that the decoder starts from, or `None` if it starts from its start token alone.
        may_take_turns: Whether rows beyond a static cache's slots get further buffers, so parity can try any batch.
    """

    inputs: Mapping[str, np.ndarray]
    given: Mapping[str, Any]
    settings: Mapping[str, Any]
    prompt: np.ndarray | None
    may_take_turns: bool = False

    @property
    def rows(self) -> int:
        """The batch size of the inputs."""
        return len(next(iter(self.inputs.values())))

    @property
    def uses_beams(self) -> bool:
        return bool(self.settings.get("num_beams", 1) > 1)

    @property
    def sequences(self) -> int:
        """The batch size of the decoder: one row for each beam or returned sequence of each input."""
        return self.rows * int(max(self.settings.get("num_beams", 1), self.settings.get("num_return_sequences", 1)))

    def arguments(self) -> dict[str, Any]:
        """Build the keywords for transformers' `generate`."""
        return {**self.given, **{name: torch.tensor(array) for name, array in self.inputs.items()}}

    def prompt_width(self, sequences: np.ndarray) -> int:
        """Count the columns of `sequences` that were not generated. transformers adds a missing start token."""
        return 1 if self.prompt is None else self.prompt.shape[1] + int(sequences[0, 0] != self.prompt[0, 0])

    def new_tokens(self, sequences: np.ndarray) -> list[list[int]]:
        """Return each row's new tokens, up to and including its end token. The pad token may be an ordinary one."""
        new = sequences[:, self.prompt_width(sequences) :]
        is_end = np.isin(new, self.settings.get("eos_token_id", []))
        return [
            row[: ends.argmax() + 1 if ends.any() else None].tolist() for row, ends in zip(new, is_end, strict=True)
        ]

    def get_max_new_tokens(self, prompt_width: int) -> int:
        """Return the limit on new tokens after a prompt of that width, whichever setting gives it."""
        max_length = self.settings.get("max_length", prompt_width + DEFAULT_NEW_TOKENS)
        return int(self.settings.get("max_new_tokens") or max_length - prompt_width)

    def has_reached_limit(self, new_tokens: Sequence[int], prompt_width: int) -> bool:
        """Tell whether one row of `new_tokens()` was cut at the token limit, and did not end by itself."""
        is_full = len(new_tokens) >= self.get_max_new_tokens(prompt_width)
        if np.isin(new_tokens[-1:], self.settings.get("eos_token_id", [])).any():
            # BART and Marian put an end token in the last position, whether or not the text was done.
            return is_full and bool(np.isin(new_tokens[-1], self.settings.get("forced_eos_token_id", [])))
        if any(self.settings.get(name) for name in _OTHER_STOPPING_CRITERIA):
            return is_full and new_tokens[-1] != self.settings.get("pad_token_id")
        return True
