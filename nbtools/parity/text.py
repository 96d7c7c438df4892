"""Measure a decoder against PyTorch: free-running, and teacher-forced through the cache."""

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
from nbtools.bundle.bundle import TextFacts
from nbtools.generation.configs import Configs
from nbtools.generation.generate import generate, new_tokens
from nbtools.generation.host import Host
from nbtools.generation.request import Request, request_for
from nbtools.generation.result import Generation
from nbtools.parity.measurements import Divergence, Trace, kl_divergence
from nbtools.parity.samples import NEW_TOKENS, default_prompts
from nbtools.patching import applied
from nbtools.patching.inference import inference_mode
from nbtools.runtime.decoding import Decoding
from nbtools.runtime.engine import Engine
from nbtools.runtime.inputs import positions_from

Label = Callable[[int], str]


def parity_request(inputs: Any, keywords: Mapping[str, Any], facts: TextFacts, configs: Configs) -> Request:
    """As for `generate`, but greedy and short unless the caller says otherwise."""
    given = dict(keywords)
    if "streamer" in given:
        raise Error("parity() takes no streamer, since it generates twice. Use generate() to stream.")
    if inputs is None and "input_ids" not in given:
        given = {**default_prompts(facts, configs.tokenizer), **given}
    if "generation_config" not in given:
        given.setdefault("do_sample", False)
        if not given.keys() & {"max_new_tokens", "max_length"}:
            width = request_for(inputs, {**given, "max_new_tokens": 1}, facts, configs).input_ids.shape[1]
            given["max_new_tokens"] = max(1, min(NEW_TOKENS, (facts.declared_positions or 2**31) - width))
    return request_for(inputs, given, facts, configs)


def measure(engine: Engine, facts: TextFacts, configs: Configs, reference: Any, request: Request) -> list[Trace]:
    tokenizer = configs.tokenizer
    label: Label = str if tokenizer is None else lambda token: tokenizer.decode([token])
    if (size := reference.get_input_embeddings().weight.shape[0]) != facts.vocab_size:
        raise Error(f"The reference has {size} tokens and the graph {facts.vocab_size}. Pass the model it came from.")
    with applied(inference_mode(reference)):
        # Sampling draws the same numbers on both sides.
        with torch.random.fork_rng(devices=[]):
            expected = generate(reference, request, None, keep_scores=True)
        tokens, mask = _teacher_tokens(expected, request, facts)
        wanted = _reference_logits(reference, tokens, mask)
    actual = generate(Host(engine, facts, configs.generation), request, None)
    width = request.input_ids.shape[1]
    got = _graph_logits(engine, tokens, mask, width)
    first = tokens.shape[1] - got.shape[1]
    traces = []
    for row in range(len(tokens)):
        texts = [new_tokens(side.sequences[row], request) for side in (expected, actual)]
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
            divergence=None,
        )
        traces.append(replace(trace, divergence=_divergence(expected, actual, row, texts, label)))
    return traces


def _teacher_tokens(expected: Generation, request: Request, facts: TextFacts) -> tuple[np.ndarray, np.ndarray]:
    """PyTorch's sequences and their mask. The last token is fed too, so that one cached step is always measured."""
    tokens = expected.sequences
    prompts = np.repeat(request.attention_mask, len(tokens) // len(request.input_ids), axis=0)
    mask = np.pad(prompts, ((0, 0), (0, tokens.shape[1] - prompts.shape[1])), constant_values=1)
    if facts.has_position_table and mask.sum(axis=1).max() > (facts.declared_positions or 0):
        return tokens[:, :-1], mask[:, :-1]
    return tokens, mask


def _reference_logits(reference: Any, tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """From one pass with no cache, so that the oracle shares nothing with the path under test."""
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if "position_ids" in inspect.signature(reference.forward).parameters:
        inputs["position_ids"] = positions_from(mask)
    with torch.no_grad(), explained("The reference cannot run", "Pass the model that this graph came from."):
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        return np.asarray(reference(**tensors, use_cache=False, return_dict=True).logits)


def _graph_logits(engine: Engine, tokens: np.ndarray, mask: np.ndarray, width: int) -> np.ndarray:
    """The prompt in one pass, then a token a step. A graph with last-token logits has none for the prompt's start."""
    decoding, positions, pieces = Decoding(engine), positions_from(mask), []
    for end in range(width, tokens.shape[1] + 1):
        progress.report(f"teacher-forcing token {end}")
        new = slice(decoding.length, end)
        pieces.append(decoding.step(tokens[:, new], mask[:, :end], positions[:, new]))
    return np.concatenate(pieces, axis=1)


def _divergence(
    expected: Generation, actual: Generation, row: int, texts: list[list[int]], label: Label
) -> Divergence | None:
    theirs, ours = texts
    if theirs == ours:
        return None
    shorter = min(len(theirs), len(ours))
    index = next((index for index in range(shorter) if theirs[index] != ours[index]), shorter)
    if expected.sequences_scores is not None and actual.sequences_scores is not None:
        margin = gap = abs(float(expected.sequences_scores[row] - actual.sequences_scores[row]))
    elif index < shorter and expected.scores is not None:
        scores = expected.scores[index][row]
        second, best = np.sort(scores)[-2:]
        margin, gap = float(best - second), abs(float(scores[theirs[index]] - scores[ours[index]]))
    else:
        margin = gap = np.inf
    chosen = [label(text[index]) if index < len(text) else "(the end)" for text in texts]
    return Divergence(index, chosen[0], chosen[1], margin, gap)
