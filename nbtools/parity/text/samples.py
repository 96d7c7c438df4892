"""The default inputs and text length for comparing or timing a model that generates text."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtools.bundle.bundle import Bundle
from nbtools.data.chats import process_prompts
from nbtools.data.dummy_inputs import draw_encoder_input
from nbtools.data.dummy_media import draw_prompts
from nbtools.data.samples import PARITY_PROMPTS, render_text, sample_audio
from nbtools.data.text import tokenize
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.runtime.layout import get_capacity

NEW_TOKENS = 16
_MEDIA_QUESTIONS = {"image": "What does the picture say?", "audio": "What do you hear?"}
_RANDOM_LENGTH = 24


def build_default_inputs(generator: Generator, bundle: Bundle) -> Any:
    """Build texts, images of text or tones, if the model has the processor for them, and else dummy inputs."""
    spec = generator.spec
    processor = generator.configs.processor
    encoder_input = spec.encoder_input
    if spec.media:
        return build_media_prompts(generator, with_text_row=True)
    if encoder_input is None:
        return _build_prompts(
            generator, spec.vocab_size, get_capacity(bundle).longest(spec.declared_positions), pad_left=True
        )
    if encoder_input.vocab_size:
        return _build_prompts(
            generator,
            encoder_input.vocab_size,
            get_capacity(bundle).source_length or encoder_input.longest,
            pad_left=False,
        )
    if encoder_input.kind == "image" and hasattr(processor, "image_processor"):
        return list(map(render_text, PARITY_PROMPTS))
    if encoder_input.kind == "audio" and hasattr(processor, "feature_extractor"):
        return sample_audio(processor.feature_extractor.sampling_rate)
    return {encoder_input.name: draw_encoder_input(bundle, 2, _RANDOM_LENGTH)}


def fit_new_tokens(wanted: int, request: Request, generator: Generator, bundle: Bundle) -> int:
    """Return `wanted`, or fewer new tokens if the position table or the KV cache cannot hold that many."""
    taken = generator.max_prefix_length if request.prompt is None else request.prompt.shape[1]
    longest = get_capacity(bundle.inside).longest(generator.spec.declared_positions) or 2**31
    return max(1, min(wanted, longest - taken))


def build_media_prompts(generator: Generator, variant: int = 0, with_text_row: bool = False) -> dict[str, Any]:
    """Build a chat about a picture or a recording. For a model with no chat template, draw dummy inputs."""
    processor, spec = generator.configs.processor, generator.spec
    assert spec.media is not None
    kind = spec.media.kind
    if not (hasattr(processor, "tokenizer") and processor.chat_template):
        return draw_prompts(spec, [1 + variant, *[0] * with_text_row])
    if kind == "image":
        # A wide picture, which a processor cuts into few tiles.
        media: Any = render_text(PARITY_PROMPTS[1 - variant])
    else:
        media = sample_audio(processor.feature_extractor.sampling_rate, variant)[0]
    rows = 1 + with_text_row
    return process_prompts([_MEDIA_QUESTIONS[kind], PARITY_PROMPTS[0]][:rows], [media, None][:rows], processor, kind)


def _build_prompts(generator: Generator, vocab_size: int, longest: int | None, pad_left: bool) -> dict[str, np.ndarray]:
    """Tokenize the built-in prompts, or draw random ids if they do not fit in half of `longest`."""
    max_length = max(1, (longest or 2**31) // 2)
    if generator.configs.tokenizer is not None:
        ids, mask = tokenize(PARITY_PROMPTS, generator.configs.tokenizer, pad_left, vocab_size)
        if ids.shape[1] <= max_length and ids.max() < vocab_size:
            return {"input_ids": ids, "attention_mask": mask}
    length = min(_RANDOM_LENGTH, max_length)
    positions = np.arange(length) if pad_left else np.arange(length)[::-1]
    ids = np.random.default_rng(0).integers(0, vocab_size, (2, length))
    return {"input_ids": ids, "attention_mask": (positions >= [[0], [length // 2]]).astype(np.int64)}
