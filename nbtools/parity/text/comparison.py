"""Compare a model that generates text with PyTorch.

Both sides first generate by themselves, which compares their searches. The graphs are then teacher-forced on PyTorch's
text, which compares their logits at every position.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from nbtools.base.errors import Error, summarize_error
from nbtools.base.mapped_arrays import map_large_outputs
from nbtools.bundle.bundle import Bundle
from nbtools.data.cases import is_large
from nbtools.data.media_pictures import render_prompts
from nbtools.data.metrics import absolute_errors, compute_tolerance, kl_divergence
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.generation.result import Generation
from nbtools.graph.upcasting import find_rounding
from nbtools.parity.measurements import Candidate, GenerationComparison, TextDivergence, Trace
from nbtools.parity.port_rounding import compute_cast_tolerance, count_port_roundings
from nbtools.parity.text.in_graph import get_max_new_tokens
from nbtools.parity.text.samples import NEW_TOKENS, build_default_inputs, fit_new_tokens
from nbtools.parity.text.teacher_forcing import TeacherForcing
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode
from nbtools.runtime.engine import Engine

Label = Callable[[int], str]
"""Turns a token id into the text that shows it."""

# One position is enough to expose a fault in an exact graph, but a lossy graph's mean KL needs many.
_NEW_TOKENS_WHEN_LOSSY = 48
_NEW_TOKENS_WHEN_LARGE = 8
_CANDIDATES = 5
# These say what is returned, or how PyTorch runs, and choose no token.
_NON_SEARCH_SETTINGS = ("transformers_version", "use_cache", "cache_", "output_", "return_dict", "compile_", "_")
_SAMPLING_SETTINGS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")


def find_differing_settings(
    saved: GenerationConfig, reference: GenerationConfig | None, request: Request
) -> tuple[str, ...]:
    """Name the settings on which two generation configs differ, apart from those that `request` overrides."""
    ours, theirs = _read_settings(saved), _read_settings(reference)
    overridden = {*request.given, *(() if request.settings.get("do_sample") else _SAMPLING_SETTINGS)}
    if "max_new_tokens" in overridden:
        overridden.add("max_length")
    names = (ours.keys() | theirs.keys()) - overridden
    return tuple(sorted(name for name in names if ours.get(name) != theirs.get(name)))


def _read_settings(config: GenerationConfig | None) -> dict[str, Any]:
    """Read the search settings through JSON, so that a live config compares equal to one that was saved."""
    fields = json.loads(config.to_json_string(use_diff=False)) if isinstance(config, GenerationConfig) else {}
    return {name: value for name, value in fields.items() if not name.startswith(_NON_SEARCH_SETTINGS)}


def build_parity_request(generator: Generator, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
    """Build a request as `generate` does, but short and without sampling unless the caller says otherwise."""
    given = dict(keywords)
    whole, bundle = bundle, bundle.inside
    if "streamer" in given:
        raise Error("parity() takes no streamer, since it generates twice. Use generate() to stream.")
    if inputs is None and generator.input_names[0] not in given:
        inputs = build_default_inputs(generator, bundle)
    given = {name: value for name, value in given.items() if name not in generator.dropped_in_parity}
    if "generation_config" not in given:
        given.setdefault("do_sample", False)
    if any(given.get(name) is not None for name in ("generation_config", "max_new_tokens", "max_length")):
        return generator.request(bundle, inputs, given)
    request = generator.request(bundle, inputs, {**given, "max_new_tokens": 1})
    wanted = _NEW_TOKENS_WHEN_LOSSY if bundle.lossy else _NEW_TOKENS_WHEN_LARGE if is_large(bundle) else NEW_TOKENS
    if request.prompt is not None:
        wanted = max(1, min(wanted, get_max_new_tokens(whole, request.prompt.shape[1]) or wanted))
    length = {"max_new_tokens": fit_new_tokens(wanted, request, generator, bundle)}
    return replace(request, given={**request.given, **length}, settings={**request.settings, **length})


def measure(generator: Generator, engine: Engine, reference: torch.nn.Module, request: Request) -> GenerationComparison:
    """Generate on both sides, teacher-force the graphs on the reference's text, and measure the differences."""
    tokenizer = generator.configs.tokenizer
    windowed = generator.comparable(request)
    label: Label = str if tokenizer is None else cache(lambda token: tokenizer.decode([token]) or f"<{token}>")
    with apply_patches(inference_mode(reference)):
        measured = _measure_traces(generator, engine, reference, windowed, label)
        if windowed.rows == request.rows or any(trace.divergence for trace in measured.traces):
            return measured
        # Long audio was compared window by window, so what carries over between windows is still to be tried.
        expected, actual = _run_both(generator, engine, reference, request)
    rows = enumerate(zip(expected.sequences.tolist(), actual.sequences.tolist(), strict=False))
    divergences = (_find_divergence(expected, actual, row, 0, new_ids, label) for row, new_ids in rows)
    first, *others = measured.traces
    return replace(measured, traces=(replace(first, divergence=next(filter(None, divergences), None)), *others))


