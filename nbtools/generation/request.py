"""One call of `generate`, checked, in a form that the ONNX model and the PyTorch model both take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Request:
    inputs: Mapping[str, np.ndarray]
    """The model's tensors, under its own keywords."""
    given: Mapping[str, Any]
    """The settings to pass on."""
    settings: Mapping[str, Any]
    """All that is in force, the model's own settings included."""
    prompt: np.ndarray | None
    """The tokens that the decoder starts from; `None` where that is only its start token."""
    may_take_turns: bool = False
    """Whether rows beyond the slots of a static cache get further buffers, so that parity can try any batch."""

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values())))

    @property
    def uses_beams(self) -> bool:
        return bool(self.settings.get("num_beams", 1) > 1)

    @property
    def sequences(self) -> int:
        """How many rows the decoder runs."""
        return self.rows * int(max(self.settings.get("num_beams", 1), self.settings.get("num_return_sequences", 1)))

    def arguments(self) -> dict[str, Any]:
        return {**self.given, **{name: torch.tensor(array) for name, array in self.inputs.items()}}

    def prompt_width(self, sequences: np.ndarray) -> int:
        """How many tokens of `sequences` were not generated. transformers adds a start token where one is missing."""
        return 1 if self.prompt is None else self.prompt.shape[1] + int(sequences[0, 0] != self.prompt[0, 0])

    def new_tokens(self, sequences: np.ndarray) -> list[list[int]]:
        """What follows each prompt, up to its end token. The padding after that may be an ordinary token."""
        new = sequences[:, self.prompt_width(sequences) :]
        is_end = np.isin(new, self.settings.get("eos_token_id", []))
        return [
            row[: ends.argmax() + 1 if ends.any() else None].tolist() for row, ends in zip(new, is_end, strict=True)
        ]
