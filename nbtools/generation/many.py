"""`generate_many`: from the user's prompts to one result for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error, explained
from nbtools.bundle.bundle import Bundle
from nbtools.generation.batching import Scheduler
from nbtools.generation.generations import Generations
from nbtools.generation.generator import Generator
from nbtools.generation.host import one_torch_thread
from nbtools.generation.job import Job
from nbtools.generation.prompts import is_text
from nbtools.generation.ranges import is_whole
from nbtools.generation.request import Request
from nbtools.generation.result import Generation
from nbtools.generation.stopping import find_cut_rows
from nbtools.runtime import inputs as checks
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import room_of

_ONE_SLOT = "a prompt has one slot"
# Each with the value at which it does nothing, and why it can have no other.
_FIXED = {
    "num_beams": (1, _ONE_SLOT),
    "num_return_sequences": (1, _ONE_SLOT),
    "guidance_scale": (1, _ONE_SLOT),
    "streamer": (None, "the prompts' tokens come interleaved"),
    "max_time": (None, "a prompt may have to wait for its slot"),
    "output_scores": (False, "only tokens are kept"),
    "output_logits": (False, "only tokens are kept"),
}


def generate_many(
    generator: Generator, engine: Engine, prompts: Any, max_new_tokens: Any, settings: Mapping[str, Any]
) -> Generations:
    slots, source = _slots_of(engine.bundle), generator.facts.source
    if source and source.kind == "audio":
        raise Error(
            "generate_many() cannot run Whisper's loop over languages and windows. Pass the list to generate()."
        )
    if stray := [name for name in generator.input_names if name in settings]:
        raise Error(f"generate_many() takes no {stray[0]}=. Give each prompt as a text, or as its ids with no padding.")
    prompts = _listed(prompts)
    host, jobs = generator.host(engine), []
    with progress.task("Generating"):
        for index, (prompt, limit) in enumerate(zip(prompts, _limits(max_new_tokens, len(prompts)), strict=True)):
            progress.report(f"checking prompt {index}")
            try:
                request = _request(generator, engine.bundle, prompt, {**settings, "max_new_tokens": limit})
                jobs.append(Job(host, request, generator.facts, prompt if isinstance(prompt, str) else ""))
            except Error as error:
                raise Error(f"Prompt {index}: {error}") from error
        with one_torch_thread(), explained("Generation failed", "Check the settings that were passed."):
            stays = Scheduler(engine, generator.facts, slots, jobs).run()
    return Generations((_result(job, generator.configs.tokenizer) for job in jobs), stays, slots)


def _slots_of(bundle: Bundle) -> int:
    if (slots := room_of(bundle).slots) is None:
        raise Error("generate_many() runs on the slots of a static cache. Apply S.static_cache() first.")
    return slots


def _listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | bytearray | Mapping) or not np.iterable(prompts):
        raise Error(f"generate_many() takes a list of prompts, not {type(prompts).__name__}. For one, use generate().")
    if not (listed := list(prompts)):
        raise Error("The list of prompts is empty. Give at least one.")
    return listed


def _limits(given: Any, count: int) -> Sequence[Any]:
    is_binary = isinstance(given, bytes | bytearray | memoryview)
    given = given.tolist() if hasattr(given, "tolist") and not is_binary else given
    limits = given if isinstance(given, Sequence) and not isinstance(given, str) and not is_binary else [given] * count
    if len(limits) != count:
        raise Error(f"max_new_tokens has {len(limits)} numbers for {count} prompts. Give one for all, or one for each.")
    limits = [each.tolist() if hasattr(each, "tolist") else each for each in limits]
    if wrong := [each for each in limits if not is_whole(each, 1)]:
        raise Error(f"max_new_tokens must be a whole number of 1 or more, not {wrong[0]!r:.80}.")
    return limits


def _request(generator: Generator, bundle: Bundle, prompt: Any, settings: Mapping[str, Any]) -> Request:
    source = generator.facts.source
    if prompt is None or (isinstance(prompt, list | tuple) and not prompt):
        raise Error("It is empty. Give a text, or at least one token id.")
    if not is_text(prompt) and not isinstance(prompt, Mapping) and (not source or source.vocab_size):
        ids = np.atleast_2d(checks.as_array("A prompt", prompt))
        prompt = {"input_ids": ids, "attention_mask": np.ones(ids.shape, np.int64)}
    request = generator.request(bundle, prompt, settings)
    if request.rows != 1:
        raise Error(f"It is a batch of {request.rows}. Give each of them as a prompt of its own.")
    if not request.inputs.get("decoder_attention_mask" if source else "attention_mask", np.ones(1)).all():
        raise Error("It is padded, which a slot of its own makes needless. Leave the padding out.")
    if generator.facts.rope_changes_after and "prefill_chunk_size" in request.settings:
        raise Error(
            "generate_many() runs a prompt in one pass, and this model's RoPE would differ between chunks. "
            "Pass prefill_chunk_size=None, or use generate()."
        )
    for name, (idle, reason) in _FIXED.items():
        if request.settings.get(name, idle) != idle:
            raise Error(f"generate_many() cannot honour {name}, since {reason}. Pass {name}={idle}, or use generate().")
    return request


def _result(job: Job, tokenizer: Any) -> Generation:
    (new,) = job.request.new_tokens(job.tokens)
    text = None if tokenizer is None else [tokenizer.decode(new, skip_special_tokens=True)]
    cut = find_cut_rows([new], job.request.prompt_width(job.tokens), job.request.settings)
    return Generation(job.tokens, text, reached_limit=cut)
