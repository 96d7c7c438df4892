"""Test cases whose prompts hold dummy images or recordings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.data.dummy_media import draw_prompts
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.parity.text.teacher_forcing import TeacherForcing
from nbtools.runtime.layout import get_capacity

_ITEMS_BY_ROW = ([1], [2, 0, 1])
_DECODE_STEPS = 2


def build_media_cases(bundle: Bundle, model: Any, generator: Generator) -> Iterator[TeacherForcing]:
    """Yield one prompt with one item, and a batch whose rows have several, none and one."""
    spec = bundle.text_spec
    assert spec.media is not None
    longest = get_capacity(bundle).longest(spec.declared_positions if spec.has_position_table else None)
    for counts in _ITEMS_BY_ROW:
        inputs = draw_prompts(spec, counts)
        prompts = inputs["input_ids"]
        sequences = np.concatenate([prompts, prompts[:, -_DECODE_STEPS:]], axis=1)
        if sequences.shape[1] <= (longest or sequences.shape[1]):
            case = TeacherForcing.from_generation(sequences, Request(inputs, {}, {}, prompts), bundle, model, generator)
            items = format_count(sum(counts), "image" if spec.media.kind == "image" else "recording")
            yield replace(case, description=f"batch size {len(counts)}, {items}")
