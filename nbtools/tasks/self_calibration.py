"""Calibration text that a decoder samples from its own distribution, for a user who has no data at hand."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.data.text import tokenize
from nbtools.runtime.decoder import Decoder
from nbtools.runtime.engine import Engine, low_memory_options
from nbtools.runtime.layout import get_capacity

# Left to itself, a model starts most texts alike. These openings spread it over subjects and styles.
_OPENINGS = (
    "The Battle of",
    "Born in 1921 in",
    "The species was first described by",
    "The band's second album, released in",
    "The river rises in the",
    "In the final season of the series,",
    "The church, built between",
    "During his first term as governor,",
    "LONDON (March 4) -",
    "Shares of the company fell",
    "The team finished the 2009 season",
    "The storm formed on",
    "She had not been back to the house since",
    '"Where were you last night?"',
    "I bought this two months ago and",
    "Hi everyone, quick question:",
    "Abstract. We study",
    "Patients who received",
    "Theorem 2. Let",
    "Under section 12 of the Act,",
    "import os\nimport",
    "function update(",
    "To install it, run",
    "Ingredients:\n",
)
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lost key.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. What is its speed?",
    "Give me five tips for a first job interview.",
    "Who was Marie Curie?",
    "Draft an email that asks for a refund.",
    "Plan a weekend in Lisbon.",
)
_LENGTH = 256


def sample_texts(bundle: Bundle, tokenizer: Any, longest: int) -> list[dict[str, np.ndarray]]:
    """Continue each opening at temperature 1 with a fixed seed, and return the token ids as examples."""
    spec, rng = bundle.text_spec, np.random.default_rng(0)
    length = min(_LENGTH, longest)
    openings = [each[: length // 2] for each in _tokenize_openings(tokenizer, spec.vocab_size)]
    limits = get_capacity(bundle).slots, spec.length_rules.verified_limits.get("rows"), len(openings)
    rows = min(filter(None, limits))
    engine, texts = Engine(bundle, low_memory_options(bundle)), []
    for start in range(0, len(openings), rows):
        batch = openings[start : start + rows]
        tokens = np.zeros((len(batch), length), np.int64)
        decoder = Decoder(engine, expected=length, last_only=True)
        for position in range(length):
            progress.report(f"generating calibration text, token {position + 1} of {length}")
            if position:
                logits = decoder.step(tokens[:, position - 1 : position])[:, -1, : spec.vocab_size]
                tokens[:, position] = _sample(logits, rng)
            # Feeding an opening token by token spares the batch any padding.
            for row, opening in zip(tokens, batch, strict=True):
                if position < len(opening):
                    row[position] = opening[position]
        texts += [{"input_ids": row[None]} for row in tokens]
    return texts


def _tokenize_openings(tokenizer: Any, vocab_size: int) -> list[np.ndarray]:
    """A model without a tokenizer that fits it starts from random tokens."""
    if tokenizer is not None:
        is_chat = bool(getattr(tokenizer, "chat_template", None))
        questions = [[{"role": "user", "content": each}] if is_chat else each for each in _QUESTIONS]
        rows = [tokenize(each, tokenizer)[0][0] for each in (*_OPENINGS, *questions)]
        if all(row.size and row.max() < vocab_size for row in rows):
            return rows
    return list(np.random.default_rng(0).integers(0, vocab_size, (len(_OPENINGS) + len(_QUESTIONS), 1)))


def _sample(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if not np.isfinite(largest := logits.max(axis=1, keepdims=True)).all():
        raise Error("The model gives NaN or infinite logits, so it cannot generate calibration text. Check its parity.")
    cumulative = np.exp(logits - largest, dtype=np.float32).cumsum(axis=1, dtype=np.float64)
    return np.asarray((cumulative < rng.random((len(logits), 1)) * cumulative[:, -1:]).sum(axis=1))