def compare_searches(
    generator: Generator,
    plain: Generator,
    engine: Engine,
    reference: torch.nn.Module,
    request: Request,
    measured: GenerationComparison,
) -> GenerationComparison:
    """Run the reference's search on a lossy graph's own logits, so that any difference is not due to its weights.

    `generator` may leave its search to a single file, and `plain` runs transformers' search on the graphs in `engine`.
    """
    if measured.other_search or not (measured.differing_settings or generator is not plain):
        return measured
    request = generator.comparable(request)
    adapter = plain.adapter(engine)
    adapter.generation_config = copy.deepcopy(getattr(reference, "generation_config", adapter.generation_config))
    with torch.random.fork_rng(devices=[]):
        actual = generator.run(generator.adapter(engine), request)
    with torch.random.fork_rng(devices=[]):
        expected = plain.run(adapter, request, keep_scores=True)
    # A single file is another graph than the decoder inside it, so rounded activations differ between the two.
    is_noisy = generator is not plain and any(map(find_rounding, engine.bundle.values()))
    width = request.prompt_width(expected.sequences)
    sides = expected, actual
    for row, new_ids in enumerate(zip(*(request.new_tokens(side.sequences) for side in sides), strict=False)):
        trace = measured.traces[min(row, len(measured.traces) - 1)]
        tolerance = max(trace.allowed, float(np.median(trace.errors)) * is_noisy)
        divergence = _find_divergence(expected, actual, row, width, new_ids, str)
        if divergence and not divergence.gap <= 2 * tolerance:
            found = f"on the graph's own logits, PyTorch's search chooses otherwise at new token {divergence.index + 1}"
            return replace(measured, other_search=found)
    return measured


def _run_both(
    generator: Generator, engine: Engine, reference: torch.nn.Module, request: Request
) -> tuple[Generation, Generation]:
    """Generate with the reference and with the graphs, and return the results in that order.

    The graphs run first, so that an error that only PyTorch raises is known to be the reference's fault.
    """
    state = torch.get_rng_state()
    actual = generator.run(generator.adapter(engine), request)
    try:
        # Sampling draws the same numbers on both sides.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            return generator.run(reference, request, keep_scores=True), actual
    except Error as error:
        raise Error(
            f"The reference, a {type(reference).__name__}, cannot generate from what the graph takes: "
            f"{summarize_error(error.__cause__ or error)} Pass the model that this graph came from."
        ) from error


