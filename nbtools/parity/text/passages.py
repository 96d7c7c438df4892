"""Teacher-force a lossy graph on the built-in passages, so that its verdict rests on enough positions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np

from nbtools.base import progress
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data.passages import MIN_POSITIONS, PASSAGES
from nbtools.generation.generator import Generator
from nbtools.parity.measurements import GenerationComparison, PassageScores
from nbtools.parity.text.teacher_forcing import TeacherForcing
from nbtools.parity.text.token_scores import score_tokens
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import get_capacity

_MAX_LENGTH = 384
_RANDOM_LENGTH = 128
# A decode step costs about as much as a prefill of many tokens, so only the end of each passage takes them.
_DECODE_STEPS = 12
# An encoder of audio or images costs more than its decoder, so each of its runs serves several passages.
_PASSAGES_PER_ENCODER_RUN = 3


def find_max_length(bundle: Bundle, wanted: int) -> int:
    """Return `wanted`, or fewer tokens if the decoder's position table or KV cache cannot hold that many."""
    spec = bundle.text_spec
    limits = get_capacity(bundle).longest(spec.declared_positions), spec.verified_limits.get("length")
    return min(filter(None, (wanted, *limits)))


def find_max_source_length(bundle: Bundle, wanted: int) -> int:
    """Likewise for an encoder's input."""
    spec = bundle.text_spec
    longest = spec.encoder_input.longest if spec.encoder_input else None
    limits = longest, get_capacity(bundle).source_length, spec.verified_limits.get("source_length")
    return min(filter(None, (wanted, *limits)))


def measure_passages(generator: Generator, engine: Engine, measured: GenerationComparison) -> GenerationComparison:
    """Add the scores of at least `MIN_POSITIONS` positions to a comparison on the built-in samples."""
    samples = measured.test_case
    assert isinstance(samples, TeacherForcing)
    texts, is_natural = _tokenize_passages(generator)
    passages, positions = [], 0
    for test_case in _build_cases(generator, engine.bundle, samples, texts):
        with progress.combine_progress(f"comparing on position {positions:,} of {MIN_POSITIONS:,}"):
            expected, actual = test_case.expected()["logits"][0], test_case.actual(engine)["logits"][0]
        scores = score_tokens(expected[-len(actual) :], actual)
        steps = test_case.tokens.shape[1] - test_case.prefill_length
        passages.append(PassageScores(scores.kl, scores.expected_top == scores.actual_top, len(actual) - steps))
        if (positions := positions + len(actual)) >= MIN_POSITIONS:
            break
    return replace(measured, passages=tuple(passages), has_natural_text=is_natural)


def _tokenize_passages(generator: Generator) -> tuple[list[np.ndarray], bool]:
    """Return the passages' token ids and `True`, or random ids if the tokenizer is missing or does not fit."""
    encoder_input, tokenizer = generator.spec.encoder_input, generator.configs.tokenizer
    vocab_size = min(filter(None, (generator.spec.vocab_size, encoder_input.vocab_size if encoder_input else None)))
    reads_text = encoder_input is None or encoder_input.kind == "text"
    group = 1 if reads_text else _PASSAGES_PER_ENCODER_RUN
    texts = [" ".join(PASSAGES[start : start + group]) for start in range(0, len(PASSAGES), group)]
    if tokenizer is not None:
        rows = [np.array(tokenizer(text, add_special_tokens=reads_text, verbose=False)["input_ids"]) for text in texts]
        if all(row.size and row.max() < vocab_size for row in rows):
            return rows, True
    reserved = generator.spec.media.reserved_token_ids if generator.spec.media else ()
    ordinary = np.setdiff1d(np.arange(vocab_size), reserved)
    return list(np.random.default_rng(0).choice(ordinary, (len(PASSAGES), _RANDOM_LENGTH))), False


def _build_cases(
    generator: Generator, bundle: Bundle, samples: TeacherForcing, texts: list[np.ndarray]
) -> Iterator[TeacherForcing]:
    """Yield one row at a time, since dynamic quantization would scale the rows of a batch together."""
    encoder_input = generator.spec.encoder_input
    prefix = samples.tokens[0, : generator.max_prefix_length if encoder_input else 0]
    longest = find_max_length(bundle, _MAX_LENGTH)
    width = max(1, find_max_source_length(bundle, longest - len(prefix)))
    windows = [text[start : start + width] for text in texts for start in range(0, len(text), width)]
    for number, window in enumerate(cycle(windows)):
        if encoder_input and encoder_input.kind == "text":
            source = {encoder_input.name: window[None], "attention_mask": np.ones_like(window[None])}
        else:
            row = number % len(samples.tokens)
            source = {name: array[row : row + 1] for name, array in samples.encoder_inputs.items()}
        tokens = np.concatenate([prefix, window])[None, :longest]
        prefill = max((tokens.shape[1] + 1) // 2, tokens.shape[1] - _DECODE_STEPS)
        # With last-token logits, only a decode step gives a position.
        prefill = 1 if bundle.named(bundle.decoder, Role.LAST_LOGITS) else prefill
        yield TeacherForcing(tokens, np.ones_like(tokens), source, prefill, samples.model, bundle)
