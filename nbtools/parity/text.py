"""Measure a model that generates against PyTorch: free-running, and teacher-forced through the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nbtools.base.errors import Error, gist
from nbtools.base.rounding import allowed_error, errors
from nbtools.bundle.bundle import Bundle
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.generation.result import Generation
from nbtools.parity.forcing import Forcing
from nbtools.parity.measurements import Divergence, Measured, Trace, kl_divergence
from nbtools.parity.samples import NEW_TOKENS, default_inputs, fitting_length
from nbtools.patching import applied
from nbtools.patching.inference import inference_mode
from nbtools.runtime.engine import Engine

Label = Callable[[int], str]

# An exact graph is wrong at one position or at none, but a mean KL needs many.
_NEW_TOKENS_WHEN_LOSSY = 48


def parity_request(generator: Generator, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
    """As for `generate`, but without sampling and short, unless the caller says otherwise."""
    given = dict(keywords)
    if "streamer" in given:
        raise Error("parity() takes no streamer, since it generates twice. Use generate() to stream.")
    if inputs is None and generator.input_names[0] not in given:
        inputs = default_inputs(generator, bundle)
    # Asking PyTorch's Whisper for these would switch the user's model to another attention for good.
    given.pop("return_token_timestamps", None)
    if "generation_config" not in given:
        given.setdefault("do_sample", False)
    if any(given.get(name) is not None for name in ("generation_config", "max_new_tokens", "max_length")):
        return generator.request(bundle, inputs, given)
    request = generator.request(bundle, inputs, {**given, "max_new_tokens": 1})
    wanted = _NEW_TOKENS_WHEN_LOSSY if bundle.lossy else NEW_TOKENS
    length = {"max_new_tokens": fitting_length(wanted, request, generator, bundle)}
    return replace(request, given={**request.given, **length}, settings={**request.settings, **length})


def measure(generator: Generator, engine: Engine, reference: Any, request: Request) -> Measured:
    tokenizer, pieces = generator.configs.tokenizer, generator.comparable(request)
    label: Label = str if tokenizer is None else lambda token: tokenizer.decode([token]) or f"<{token}>"
    with applied(inference_mode(reference)):
        measured = _measured(generator, engine, reference, pieces, label)
        if pieces.rows == request.rows or any(trace.divergence for trace in measured.traces):
            return measured
        # Long audio was compared window by window, so what carries over between windows is still to be tried.
        expected, actual = _run_both(generator, engine, reference, request)
    wholes = enumerate(zip(expected.sequences.tolist(), actual.sequences.tolist(), strict=True))
    partings = (_divergence(expected, actual, row, 0, texts, label) for row, texts in wholes)
    first, *others = measured.traces
    return replace(measured, traces=(replace(first, divergence=next(filter(None, partings), None)), *others))


def _run_both(generator: Generator, engine: Engine, reference: Any, request: Request) -> tuple[Generation, Generation]:
    """The graph goes first, so that what fails in PyTorch alone is known to be the reference's fault."""
    state = torch.get_rng_state()
    actual = generator.run(generator.host(engine), request)
    try:
        # Sampling draws the same numbers on both sides.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            return generator.run(reference, request, keep_scores=True), actual
    except Error as error:
        raise Error(
            f"The reference, a {type(reference).__name__}, cannot generate from what the graph takes: "
            f"{gist(error.__cause__ or error)} Pass the model that this graph came from."
        ) from error


def _measured(generator: Generator, engine: Engine, reference: Any, request: Request, label: Label) -> Measured:
    expected, actual = _run_both(generator, engine, reference, request)
    trial = Forcing.of(expected.sequences, request, generator.facts, reference)
    tokens, mask, width = trial.tokens, trial.mask, trial.width
    wanted, got = trial.expected()["logits"], trial.actual(engine)["logits"]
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
            scores=_scores(expected, actual, row),
        )
        traces.append(trace)
    return Measured(tuple(traces), trial, Engine(engine.bundle, engine.placement))


def _scores(expected: Generation, actual: Generation, row: int) -> tuple[float, float] | None:
    if expected.sequences_scores is None or actual.sequences_scores is None:
        return None
    return float(expected.sequences_scores[row]), float(actual.sequences_scores[row])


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
    if totals := _scores(expected, actual, row):
        margin = gap = abs(totals[0] - totals[1])
    elif index < shorter and step >= 0:
        scores = steps[step][row]
        second, best = np.sort(scores)[-2:]
        margin, gap = float(best - second), abs(float(scores[theirs[index]] - scores[ours[index]]))
    else:
        margin = gap = np.inf
    chosen = [label(text[index]) if index < len(text) else "(the end)" for text in texts]
    return Divergence(index, chosen[0], chosen[1], margin, gap)
