"""The results of `generate` and `generate_many`."""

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
    """One stretch of speech in a transcript with timestamps.

    Attributes:
        start: When it begins, in seconds from the start of the recording.
        end: When it ends, in seconds.
        text: What was said.
    """

    start: float
    end: float
    text: str


@dataclass(frozen=True, eq=False)
class Alignment:
    """One recording's tokens aligned with its audio, as `Generation.plot` draws them.

    Attributes:
        tokens: The text of each spoken token.
        times: The time of each token, in seconds.
        spectrogram: The encoder's input without padding, as (mel bin, frame).
        seconds_per_frame: The duration of one frame.
        attention: The cross-attention, as (token, frame). `None` after beam search, which does not keep it.
    """

    tokens: list[str]
    times: np.ndarray
    spectrogram: np.ndarray
    seconds_per_frame: float
    attention: np.ndarray | None


@dataclass(frozen=True, eq=False)
class DraftTrace:
    """What speculative decoding drafted for one sequence, as `Generation.plot` draws it.

    Attributes:
        tokens: The text of each new token, or its id for a model with no tokenizer.
        draft_tokens: The text of the draft token that each was checked against. `None` where nothing was drafted.
        accepted: For each new token, whether it is an accepted draft token.
        draft_lengths: For each pass of the model after the prefill, how many draft tokens it was given.
        acceptance_rate: The fraction of the checked draft tokens that were accepted. `None` if there were none.
    """

    tokens: list[str]
    draft_tokens: list[str | None]
    accepted: np.ndarray
    draft_lengths: list[int]

    @property
    def acceptance_rate(self) -> float | None:
        """The fraction of the checked draft tokens that were accepted. Those after a rejected one are not checked."""
        checked = sum(token is not None for token in self.draft_tokens)
        return int(self.accepted.sum()) / checked if checked else None


@dataclass(frozen=True, eq=False, repr=False)
class Generation(Displayable):
    """The result of `generate`. A field that does not apply to the call is `None`.

    Attributes:
        sequences: The token ids as transformers returns them, the prompt included.
        text: The new text of each sequence. `None` for a model with no tokenizer.
        sequences_scores: In beam search, the final score of each returned sequence.
        scores: With `output_scores=True`, each step's scores after the logits processors.
        logits: With `output_logits=True`, each step's raw logits.
        beam_indices: In beam search, the beam that each token of each sequence continued.
        language: In speech recognition, the language of each recording, as given or as detected.
        segments: In speech recognition with timestamps, the `Segment`s of each recording.
        token_timestamps: With `return_token_timestamps=True`, the time of each entry of `sequences`, in seconds.
        alignments: With `return_token_timestamps=True`, what `plot` draws for each sequence.
        reached_limit: For each row, whether it was cut at the token limit and did not end by itself.
        drafts: With `assistant_model` or `prompt_lookup_num_tokens`, a `DraftTrace` for each sequence. In speech
            recognition there is one for each window of audio, in the order in which they were decoded.
    """

    sequences: np.ndarray
    text: list[str] | None
    sequences_scores: np.ndarray | None = None
    scores: tuple[np.ndarray, ...] | None = None
    logits: tuple[np.ndarray, ...] | None = None
    beam_indices: np.ndarray | None = None
    language: list[str] | None = None
    segments: list[list[Segment]] | None = None
    token_timestamps: np.ndarray | None = None
    alignments: list[Alignment] | None = None
    reached_limit: list[bool] | None = None
    drafts: list[DraftTrace] | None = None

    def plot(self, row: int = 0) -> Figure:
        """Plot which draft tokens were accepted, or a transcript's tokens against the audio.

        Args:
            row: The index of the sequence to plot.

        Returns:
            A matplotlib figure.

        Raises:
            Error: If the result has neither `drafts` nor token timestamps.
        """
        figure: Figure = present("figure", self, to_python(row))
        return figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sound(Generation):
    """The result of `generate` for a model that makes speech or music.

    Attributes:
        audio: The waveforms, in the shape that transformers returns. `None` for speech with no vocoder.
        sampling_rate: The samples per second of `audio`.
        audio_lengths: For each row, how many samples are not padding.
        clips: Each row's waveform without its padding, as (channel, sample).
        spectrogram: For speech, the vocoder's input, in the shape that transformers returns without a vocoder.
        spectrogram_lengths: For each row, how many frames are not padding.
        sequences: The audio codec's tokens, as (batch, codebook, frame). Empty for a model that predicts a spectrogram.
        reached_limit: For each row, whether it was cut at the length limit and did not end by itself.
    """

    text: list[str] | None = None
    audio: np.ndarray | None
    sampling_rate: int | None
    audio_lengths: list[int] | None
    spectrogram: np.ndarray | None = None
    spectrogram_lengths: list[int] | None = None

    @property
    def clips(self) -> list[np.ndarray]:
        """Each row's waveform without its padding, as (channel, sample)."""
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
    """Where and when one prompt of `generate_many` ran.

    Attributes:
        slot: The slot of the static KV cache that held it.
        start: Its first decode step.
        end: The step after its last one.
        label: Its text, or an empty string if it was not given as text.
    """

    slot: int
    start: int
    end: int
    label: str


class Generations(Displayable, list[Generation]):
    """The result of `generate_many`: a list with one `Generation` for each prompt, in the order of the prompts.

    Attributes:
        stays: For each prompt, a `Stay` that says in which slot and during which decode steps it ran.
        slots: The number of slots in the static KV cache.
        steps: The number of decode steps that were run.
        use: The fraction of slots that held a prompt, averaged over all steps.
    """

    def __init__(self, results: Iterable[Generation], stays: Iterable[Stay], slots: int) -> None:
        super().__init__(results)
        self.stays = list(stays)
        self.slots = slots

    @property
    def steps(self) -> int:
        """The number of decode steps that were run."""
        return max(stay.end for stay in self.stays)

    @property
    def use(self) -> float:
        """The fraction of slots that held a prompt, averaged over all steps."""
        return sum(stay.end - stay.start for stay in self.stays) / max(1, self.slots * self.steps)

    def plot(self) -> Figure:
        """Plot which prompt held each slot at each decode step.

        Returns:
            A matplotlib figure.
        """
        figure: Figure = present("figure", self)
        return figure
