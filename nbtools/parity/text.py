"""Measure a model that generates against PyTorch: free-running, and teacher-forced through the cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.base.errors import Error, explained
from nbtools.base.rounding import allowed_error, errors
from nbtools.bundle.bundle import Bundle, TextFacts
from nbtools.bundle.roles import Role
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.generation.result import Generation
from nbtools.parity.measurements import Divergence, Trace, kl_divergence
from nbtools.parity.samples import NEW_TOKENS, default_inputs
from nbtools.patching import applied
from nbtools.patching.inference import inference_mode
from nbtools.runtime.decoding import Decoding, encode
from nbtools.runtime.engine import Engine
from nbtools.runtime.inputs import positions_from

Label = Callable[[int], str]

# Whisper puts up to four tokens of its own before the text.
_LONGEST_PREFIX = 4


def parity_request(generator: Generator, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
    """As for `generate`, but without sampling and short, unless the caller says otherwise."""
    given = dict(keywords)
    if "streamer" in given:
        raise Error("parity() takes no streamer, since it generates twice. Use generate() to stream.")
    if inputs is None and generator.input_names[0] not in given:
        inputs = default_inputs(generator, bundle)
    if "generation_config" not in given:
        given.setdefault("do_sample", False)
        if not given.keys() & {"max_new_tokens", "max_length"}:
            prompt = generator.request(bundle, inputs, {**given, "max_new_tokens": 1}).prompt
            taken = _LONGEST_PREFIX if prompt is None else prompt.shape[1]
            given["max_new_tokens"] = max(1, min(NEW_TOKENS, (generator.facts.declared_positions or 2**31) - taken))
    # Asking PyTorch's Whisper for these would switch the user's model to another attention for good.
    given.pop("return_token_timestamps", None)
    return generator.request(bundle, inputs, given)


def measure(generator: Generator, engine: Engine, reference: Any, request: Request) -> list[Trace]:
    tokenizer, pieces = generator.configs.tokenizer, generator.comparable(request)
    label: Label = str if tokenizer is None else lambda token: tokenizer.decode([token]) or f"<{token}>"
    with applied(inference_mode(reference)):
        traces = _traces(generator, engine, reference, pieces, label)
        if pieces.rows == request.rows or any(trace.divergence for trace in traces):
            return traces
        # Long audio was compared window by window, so what carries over between windows is still to be tried.
        expected, actual = _run_both(generator, engine, reference, request)
    wholes = enumerate(zip(expected.sequences.tolist(), actual.sequences.tolist(), strict=True))
    partings = (_divergence(expected, actual, row, 0, texts, label) for row, texts in wholes)
    return [replace(traces[0], divergence=next(filter(None, partings), None)), *traces[1:]]


def _run_both(generator: Generator, engine: Engine, reference: Any, request: Request) -> tuple[Generation, Generation]:
    # Sampling draws the same numbers on both sides.
    with torch.random.fork_rng(devices=[]):
        expected = generator.run(reference, request, keep_scores=True)
    return expected, generator.run(generator.host(engine), request)


def _traces(generator: Generator, engine: Engine, reference: Any, request: Request, label: Label) -> list[Trace]:
    expected, actual = _run_both(generator, engine, reference, request)
    width = request.prompt_width(expected.sequences)
    tokens, mask, source = _teacher_inputs(expected.sequences, width, request, generator.facts)
    wanted = _reference_logits(reference, tokens, mask, source)
    got = _graph_logits(engine, tokens, mask, source, width)
    if wanted.shape[-1] != got.shape[-1]:
        raise Error(f"The reference has {wanted.shape[-1]} tokens and the graph {got.shape[-1]}. Pass its own model.")
    first, traces = tokens.shape[1] - got.shape[1], []
    for row, texts in enumerate(zip(*(request.new_tokens(side.sequences) for side in (expected, actual)), strict=True)):
        places = first + np.flatnonzero(mask[row, first : width + len(texts[0])])
        ours, theirs = got[row, places - first], wanted[row, places]
        trace = Trace(
            tokens=[label(token) for token in tokens[row, places].tolist()],
            prompt_length=int((places < width).sum()),
            errors=errors(ours, theirs).max(axis=-1),
            kl=kl_divergence(theirs, ours),
            agrees=ours.argmax(axis=-1) == theirs.argmax(axis=-1),
            allowed=allowed_error(theirs),
            expected_text=list(map(label, texts[0])),
            actual_text=list(map(label, texts[1])),
            divergence=_divergence(expected, actual, row, width, texts, label),
        )
        traces.append(trace)
    return traces


def _teacher_inputs(
    tokens: np.ndarray, width: int, request: Request, facts: TextFacts
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """PyTorch's sequences, their mask and their source. The last token is fed too, so a cached step is measured."""
    inputs = {name: np.repeat(array, len(tokens) // len(array), axis=0) for name, array in request.inputs.items()}
    mask = np.ones_like(tokens)
    if (given := inputs.get("decoder_attention_mask" if facts.source else "attention_mask")) is not None:
        mask[:, width - given.shape[1] : width] = given
    source = {name: array for name, array in inputs.items() if facts.source and not name.startswith("decoder_")}
    end = -1 if facts.has_position_table and mask.sum(axis=1).max() > (facts.declared_positions or 0) else None
    return tokens[:, :end], mask[:, :end], source


def _reference_logits(
    reference: Any, tokens: np.ndarray, mask: np.ndarray, source: dict[str, np.ndarray]
) -> np.ndarray:
    """From one pass with no cache, so that the oracle shares nothing with the path under test."""
    prefix = "decoder_" if source else ""
    inputs = {**source, f"{prefix}input_ids": tokens, f"{prefix}attention_mask": mask}
    if f"{prefix}position_ids" in inspect.signature(reference.forward).parameters:
        inputs[f"{prefix}position_ids"] = positions_from(mask)
    with torch.no_grad(), explained("The reference cannot run", "Pass the model that this graph came from."):
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        return np.asarray(reference(**tensors, use_cache=False, return_dict=True).logits)


def _graph_logits(
    engine: Engine, tokens: np.ndarray, mask: np.ndarray, source: dict[str, np.ndarray], width: int
) -> np.ndarray:
    """The prompt in one pass, then a token a step. A graph with last-token logits has none for the prompt's start."""
    decoding = Decoding(engine, encode(engine, *source.values()) if source else None)
    positions, pieces = positions_from(mask), []
    for end in range(width, tokens.shape[1] + 1):
        progress.report(f"teacher-forcing token {end}")
        new = slice(decoding.length, end)
        pieces.append(decoding.step(tokens[:, new], mask[:, :end], positions[:, new]))
    logits = np.concatenate(pieces, axis=1)
    if engine.bundle.named(engine.bundle.decoder, Role.LAST_LOGITS):
        return logits
    # Any other graph owes logits for every token, and what it leaves out counts as wrong.
    return np.pad(logits, ((0, 0), (tokens.shape[1] - logits.shape[1], 0), (0, 0)), constant_values=np.nan)


def _divergence(
    expected: Generation, actual: Generation, row: int, width: int, texts: tuple[list[int], ...], label: Label
) -> Divergence | None:
    theirs, ours = texts
    if theirs == ours:
        return None
    shorter = min(len(theirs), len(ours))
    index = next((index for index in range(shorter) if theirs[index] != ours[index]), shorter)
    # Counted from the end, since Whisper's prefix is among the new tokens and has no scores.
    steps = expected.scores or ()
    step = len(steps) - (expected.sequences.shape[1] - width - index)
    if expected.sequences_scores is not None and actual.sequences_scores is not None:
        margin = gap = abs(float(expected.sequences_scores[row] - actual.sequences_scores[row]))
    elif index < shorter and step >= 0:
        scores = steps[step][row]
        second, best = np.sort(scores)[-2:]
        margin, gap = float(best - second), abs(float(scores[theirs[index]] - scores[ours[index]]))
    else:
        margin = gap = np.inf
    chosen = [label(text[index]) if index < len(text) else "(the end)" for text in texts]
    return Divergence(index, chosen[0], chosen[1], margin, gap)
