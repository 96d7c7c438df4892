"""What a model is compared on when the user gives it nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.data.dummy_inputs import draw_encoder_input
from nbtools.data.samples import PARITY_PROMPTS, render_text, sweeps
from nbtools.data.text import tokenize
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.runtime.layout import get_capacity

NEW_TOKENS = 16


_RANDOM_LENGTH = 24


def build_default_inputs(generator: Generator, bundle: Bundle) -> Any:
    """Text, pictures of text, or tones, where the model has the processor for them; otherwise random numbers."""
    spec, processor = generator.spec, generator.configs.processor
    source = spec.encoder_input
    if source is None:
        return _tokens(generator, spec.vocab_size, get_capacity(bundle).longest(spec.declared_positions), pad_left=True)
    if source.vocab_size:
        return _tokens(
            generator, source.vocab_size, get_capacity(bundle).source_length or source.longest, pad_left=False
        )
    if source.kind == "image" and hasattr(processor, "image_processor"):
        return list(map(render_text, PARITY_PROMPTS))
    if source.kind == "audio" and hasattr(processor, "feature_extractor"):
        return sweeps(processor.feature_extractor.sampling_rate)
    return {source.name: draw_encoder_input(bundle, 2, _RANDOM_LENGTH)}


def fit_new_tokens(wanted: int, request: Request, generator: Generator, bundle: Bundle) -> int:
    """`wanted` new tokens, or as many as the positions and the cache leave room for behind the prompt."""
    taken = generator.max_prefix_length if request.prompt is None else request.prompt.shape[1]
    longest = get_capacity(bundle.inside).longest(generator.spec.declared_positions) or 2**31
    return max(1, min(wanted, longest - taken))


def _tokens(generator: Generator, vocab_size: int, longest: int | None, pad_left: bool) -> dict[str, np.ndarray]:
    room = max(1, (longest or 2**31) // 2)
    if generator.configs.tokenizer is not None:
        ids, mask = tokenize(PARITY_PROMPTS, generator.configs.tokenizer, pad_left, vocab_size)
        if ids.shape[1] <= room and ids.max() < vocab_size:
            return {"input_ids": ids, "attention_mask": mask}
    length = min(_RANDOM_LENGTH, room)
    places = np.arange(length) if pad_left else np.arange(length)[::-1]
    ids = np.random.default_rng(0).integers(0, vocab_size, (2, length))
    return {"input_ids": ids, "attention_mask": (places >= [[0], [length // 2]]).astype(np.int64)}
