"""Evaluation sets for a model that generates text. Each pass is teacher-forced on one row, and so has no padding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.roles import Role
from nbtools.data.chats import has_media
from nbtools.data.inputs import as_array, validate_token_id_array
from nbtools.data.samples import HELD_OUT_TEXTS, RANKING_TEXTS
from nbtools.data.text import is_batch, is_text, tokenize
from nbtools.generation.generator import Generator
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet
from nbtools.parity.text.comparison import build_parity_request
from nbtools.parity.text.samples import build_default_inputs, build_media_prompts
from nbtools.parity.text.teacher_forcing import TeacherForcing
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import get_capacity

# The baseline's logits are kept in memory for every position.
MAX_POSITIONS = 4096
_MAX_WINDOW = 256
_SAMPLE_LENGTH = 64


def build_teacher_forcings(
    generator: Generator, engine: Engine, inputs: Any, is_held_out: bool
) -> list[TeacherForcing]:
    """Build the passes. A decoder is fed the texts in windows, and an encoder-decoder what it generates from them."""
    longest = min(_MAX_WINDOW, get_capacity(engine.bundle).longest(generator.spec.declared_positions) or _MAX_WINDOW)
    if generator.spec.encoder_input:
        encoder_inputs = (
            _build_default_encoder_inputs(generator, engine, is_held_out) if inputs is None else _split_batch(inputs)
        )
        return [_generate_pass(generator, engine, encoder_input) for encoder_input in encoder_inputs]
    media = generator.spec.media
    if media and isinstance(inputs, Mapping) and media.values in inputs:
        return [_generate_pass(generator, engine, inputs)]
    if media and has_media(inputs, generator.configs.processor):
        return [_generate_pass(generator, engine, chat) for chat in (inputs if is_batch(inputs) else [inputs])]
    rows = _tokenize_built_in(generator, is_held_out) if inputs is None else _tokenize_given(generator, engine, inputs)
    if (count := sum(map(len, rows))) > MAX_POSITIONS:
        raise Error(f"The texts have {count:,} tokens, and the limit is {MAX_POSITIONS:,}. A few hundred are enough.")
    windows = [row[None, start : start + longest] for row in rows for start in range(0, len(row), longest)]
    passes = [TeacherForcing(tokens, np.ones_like(tokens), {}, (tokens.shape[1] + 1) // 2) for tokens in windows]
    if media and inputs is None:
        return [_generate_pass(generator, engine, build_media_prompts(generator, int(is_held_out))), *passes]
    return passes


def build_evaluation_set(passes: Sequence[TeacherForcing], engine: Engine, is_cached: bool) -> EvaluationSet:
    """Collect `passes` into a set that runs each through the KV cache if `is_cached`, and else in one prefill.

    A graph with last-token logits gives one position for each run, so it always goes through the KV cache.
    """
    bundle = engine.bundle
    if bundle.named(bundle.decoder, Role.LAST_LOGITS):
        return EvaluationSet(passes, [each.tokens.shape[1] - each.prefill_length + 1 for each in passes], "position")
    chosen = passes if is_cached else [each.in_one_pass() for each in passes]
    return EvaluationSet(chosen, [each.tokens.shape[1] for each in passes], "position")


def _tokenize_built_in(generator: Generator, is_held_out: bool) -> list[np.ndarray]:
    """Tokenize the built-in passages, or draw random ids if the tokenizer is missing or does not fit the model."""
    spec = generator.spec
    tokenizer = generator.configs.tokenizer
    encoder_input = spec.encoder_input
    passages = HELD_OUT_TEXTS if is_held_out else RANKING_TEXTS
    vocab_size = (encoder_input and encoder_input.vocab_size) or spec.vocab_size
    length = min(
        _SAMPLE_LENGTH, (encoder_input.longest if encoder_input else spec.declared_positions) or _SAMPLE_LENGTH
    )
    rows = [tokenize(text, tokenizer)[0][0, :length] for text in passages] if tokenizer is not None else []
    if rows and max(row.max() for row in rows) < vocab_size:
        return rows
    return list(np.random.default_rng(int(is_held_out)).integers(0, vocab_size, (len(passages), length)))


def _tokenize_given(generator: Generator, engine: Engine, inputs: Any) -> list[np.ndarray]:
    if is_text(inputs):
        ids, mask = tokenize(inputs, generator.configs.tokenizer, vocab_size=generator.spec.vocab_size)
        validate_token_id_array("The text", ids, generator.spec.vocab_size)
    else:
        ids, mask, *_ = generator.request(engine.bundle, inputs, {"max_new_tokens": 1}).inputs.values()
    return [row[is_real == 1] for row, is_real in zip(ids, mask, strict=True)]


def _build_default_encoder_inputs(generator: Generator, engine: Engine, is_held_out: bool) -> list[Any]:
    if generator.spec.encoder_input and generator.spec.encoder_input.vocab_size:
        return [
            {"input_ids": row[None, : get_capacity(engine.bundle).source_length]}
            for row in _tokenize_built_in(generator, is_held_out)
        ]
    return list(_split_batch(build_default_inputs(generator, engine.bundle)))[is_held_out::2]


def _split_batch(inputs: Any) -> Iterator[Any]:
    """Split a batch of encoder inputs into single ones."""
    if isinstance(inputs, Mapping) and inputs and "sampling_rate" not in inputs:
        arrays = {name: as_array(name, each) for name, each in inputs.items()}
        if all(each.ndim > 1 for each in arrays.values()) and (rows := len(next(iter(arrays.values())))):
            return ({name: each[row : row + 1] for name, each in arrays.items()} for row in range(rows))
    return iter(inputs if is_batch(inputs) else [inputs])


def _generate_pass(generator: Generator, engine: Engine, encoder_input: Any) -> TeacherForcing:
    """Generate from one encoder input, and return the pass that is teacher-forced on the result."""
    # As for a lossy graph's parity, since a mean KL needs many positions.
    request = build_parity_request(generator, replace(engine.bundle, lossy=True), encoder_input, {"num_beams": 1})
    request = generator.comparable(request)
    return TeacherForcing.from_generation(
        generator.run(generator.adapter(engine), request).sequences, request, engine.bundle, None, generator
    )
