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
    SOURCE = "source"
    """What an encoder reads: tokens, audio features or pixels."""
    SOURCE_MASK = "source_mask"
    ENCODED = "encoded"
    CROSS = "cross"
    """Cross-attention keys and values, computed once for each source."""
    CROSS_ATTENTION = "cross_attention"
    BRANCH = "branch"
    """Whether a merged decoder is to use its cache inputs."""


@dataclass(frozen=True)
class Port:
    """A role, and for a cache the entry that it carries."""

    role: Role
    layer: int | None = None
    entry: Literal["key", "value"] | None = None

    @property
    def slot(self) -> tuple[int, str]:
        """What pairs a cache's output with its input, and sorts them as transformers does."""
        return self.layer or 0, self.entry or ""
