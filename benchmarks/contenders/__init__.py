"""One module for each tool, which runs in a process of its own.

`convert(model, folder, variant)` writes the tool's files. `load(model, folder, variant)` returns a function from a
`Task` to its new tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

WHISPER_PREFIX = [50258, 50259, 50359, 50363]
"""English, to be transcribed, with no timestamps."""


@dataclass(frozen=True)
class Task:
    source: np.ndarray
    """A batch of one: token ids, or Whisper's features."""
    new: int
    beams: int

    def keywords(self) -> dict[str, Any]:
        """For transformers' `generate`."""
        import torch

        source = torch.from_numpy(self.source)
        search = {"min_new_tokens": self.new, "max_new_tokens": self.new, "num_beams": self.beams, "do_sample": False}
        if self.source.ndim == 3:
            return {"input_features": source, "language": "en", "task": "transcribe", **search}
        return {"input_ids": source, "attention_mask": torch.ones_like(source), **search}


@dataclass(frozen=True)
class Load:
    """The request to load the model anew, and then to run these tasks untimed."""

    warm_up: Sequence[Task] = ()


Generate = Callable[[Task], list[int]]


def kind_of(model: str) -> str:
    """What transformers and optimum call the model's head."""
    return "SpeechSeq2Seq" if "whisper" in model else "Seq2SeqLM" if "t5" in model else "CausalLM"
