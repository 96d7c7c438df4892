"""The end of a sentence-transformers export: texts through the saved processor and the graph, against `encode`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.conversion.plan import BATCH, LENGTH, Case
from nbtools.conversion.precision import measure_rounding_error
from nbtools.conversion.verification.checks import Check
from nbtools.data.metrics import absolute_errors, compute_tolerance, needs_float64_check
from nbtools.data.sentence_processor import SentenceProcessor
from nbtools.generation.configs import Configs
from nbtools.parity.forward.embeddings import EMBEDDING, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.padding_check import run_forward_pass

_TEXTS = ["  Where is THE Station? ", "A longer sentence, so that the others in its batch are padded.", "Yes"]
_PROMPT = "Find: "
_LONGEST_TRIED = 512


def verify_encode(model: Any, engine: Engine) -> Iterator[Check]:
    spec = engine.bundle.forward_spec
    processor = Configs(engine.bundle.assets, spec.processor).processor
    if EMBEDDING not in spec.outputs or not isinstance(processor, SentenceProcessor):
        return
    progress.report("comparing with encode")
    calls: list[tuple[list[str], str | None]] = [(_TEXTS, None), (_TEXTS, _PROMPT)]
    limit = processor.tokenizer.model_max_length
    if limit <= min(_LONGEST_TRIED, spec.axes[LENGTH].longest or limit):
        calls.append((["word " * limit + "end"], None))
    for texts, prompt in calls:
        inputs = processor(texts, prompt=processor.resolve_prompt(prompt, None), return_tensors="np")
        yield _compare(model, texts, prompt, inputs["input_ids"], run_forward_pass(engine, inputs)[EMBEDDING])


def _compare(model: Any, texts: list[str], prompt: str | None, ids: np.ndarray, actual: np.ndarray) -> Check:
    expected = encode(model, texts, prompt)
    error = float(absolute_errors(actual, expected).max()) if actual.shape == expected.shape else np.inf
    allowed = compute_tolerance(expected)
    if needs_float64_check(error, allowed):
        own = measure_rounding_error(
            model, lambda each: {EMBEDDING: encode(each, texts, prompt)}, {EMBEDDING: expected}
        )
        allowed = max(allowed, own.get(EMBEDDING, 0))
    if not error <= allowed:
        raise Error(
            f"The graph matches the model's forward pass, but not its encode(): the embeddings differ by {error:.2g}, "
            f"and the tolerance is {allowed:.2g}. encode() prepares the texts or changes the result in a way of its "
            "own, or processor= is not its tokenizer. Leave processor= out, or wrap the model in a module that takes "
            "tensors, and export that with sample=."
        )
    return Check("encode", Case({BATCH: len(ids), LENGTH: ids.shape[1]}, len(ids) > 1), EMBEDDING, error, allowed)
