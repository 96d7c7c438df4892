"""One prompt of `generate_many`, with the rules by which `generate` would continue it.

Continuous batching: as soon as a row ends, its slot goes to the next prompt.

`generate_many`: from the user's prompts to one result for each.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import TextSpec
from nbtools.data import inputs as checks
from nbtools.data.text import is_text
from nbtools.generation.adapter import one_torch_thread
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.generation.result import Generation, Generations, Stay
from nbtools.generation.search.logits_processors import LogitsProcessors, chosen
from nbtools.generation.settings import is_whole
from nbtools.generation.stopping import find_cut_rows
from nbtools.runtime.caches.static import PLACES, Slots
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import get_capacity
from nbtools.runtime.role_runner import LOGITS_TO_KEEP, MASK, POSITIONS, TOKENS


class Job:
    def __init__(self, adapter: Any, request: Request, spec: TextSpec, label: str) -> None:
        self.request, self.label, source = request, label, spec.encoder_input
        self.source = request.inputs[source.name][0] if source else None
        self.source_mask = request.inputs["attention_mask"][0] if source and source.is_masked else None
        # transformers prepares the call as ever, checks that it fits, and hands over where its own loop would start.
        with explain_errors("Generation failed", "Check the settings that were passed."):
            prepared = adapter.generate(**request.arguments(), custom_generate=_handed_over)
        prompt, processors, self._criteria, self._samples = prepared
        self._rules = LogitsProcessors(processors, self._criteria, spec.vocab_size)
        self.tokens: np.ndarray = prompt.numpy()
        """The prompt and what has been chosen since, as one row."""

    def choose(self, logits: np.ndarray) -> bool:
        """Append the next token, and say whether it was the last."""
        scores = self._rules.scored(self.tokens, logits[None].astype(np.float32, copy=False))
        token = chosen(scores, self._samples)
        self.tokens = np.hstack([self.tokens, token[None]])
        if self._rules.are_plain:
            return bool(self._rules.ends(token, self.tokens.size)[0])
        return bool(self._criteria(torch.tensor(self.tokens), torch.tensor(scores))[0])


def _handed_over(
    model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **_: Any
) -> list[Any]:
    return [input_ids, logits_processor, stopping_criteria, generation_config.do_sample]


class Scheduler:
    def __init__(self, engine: Engine, text: TextSpec, slots: int, jobs: Sequence[Job]) -> None:
        self._slots = Slots(engine, slots)
        self._has_prompt_graph = not engine.bundle.named(engine.bundle.decoder, Role.CROSS)
        self._text, self._jobs = text, jobs
        # Those that may run longest go first, so that few slots stand empty at the end.
        self._waiting = deque(sorted(jobs, key=lambda job: -job.request.settings["max_new_tokens"]))
        self._held: list[Job | None] = [None] * slots
        self._places = np.zeros(slots, np.int64)
        self._steps = 0
        self._stays: dict[Job, Stay] = {}

    def run(self) -> list[Stay]:
        while self._fill():
            progress.report(f"step {self._steps + 1}, with {len(self._waiting)} prompts waiting")
            self._step()
        return [self._stays[job] for job in self._jobs]

    def _fill(self) -> bool:
        """Whether there is anything left to run."""
        for slot in range(len(self._held)):
            while self._held[slot] is None and self._waiting:
                self._admit(self._waiting.popleft(), slot)
        return any(self._held)

    def _admit(self, job: Job, slot: int) -> None:
        self._held[slot], self._places[slot] = job, 0
        self._stays[job] = Stay(slot, self._steps, self._steps, job.label)
        if job.source is not None:
            self._slots.encode(slot, job.source, job.source_mask)
        if self._has_prompt_graph:
            self._prefill(job, slot)

    def _prefill(self, job: Job, slot: int) -> None:
        tokens, self._places[slot] = job.tokens, 0
        given = {TOKENS: tokens, MASK: np.ones_like(tokens), POSITIONS: np.arange(tokens.size)[None]}
        results = self._slots.prefill(slot, {**given, LOGITS_TO_KEEP: np.array([1])})
        self._advance(job, slot, tokens.size, results.logits[0, -1])

    def _step(self) -> None:
        jobs = self._choose_jobs()
        # A slot that waits writes an entry at its next place, which its own next step replaces.
        tokens, positions = np.zeros((2, len(self._held), 1), np.int64)
        for slot, job in jobs.items():
            tokens[slot], positions[slot] = job.tokens[0, self._places[slot]], self._places[slot]
        logits = self._slots.step({TOKENS: tokens, POSITIONS: positions, PLACES: self._places}).logits
        self._steps += 1
        for slot, job in jobs.items():
            self._advance(job, slot, 1, logits[slot, -1])

    def _choose_jobs(self) -> dict[int, Job]:
        """The jobs of the next step, by slot: all of them, unless they need different RoPE frequencies.

        A pass takes its frequencies from its largest position, so one long text would change all the others.
        """
        threshold = self._text.rope_changes_after
        groups: dict[int, dict[int, Job]] = defaultdict(dict)
        for slot, job in enumerate(self._held):
            if job:
                place = int(self._places[slot])
                is_scaled = threshold is not None and place >= threshold
                groups[place if is_scaled and self._text.has_dynamic_rope else int(is_scaled)][slot] = job
        # The shortest first, so that they catch up with the others and share their steps from there on.
        return groups[min(groups)]

    def _advance(self, job: Job, slot: int, fed: int, logits: np.ndarray) -> None:
        self._places[slot] += fed
        # An encoder-decoder is fed its prompt a token a step, and chooses only after the last of them.
        if self._places[slot] == job.tokens.size and job.choose(logits):
            self._stays[job] = Stay(slot, self._stays[job].start, self._steps, job.label)
            self._held[slot], self._places[slot] = None, 0
        elif self._places[slot] == self._text.rebuilds_cache_after:
            self._prefill(job, slot)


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
    slots, source = _slots_of(engine.bundle), generator.spec.encoder_input
    if source and source.kind == "audio":
        raise Error(
            "generate_many() cannot run Whisper's loop over languages and windows. Pass the list to generate()."
        )
    if stray := [name for name in generator.input_names if name in settings]:
        raise Error(f"generate_many() takes no {stray[0]}=. Give each prompt as a text, or as its ids with no padding.")
    prompts = _listed(prompts)
    adapter, jobs = generator.adapter(engine), []
    with progress.task("Generating"):
        for index, (prompt, limit) in enumerate(zip(prompts, _limits(max_new_tokens, len(prompts)), strict=True)):
            progress.report(f"checking prompt {index}")
            try:
                request = _request(generator, engine.bundle, prompt, {**settings, "max_new_tokens": limit})
                jobs.append(Job(adapter, request, generator.spec, prompt if isinstance(prompt, str) else ""))
            except Error as error:
                raise Error(f"Prompt {index}: {error}") from error
        with one_torch_thread(), explain_errors("Generation failed", "Check the settings that were passed."):
            stays = Scheduler(engine, generator.spec, slots, jobs).run()
    return Generations((_result(job, generator.configs.tokenizer) for job in jobs), stays, slots)


def _slots_of(bundle: Bundle) -> int:
    if (slots := get_capacity(bundle).slots) is None:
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
    source = generator.spec.encoder_input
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
    if generator.spec.rope_changes_after and "prefill_chunk_size" in request.settings:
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
