"""The teacher-forced passes on which a model that generates text is blamed. Each has one row, and so no padding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.roles import Role
from nbtools.data.inputs import as_array, token_ids
from nbtools.data.samples import HELD_OUT_TEXTS, RANKING_TEXTS
from nbtools.data.text import is_several, is_text, tokenize
from nbtools.generation.generator import Generator
from nbtools.parity.sensitivity.evaluation_set import EvaluationSet
from nbtools.parity.text.comparison import parity_request
from nbtools.parity.text.samples import build_default_inputs
from nbtools.parity.text.teacher_forcing import TeacherForcing
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import get_capacity

# The logits of the model before the step are kept for each of them.
MOST_POSITIONS = 4096
_LONGEST_WINDOW = 256
_SAMPLE_LENGTH = 64


def forcings(generator: Generator, engine: Engine, inputs: Any, is_held_out: bool) -> list[TeacherForcing]:
    """A decoder is fed the texts themselves. An encoder-decoder is fed what it makes of them in `engine`."""
    longest = min(
        _LONGEST_WINDOW, get_capacity(engine.bundle).longest(generator.spec.declared_positions) or _LONGEST_WINDOW
    )
    if generator.spec.encoder_input:
        sources = _built_in_sources(generator, engine, is_held_out) if inputs is None else _items(inputs)
        return [_generated(generator, engine, source) for source in sources]
    rows = _built_in_rows(generator, is_held_out) if inputs is None else _given_rows(generator, engine, inputs)
    if (count := sum(map(len, rows))) > MOST_POSITIONS:
        raise Error(f"The texts have {count:,} tokens, and the limit is {MOST_POSITIONS:,}. A few hundred are enough.")
    windows = [row[None, start : start + longest] for row in rows for start in range(0, len(row), longest)]
    return [TeacherForcing(tokens, np.ones_like(tokens), {}, (tokens.shape[1] + 1) // 2) for tokens in windows]


def evidence(passes: Sequence[TeacherForcing], engine: Engine, is_cached: bool) -> EvaluationSet:
    """Last-token logits give one position for each pass, so they always go through the cache."""
    bundle = engine.bundle
    if bundle.named(bundle.decoder, Role.LAST_LOGITS):
        return EvaluationSet(passes, [each.tokens.shape[1] - each.width + 1 for each in passes], "position")
    chosen = passes if is_cached else [each.in_one_pass() for each in passes]
    return EvaluationSet(chosen, [each.tokens.shape[1] for each in passes], "position")


def _built_in_rows(generator: Generator, is_held_out: bool) -> list[np.ndarray]:
    spec, tokenizer = generator.spec, generator.configs.tokenizer
    source, passages = spec.encoder_input, HELD_OUT_TEXTS if is_held_out else RANKING_TEXTS
    vocab_size = (source and source.vocab_size) or spec.vocab_size
    length = min(_SAMPLE_LENGTH, (source.longest if source else spec.declared_positions) or _SAMPLE_LENGTH)
    rows = [tokenize(text, tokenizer)[0][0, :length] for text in passages] if tokenizer is not None else []
    if rows and max(row.max() for row in rows) < vocab_size:
        return rows
    return list(np.random.default_rng(int(is_held_out)).integers(0, vocab_size, (len(passages), length)))


def _given_rows(generator: Generator, engine: Engine, inputs: Any) -> list[np.ndarray]:
    if is_text(inputs):
        ids, mask = tokenize(inputs, generator.configs.tokenizer, vocab_size=generator.spec.vocab_size)
        token_ids("The text", ids, generator.spec.vocab_size)
    else:
        ids, mask = generator.request(engine.bundle, inputs, {"max_new_tokens": 1}).inputs.values()
    return [row[is_real == 1] for row, is_real in zip(ids, mask, strict=True)]


def _built_in_sources(generator: Generator, engine: Engine, is_held_out: bool) -> list[Any]:
    if generator.spec.encoder_input and generator.spec.encoder_input.vocab_size:
        return [
            {"input_ids": row[None, : get_capacity(engine.bundle).source_length]}
            for row in _built_in_rows(generator, is_held_out)
        ]
    return list(_items(build_default_inputs(generator, engine.bundle)))[is_held_out::2]


def _items(inputs: Any) -> Iterator[Any]:
    """One source at a time."""
    if isinstance(inputs, Mapping) and inputs and "sampling_rate" not in inputs:
        arrays = {name: as_array(name, each) for name, each in inputs.items()}
        if all(each.ndim > 1 for each in arrays.values()) and (rows := len(next(iter(arrays.values())))):
            return ({name: each[row : row + 1] for name, each in arrays.items()} for row in range(rows))
    return iter(inputs if is_several(inputs) else [inputs])


def _generated(generator: Generator, engine: Engine, source: Any) -> TeacherForcing:
    # As for a lossy graph's parity, since a mean KL needs many positions.
    request = parity_request(generator, replace(engine.bundle, lossy=True), source, {"num_beams": 1})
    request = generator.comparable(request)
    return TeacherForcing.of(generator.run(generator.adapter(engine), request).sequences, request, engine.bundle)
