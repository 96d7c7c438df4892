"""T5 and mT5. They have no position table: the first block computes a bias from distances, and all blocks share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nbtools.models import seq2seq
from nbtools.models.common.tiny import build_tiny_seq2seq

_MODEL_TYPES = ("t5", "mt5")
_TINY_CONFIG = {
    "d_kv": 8,
    "d_ff": 48,
    "num_decoder_layers": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 16,
    "decoder_start_token_id": 0,
}


def matches(config: Any, classes: Sequence[str]) -> bool:
    return config.model_type in _MODEL_TYPES and seq2seq.matches(config, classes)


FAMILY = replace(
    seq2seq.FAMILY,
    name="t5",
    matches=matches,
    patches=lambda model: [],
    tiny={model_type: partial(build_tiny_seq2seq, model_type, **_TINY_CONFIG) for model_type in _MODEL_TYPES},
)