def _measure_traces(
    generator: Generator, engine: Engine, reference: torch.nn.Module, request: Request, label: Label
) -> GenerationComparison:
    expected, actual = _run_both(generator, engine, reference, request)
    other_search = ""
    if len(actual.sequences) != len(expected.sequences):
        other_search = f"the graph returns {len(actual.sequences)} sequences and PyTorch {len(expected.sequences)}"
        actual = replace(
            actual, sequences=actual.sequences[:1].repeat(len(expected.sequences), 0), sequences_scores=None
        )
    test_case = TeacherForcing.from_generation(expected.sequences, request, engine.bundle, reference, generator)
    tokens, mask = test_case.tokens, test_case.mask
    width = test_case.prefill_length
    sides = map_large_outputs(test_case.expected()), map_large_outputs(test_case.actual(engine))
    expected_logits, actual_logits = (side["logits"] for side in sides)
    sizes = expected_logits.shape[-1], actual_logits.shape[-1]
    if sizes[0] != sizes[1]:
        raise Error(f"The reference has {sizes[0]} tokens and the graph {sizes[1]}. Pass its own model.")
    # A graph with last-token logits gives none for the earlier tokens of the prompt.
    first = tokens.shape[1] - actual_logits.shape[1]
    traces = []
    pictures = render_prompts(engine.bundle.text_spec, request.inputs)
    both_texts = zip(request.new_tokens(expected.sequences), request.new_tokens(actual.sequences), strict=True)
    for row, new_ids in enumerate(both_texts):
        positions = first + np.flatnonzero(mask[row, first : width + len(new_ids[0])])
        ours, theirs = actual_logits[row, positions - first], expected_logits[row, positions]
        trace = Trace(
            tokens=[label(token) for token in tokens[row, positions].tolist()],
            prompt_length=int((positions < width).sum()),
            errors=absolute_errors(ours, theirs, equal_nan=True).max(axis=-1),
            kl=kl_divergence(theirs, ours),
            agrees=ours.argmax(axis=-1) == theirs.argmax(axis=-1),
            allowed=compute_tolerance(theirs)
            + compute_cast_tolerance(theirs, ours, count_port_roundings(engine.bundle)),
            expected_text=list(map(label, new_ids[0])),
            actual_text=list(map(label, new_ids[1])),
            divergence=_find_divergence(expected, actual, row, width, new_ids, label),
            scores=_get_beam_scores(expected, actual, row),
            prompt=_describe_prompt(test_case, row, generator.configs.tokenizer),
            reached_limit=any((expected.reached_limit or [])[row : row + 1]),
            picture=pictures.get(row),
            expected_candidates=_list_candidates(theirs, label),
            actual_candidates=_list_candidates(ours, label),
        )
        traces.append(trace)
    settings = find_differing_settings(
        generator.configs.generation, getattr(reference, "generation_config", None), request
    )
    pairs = tuple(test_case.pair_up(*sides))
    unloaded = Engine(engine.bundle, engine.runtime_options)
    return GenerationComparison(tuple(traces), test_case, unloaded, pairs, settings, other_search)


def _list_candidates(logits: np.ndarray, label: Label) -> list[list[Candidate]]:
    """List the top candidates at each position. One position at a time, so that the logits are never copied whole."""
    candidates = []
    for row in logits:
        scores = torch.tensor(row, dtype=torch.float32)
        best, token_ids = scores.topk(min(_CANDIDATES, len(row)))
        columns = token_ids.tolist(), best.tolist(), (best - scores.logsumexp(0)).exp().tolist()
        candidates.append([Candidate(label(token), token, *rest) for token, *rest in zip(*columns, strict=True)])
    return candidates


def _describe_prompt(test_case: TeacherForcing, row: int, tokenizer: PreTrainedTokenizerBase | None) -> str:
    """Decode one row's prompt or encoder input, or number it if it is not text."""
    inputs = test_case.encoder_inputs or {"input_ids": test_case.tokens[:, : test_case.prefill_length]}
    if (ids := inputs.get("input_ids")) is None:
        return f"input {row}"
    real = ids[row][inputs.get("attention_mask", test_case.mask)[row, : ids.shape[1]] == 1].tolist()
    return str(real) if tokenizer is None else str(tokenizer.decode(real, skip_special_tokens=True))


def _get_beam_scores(expected: Generation, actual: Generation, row: int) -> tuple[float, float] | None:
    if expected.sequences_scores is None or actual.sequences_scores is None:
        return None
    return float(expected.sequences_scores[row]), float(actual.sequences_scores[row])


def _find_divergence(
    expected: Generation, actual: Generation, row: int, width: int, new_ids: tuple[list[int], ...], label: Label
) -> TextDivergence | None:
    """Find the first new token at which the two `new_ids` differ, and how close PyTorch's choice was there."""
    theirs, ours = new_ids
    if theirs == ours:
        return None
    shorter = min(len(theirs), len(ours))
    index = next((index for index in range(shorter) if theirs[index] != ours[index]), shorter)
    # Counted from the end, since the new tokens may begin with a forced prefix, which has no scores.
    steps = expected.scores or ()
    step = len(steps) - (expected.sequences.shape[1] - width - index)
    if totals := _get_beam_scores(expected, actual, row):
        margin = gap = abs(totals[0] - totals[1])
    elif index < shorter and step >= 0:
        scores = steps[step][row]
        second, best = np.sort(scores)[-2:]
        margin, gap = float(best - second), abs(float(scores[theirs[index]] - scores[ours[index]]))
    else:
        margin = gap = np.inf
    chosen = [label(text[index]) if index < len(text) else "(the end)" for text in new_ids]
    return TextDivergence(index, chosen[0], chosen[1], margin, gap)
