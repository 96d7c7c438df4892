"""Continuous batching: as soon as a row ends, its slot goes to the next prompt."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from nbtools.base import progress
from nbtools.bundle.bundle import TextFacts
from nbtools.bundle.roles import Role
from nbtools.generation.generations import Stay
from nbtools.generation.job import Job
from nbtools.runtime.engine import Engine
from nbtools.runtime.slots import PLACES, Slots
from nbtools.runtime.stage import LOGITS_TO_KEEP, MASK, POSITIONS, TOKENS


class Scheduler:
    def __init__(self, engine: Engine, text: TextFacts, slots: int, jobs: Sequence[Job]) -> None:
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
