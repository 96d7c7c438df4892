"""What `generate` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nbtools.base.display import Displayable, present

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str


@dataclass(frozen=True, eq=False)
class Alignment:
    """One recording's tokens in time."""

    tokens: list[str]
    times: np.ndarray
    spectrogram: np.ndarray
    seconds_per_frame: float
    attention: np.ndarray | None
    """Where each token looked, as (token, frame). Beam search keeps no such record for its result."""


@dataclass(frozen=True, eq=False, repr=False)
class Generation(Displayable):
    sequences: np.ndarray
    """The tokens as transformers returns them, the prompt included."""
    text: list[str] | None
    """The new text of each sequence; `None` for a model with no tokenizer."""
    sequences_scores: np.ndarray | None = None
    """The final score of each beam."""
    scores: tuple[np.ndarray, ...] | None = None
    """With `output_scores=True`: each step's scores, after the logits processors."""
    logits: tuple[np.ndarray, ...] | None = None
    """With `output_logits=True`: each step's raw logits."""
    beam_indices: np.ndarray | None = None
    language: list[str] | None = None
    """Whisper: the language of each recording, as given or as detected."""
    segments: list[list[Segment]] | None = None
    """Whisper, with timestamps: the stretches of speech in each recording."""
    token_timestamps: np.ndarray | None = None
    """Whisper, with `return_token_timestamps=True`: the time of each entry of `sequences`, in seconds."""
    alignments: list[Alignment] | None = None

    def plot(self, row: int = 0) -> Figure:
        """Whisper, with `return_token_timestamps=True`: the tokens against the audio, over the cross-attention."""
        figure: Figure = present("figure", self, row)
        return figure
