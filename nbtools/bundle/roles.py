"""What each input and output of a graph is for. The runtime and the surgeries read these, never names."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal


class Role(StrEnum):
    TOKENS = "tokens"
    MASK = "mask"
    POSITIONS = "positions"
    PAST = "past"
    PRESENT = "present"
    LOGITS = "logits"
    LAST_LOGITS = "last_logits"
    ENCODER_INPUT = "source"
    """What an encoder reads: tokens, audio features or pixels."""
    ENCODER_MASK = "source_mask"
    ENCODED = "encoded"
    CROSS = "cross"
    """Cross-attention keys and values, computed once for each source."""
    CROSS_ATTENTION = "cross_attention"
    BRANCH = "branch"
    """Whether a merged decoder is to use its cache inputs."""
    LOGITS_TO_KEEP = "logits_to_keep"
    """For how many of the last positions logits are wanted. The default, 0, means all."""
    PAST_LENGTH = "past_length"
    """How much of a shared buffer is filled. With this input, each past and its present are one buffer."""
    INDIRECTION = "indirection"
    """For each beam and position, the beam whose row of the buffer holds that entry."""
    BEAM_WIDTH = "beam_width"
    CACHE_POSITIONS = "cache_positions"
    """Where each row of a static cache writes its next entry."""
    LARGEST_POSITION = "largest_position"
    """For longrope and dynamic RoPE in a static cache: the largest position of a batch that runs in several passes."""
    SLOT = "slot"
    """The row of a static cache into which an encoder writes."""


@dataclass(frozen=True)
class Port:
    """A role, and for a cache the entry that it carries."""

    role: Role
    layer: int | None = None
    entry: Literal["key", "value"] | None = None
    """`None` for a cache that stacks a layer's keys on its values."""

    @property
    def slot(self) -> tuple[int, str]:
        """What pairs a cache's output with its input, and sorts them as transformers does."""
        return self.layer or 0, self.entry or ""
