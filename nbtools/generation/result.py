"""What `generate` returns.

What `generate_many` returns.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nbtools.base.arguments import to_python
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
    reached_limit: list[bool] | None = None
    """For each row, whether it was cut at the length limit, and did not come to an end of its own."""

    def plot(self, row: int = 0) -> Figure:
        """Whisper, with `return_token_timestamps=True`: the tokens against the audio, over the cross-attention."""
        figure: Figure = present("figure", self, to_python(row))
        return figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sound(Generation):
    """Speech or music. `sequences` holds MusicGen's codes, as (batch, codebook, frame), and nothing for SpeechT5."""

    text: list[str] | None = None
    audio: np.ndarray | None
    """In the shape that transformers returns; `None` for speech with no vocoder."""
    sampling_rate: int | None
    audio_lengths: list[int] | None
    """How many samples of each row are not padding."""
    spectrogram: np.ndarray | None = None
    """SpeechT5: what the vocoder reads, in the shape that transformers returns without one."""
    spectrogram_lengths: list[int] | None = None

    @property
    def clips(self) -> list[np.ndarray]:
        """Each row's sound without its padding, as (channel, sample)."""
        if self.audio is None or self.audio_lengths is None:
            return []
        rows = self.audio.reshape(len(self.sequences), -1, self.audio.shape[-1])
        return [row[:, :length] for row, length in zip(rows, self.audio_lengths, strict=True)]

    @property
    def mels(self) -> list[np.ndarray]:
        """Each row's spectrogram without its padding, as (frame, mel bin)."""
        if self.spectrogram is None or self.spectrogram_lengths is None:
            return []
        rows = self.spectrogram.reshape(-1, *self.spectrogram.shape[-2:])
        return [row[:length] for row, length in zip(rows, self.spectrogram_lengths, strict=True)]


@dataclass(frozen=True)
class Stay:
    """Where and when one prompt ran: in the steps from `start` up to, but not including, `end`."""

    slot: int
    start: int
    end: int
    label: str


class Generations(Displayable, list[Generation]):
    """One result for each prompt, in their order."""

    def __init__(self, results: Iterable[Generation], stays: Iterable[Stay], slots: int) -> None:
        super().__init__(results)
        self.stays = list(stays)
        """For each prompt, its `.slot`, and the steps of the decoder from `.start` to `.end`."""
        self.slots = slots

    @property
    def steps(self) -> int:
        """How often the step graph ran."""
        return max(stay.end for stay in self.stays)

    @property
    def use(self) -> float:
        """The share of slots that held a prompt, over all steps."""
        return sum(stay.end - stay.start for stay in self.stays) / max(1, self.slots * self.steps)

    def plot(self) -> Figure:
        """Which prompt held each slot at each step."""
        figure: Figure = present("figure", self)
        return figure
