"""What each input and output of a generating model's graph is for, so that code can find it whatever its name is."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import StringConstraints

_LabelledEntry = Annotated[str, StringConstraints(pattern=r"^(convolution|recurrent|compressed|tail)\.\w+$")]
Entry = Literal["key", "value", "convolution", "recurrent"] | _LabelledEntry
"""Which of a layer's state arrays an input or output carries. A label tells several of one kind apart, as in
"convolution.1"."""


class Role(StrEnum):
    """The purpose of an input or output. The values are part of the saved format."""

    TOKENS = "tokens"
    """The new tokens: their ids, or in a multimodal decoder their embeddings."""
    MASK = "mask"
    POSITIONS = "positions"
    PAST = "past"
    """A state before the step, usually of the KV cache. `Bundle.cache` declares its kind and axes."""
    PRESENT = "present"
    """The same state after the step."""
    LOGITS = "logits"
    LAST_LOGITS = "last_logits"
    ENCODER_INPUT = "source"
    """What an encoder reads: token ids, audio features or pixels."""
    ENCODER_MASK = "source_mask"
    ENCODED = "encoded"
    """The encoder's last hidden state."""
    CROSS = "cross"
    """Cross-attention keys and values, computed once for each encoder input."""
    CROSS_ATTENTION = "cross_attention"
    """Cross-attention weights."""
    BRANCH = "branch"
    """Whether a merged decoder is to use its cache inputs."""
    LOGITS_TO_KEEP = "logits_to_keep"
    """For how many of the last positions logits are wanted. The default, 0, means all."""
    PAST_LENGTH = "past_length"
    """How much of a shared buffer is filled."""
    INDIRECTION = "indirection"
    """For each beam and position, the beam whose row of the buffer holds that entry."""
    BEAM_WIDTH = "beam_width"
    CACHE_POSITIONS = "cache_positions"
    """Where each row of a static cache writes its next entry."""
    LARGEST_POSITION = "largest_position"
    """For longrope and dynamic RoPE in a static cache: the largest position of a batch that runs in several passes."""
    SLOT = "slot"
    """The row of a static cache into which an encoder writes."""
    MEDIA = "media"
    """The pixels or audio features that the encoder of a multimodal decoder reads."""
    MEDIA_MASK = "media_mask"
    MEDIA_SIZES = "media_sizes"
    MEDIA_FEATURES = "media_features"
    """One embedding for each placeholder token, from that encoder to the embedding graph."""
    EMBEDDINGS = "embeddings"
    """What the embedding graph gives the decoder."""
    LAYER_EMBEDDINGS = "layer_embeddings"
    """Further embeddings of the images, which Qwen3-VL adds after each of its decoder's first layers."""
    TOKEN_TYPES = "token_types"
    """For the cached and the new tokens, 1 where one belongs to an image. An image's tokens may all see each other."""
    POSITION_AXES = "position_axes"
    """The positions of multimodal RoPE, as (axis, batch, sequence)."""


@dataclass(frozen=True)
class Port:
    """Identifies an input or output by its role, and for a state also by its layer and entry."""

    role: Role
    layer: int | None = None
    entry: Entry | None = None
    """`None` for a KV cache that stacks a layer's keys on its values."""

    @property
    def entry_kind(self) -> str | None:
        """The entry without its label."""
        return self.entry and self.entry.partition(".")[0]

    @property
    def slot(self) -> tuple[int, str]:
        """A key that pairs a state's output with its input, and sorts states as transformers does."""
        return self.layer or 0, self.entry or ""
