"""`generate_many`, by continuous batching on a static KV cache.

Each prompt runs in one slot of the cache. As soon as it finishes, its slot goes to the next waiting prompt.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase, StoppingCriteriaList

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import TextSpec
from nbtools.data import inputs as checks
from nbtools.data.generation_settings import SearchBackend, validate_values
from nbtools.data.text import is_text
from nbtools.generation.adapter import GenerationAdapter, one_torch_thread
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.generation.result import Generation, Generations, Stay
from nbtools.generation.search.greedy import select_tokens
from nbtools.generation.search.logits_processors import LogitsProcessors
from nbtools.runtime.caches.static import PLACES, Slots
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import get_capacity
from nbtools.runtime.role_runner import LOGITS_TO_KEEP, MASK, POSITIONS, TOKENS

CONTINUOUS_BATCHING = SearchBackend(
    {
        **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), "a prompt has one slot"),
        "streamer": "the prompts' tokens come interleaved",
        "max_time": "a prompt may have to wait for its slot",
        **dict.fromkeys(("output_scores", "output_logits"), "only tokens are kept"),
    },
    "generate_many() cannot honour {name}, since {reason}. Pass {name}={neutral}, or use generate().",
)


def generate_many(
    generator: Generator, engine: Engine, prompts: Any, max_new_tokens: Any, settings: Mapping[str, Any]
) -> Generations:
    """Validate every prompt, then generate for all of them. `max_new_tokens` is one limit, or one for each prompt."""
    if obstacle := generator.continuous_batching_obstacle:
        raise Error(f"generate_many() cannot run {obstacle}. Pass the list to generate().")
    if (slots := get_capacity(engine.bundle).slots) is None:
        raise Error("generate_many() runs on the slots of a static cache. Apply S.static_cache() first.")
    if tensors := [name for name in generator.input_names if name in settings]:
        raise Error(
            f"generate_many() takes no {tensors[0]}=. Give each prompt as a text, or as its ids with no padding."
        )
    prompts = _list_prompts(prompts)
    adapter = generator.adapter(engine)
    jobs = []
    with progress.task("Generating"):
        for index, (prompt, limit) in enumerate(zip(prompts, _list_limits(max_new_tokens, len(prompts)), strict=True)):
            progress.report(f"checking prompt {index}")
            try:
                request = _build_request(generator, engine.bundle, prompt, {**settings, "max_new_tokens": limit})
                jobs.append(PromptJob(adapter, request, generator.spec, prompt if isinstance(prompt, str) else ""))
            except Error as error:
                raise Error(f"Prompt {index}: {error}") from error
        with one_torch_thread(), explain_errors("Generation failed", "Check the settings that were passed."):
            stays = Scheduler(engine, generator.spec, slots, jobs).run()
    return Generations((job.build_result(generator.configs.tokenizer) for job in jobs), stays, slots)


def _list_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | bytearray | Mapping) or not np.iterable(prompts):
        raise Error(f"generate_many() takes a list of prompts, not {type(prompts).__name__}. For one, use generate().")
    if not (listed := list(prompts)):
        raise Error("The list of prompts is empty. Give at least one.")
    return listed


def _list_limits(given: Any, count: int) -> list[int]:
    """Validate `max_new_tokens`, and expand it to one limit for each of `count` prompts."""
    is_binary = isinstance(given, bytes | bytearray | memoryview)
    given = given.tolist() if hasattr(given, "tolist") and not is_binary else given
    limits = given if isinstance(given, Sequence) and not isinstance(given, str) and not is_binary else [given] * count
    if len(limits) != count:
        raise Error(f"max_new_tokens has {len(limits)} numbers for {count} prompts. Give one for all, or one for each.")
    plain = [each.tolist() if hasattr(each, "tolist") else each for each in limits]
    for limit in plain:
        validate_values({"max_new_tokens": limit})
    return plain


def _build_request(generator: Generator, bundle: Bundle, prompt: Any, settings: Mapping[str, Any]) -> Request:
    """Validate one prompt as `generate` would, and refuse what a single slot cannot run."""
    encoder = generator.spec.encoder_input
    if prompt is None or (isinstance(prompt, list | tuple) and not prompt):
        raise Error("It is empty. Give a text, or at least one token id.")
    if not is_text(prompt) and not isinstance(prompt, Mapping) and (not encoder or encoder.vocab_size):
        ids = np.atleast_2d(checks.as_array("A prompt", prompt))
        prompt = {"input_ids": ids, "attention_mask": np.ones(ids.shape, np.int64)}
    request = generator.request(bundle, prompt, settings)
    if request.rows != 1:
        raise Error(f"It is a batch of {request.rows}. Give each of them as a prompt of its own.")
    if not request.inputs.get("decoder_attention_mask" if encoder else "attention_mask", np.ones(1)).all():
        raise Error("It is padded, and a prompt in its own slot needs no padding. Leave the padding out.")
    if generator.spec.rope_changes_after and "prefill_chunk_size" in request.settings:
        raise Error(
            "generate_many() runs a prompt in one pass, and this model's RoPE would differ between chunks. "
            "Pass prefill_chunk_size=None, or use generate()."
        )
    CONTINUOUS_BATCHING.refuse_unsupported(request.settings)
    return request


class PromptJob:
    """One prompt, with the logits processors and stopping criteria under which `generate` would continue it."""

    def __init__(self, adapter: GenerationAdapter, request: Request, spec: TextSpec, label: str) -> None:
        self.request = request
        self.label = label
        encoder = spec.encoder_input
        self.encoder_input = request.inputs[encoder.name][0] if encoder else None
        self.encoder_mask = request.inputs["attention_mask"][0] if encoder and encoder.is_masked else None
        # transformers prepares the call as usual, checks that it fits, and returns where its own loop would start.
        with explain_errors("Generation failed", "Check the settings that were passed."):
            prepared = adapter.generate(**request.arguments(), custom_generate=_return_prepared_call)
        prompt, processors, self._criteria, self._do_sample = prepared
        self._processors = LogitsProcessors(processors, self._criteria, spec.vocab_size)
        self.token_ids: np.ndarray = prompt.numpy()
        """The prompt and the tokens generated so far, as a batch of one."""

    def append_token(self, logits: np.ndarray) -> bool:
        """Choose the next token from `logits` and append it. Returns whether it was the last."""
        scores = self._processors.apply(self.token_ids, logits[None].astype(np.float32, copy=False))
        token = select_tokens(scores, self._do_sample)
        self.token_ids = np.hstack([self.token_ids, token[None]])
        if self._processors.stops_by_length_or_eos:
            return bool(self._processors.should_stop(token, self.token_ids.size)[0])
        return bool(self._criteria(torch.tensor(self.token_ids), torch.tensor(scores))[0])

    def build_result(self, tokenizer: PreTrainedTokenizerBase | None) -> Generation:
        (new_tokens,) = self.request.new_tokens(self.token_ids)
        text = None if tokenizer is None else [tokenizer.decode(new_tokens, skip_special_tokens=True)]
        reached_limit = self.request.has_reached_limit(new_tokens, self.request.prompt_width(self.token_ids))
        return Generation(self.token_ids, text, reached_limit=[reached_limit])


def _return_prepared_call(
    model: GenerationAdapter,
    input_ids: torch.Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **_: Any,
) -> list[Any]:
    return [input_ids, logits_processor, stopping_criteria, generation_config.do_sample]


class Scheduler:
    """Assigns waiting prompts to free slots, and runs decode steps until every prompt has finished."""

    def __init__(self, engine: Engine, spec: TextSpec, slots: int, jobs: Sequence[PromptJob]) -> None:
        self._cache = Slots(engine, slots)
        self._has_prefill_graph = not engine.bundle.named(engine.bundle.decoder, Role.CROSS)
        self._spec = spec
        self._jobs = jobs
        # Those that may run longest go first, so that few slots stand empty at the end.
        self._waiting = deque(sorted(jobs, key=lambda job: -job.request.settings["max_new_tokens"]))
        self._running: list[PromptJob | None] = [None] * slots
        self._cached_lengths = np.zeros(slots, np.int64)
        self._steps = 0
        self._stays: dict[PromptJob, Stay] = {}

    def run(self) -> list[Stay]:
        """Run all jobs, and return for each one in which slot and during which steps it ran."""
        while self._fill_slots():
            progress.report(f"step {self._steps + 1}, with {len(self._waiting)} prompts waiting")
            self._decode_step()
        return [self._stays[job] for job in self._jobs]

    def _fill_slots(self) -> bool:
        """Admit waiting jobs to the free slots. Returns whether any job is running."""
        for slot in range(len(self._running)):
            while self._running[slot] is None and self._waiting:
                self._admit(self._waiting.popleft(), slot)
        return any(self._running)

    def _admit(self, job: PromptJob, slot: int) -> None:
        self._running[slot] = job
        self._cached_lengths[slot] = 0
        self._stays[job] = Stay(slot, self._steps, self._steps, job.label)
        if job.encoder_input is not None:
            self._cache.encode(slot, job.encoder_input, job.encoder_mask)
        if self._has_prefill_graph:
            self._prefill(job, slot)

    def _prefill(self, job: PromptJob, slot: int) -> None:
        tokens = job.token_ids
        self._cached_lengths[slot] = 0
        feeds = {TOKENS: tokens, MASK: np.ones_like(tokens), POSITIONS: np.arange(tokens.size)[None]}
        outputs = self._cache.prefill(slot, {**feeds, LOGITS_TO_KEEP: np.array([1])})
        self._advance(job, slot, tokens.size, outputs.logits[0, -1])

    def _decode_step(self) -> None:
        jobs = self._select_jobs()
        # A slot that sits this step out writes a dummy entry at its next position, which its own next step replaces.
        tokens, positions = np.zeros((2, len(self._running), 1), np.int64)
        for slot, job in jobs.items():
            positions[slot] = self._cached_lengths[slot]
            tokens[slot] = job.token_ids[0, self._cached_lengths[slot]]
        logits = self._cache.step({TOKENS: tokens, POSITIONS: positions, PLACES: self._cached_lengths}).logits
        self._steps += 1
        for slot, job in jobs.items():
            self._advance(job, slot, 1, logits[slot, -1])

    def _select_jobs(self) -> dict[int, PromptJob]:
        """Select the jobs of the next step, by slot: all of them, unless they need different RoPE frequencies.

        A pass takes its frequencies from its largest position, so one long sequence would change all the others.
        """
        threshold = self._spec.rope_changes_after
        groups: dict[int, dict[int, PromptJob]] = defaultdict(dict)
        for slot, job in enumerate(self._running):
            if job:
                position = int(self._cached_lengths[slot])
                is_scaled = threshold is not None and position >= threshold
                groups[position if is_scaled and self._spec.has_dynamic_rope else int(is_scaled)][slot] = job
        # The shortest first, so that they catch up with the others and share their steps from there on.
        return groups[min(groups)]

    def _advance(self, job: PromptJob, slot: int, fed: int, logits: np.ndarray) -> None:
        """Record that `fed` more tokens of `job` are cached, choose its next one, and free its slot if it is done."""
        self._cached_lengths[slot] += fed
        # An encoder-decoder is fed its prompt one token a step, and chooses only after the last of them.
        if self._cached_lengths[slot] == job.token_ids.size and job.append_token(logits):
            self._stays[job] = Stay(slot, self._stays[job].start, self._steps, job.label)
            self._running[slot] = None
            self._cached_lengths[slot] = 0
        elif self._cached_lengths[slot] == self._spec.rebuilds_cache_after:
            self._prefill(job, slot)
