"""Random token ids in the form of tokenized sentences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtools.runtime.feeding import Arrays


def as_sentences(config: Any, end: int | None = None) -> Callable[[Arrays], Arrays]:
    """Pad ids under the padding, and an end token to close each row. Some heads find where to pool by those."""
    pad, end = getattr(config, "pad_token_id", None), end or getattr(config, "eos_token_id", None)

    def adjust(arrays: Arrays) -> Arrays:
        ids, mask = arrays.get("input_ids"), arrays.get("attention_mask")
        if ids is not None and mask is not None and ids.ndim == 2 and ids.shape == mask.shape:
            known = range(getattr(config, "vocab_size", 0))
            if end is not None and end in known:
                ids[ids == end] = (end + 1) % len(known)
                ids[np.arange(len(ids)), -1 - mask[:, ::-1].argmax(axis=1)] = end
            if pad in known:
                ids[mask == 0] = pad
        return arrays

    return adjust
