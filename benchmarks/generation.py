"""`optimize()` and `generate` beside the peers: a batch of one, and a fixed number of new tokens."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.common import MODELS, WHISPER, Spread, alternate, print_table
from benchmarks.contenders import Task
from benchmarks.inputs import features, prompt
from benchmarks.reading import Reader
from benchmarks.workers import Tool, Worker

OURS, ORACLE = "nbtools", "PyTorch"
PEERS = {
    ORACLE: Tool("pytorch"),
    "optimum": Tool("optimum"),
    "CTranslate2": Tool("ctranslate2"),
    "genai": Tool("genai"),
}
SINGLE_FILES = {"`generation_loop`": Tool("nbtools", "loop"), "`generation_op`": Tool("nbtools", "op")}
# Beams, the prompt's length, and new tokens.
TEXT_CASES = ((1, 32, 64), (4, 32, 32), (4, 256, 32))
# genai's builder knows neither of these two.
_LEFT_OUT = {MODELS["gpt2"]: "genai", MODELS["t5-small"]: "genai"}
# These two take part in the greedy cases only.
_READING, _NO_LOOKUP = "reading", "no lookup"
TOOLS = {OURS: Tool("nbtools"), _NO_LOOKUP: Tool("nbtools", _NO_LOOKUP), **PEERS, **SINGLE_FILES}


@dataclass(frozen=True)
class Case:
    label: str
    milliseconds: Mapping[str, Spread]
    differing: Sequence[str]
    """The tools whose tokens are not PyTorch's."""

    def lead(self, name: str = OURS) -> Spread:
        """The fastest peer's time over that of `name`. Beam search never uses prompt lookup."""
        times = self.milliseconds
        fastest = min((times[peer] for peer in PEERS if peer in times), key=lambda each: each.median)
        return fastest / times.get(name, times[OURS])

    def cell(self, name: str) -> str:
        if name not in self.milliseconds:
            return ""
        return f"{self.milliseconds[name].median:.0f}{'*' if name in self.differing else ''}"


def run(rounds: int) -> None:
    texts = []
    for name, model in MODELS.items():
        tasks = [Task(prompt(model, length), new, beams) for beams, length, new in TEXT_CASES]
        texts += measure(name, model, TOOLS, tasks, rounds)
    speech = measure("whisper-tiny", WHISPER, TOOLS, [Task(features(WHISPER), 32, beams) for beams in (1, 4)], rounds)
    shown = [name for name in TOOLS if name != _NO_LOOKUP]
    print_table(
        ["Case: prompt, new tokens", *shown, "Fastest peer / nbtools"],
        ([case.label, *map(case.cell, shown), case.lead()] for case in texts + speech),
    )
    with_lookup, without = (_mean([case.lead(name) for case in texts]) for name in (OURS, _NO_LOOKUP))
    print("Milliseconds a call. A * marks tokens other than PyTorch's.")
    print(f"Geometric mean of the nine text cases: {with_lookup}, and without prompt lookup {without}.\n")
    print_table(
        [
            "Greedy case",
            "Without lookup",
            "Fastest peer / that",
            "Reading",
            "Without lookup / reading",
            "With lookup",
        ],
        (_greedy_row(case) for case in texts + speech if _NO_LOOKUP in case.milliseconds),
    )


def _greedy_row(case: Case) -> list[object]:
    times = case.milliseconds
    ratios = [times[each] / times[_READING] if _READING in times else "" for each in (_NO_LOOKUP, OURS)]
    return [case.label, case.cell(_NO_LOOKUP), case.lead(_NO_LOOKUP), case.cell(_READING), *ratios]


def _mean(ratios: Sequence[Spread]) -> Spread:
    return Spread([statistics.geometric_mean(each) for each in zip(*(ratio.values for ratio in ratios), strict=True)])


def measure(name: str, model: str, tools: Mapping[str, Tool], tasks: Sequence[Task], rounds: int) -> list[Case]:
    with ExitStack() as stack:
        workers = {each: Worker(tool, model) for each, tool in tools.items() if each != _LEFT_OUT.get(model)}
        for worker in workers.values():
            stack.callback(worker.close)
        if _NO_LOOKUP in tools and model != WHISPER:
            workers[_READING] = Reader(model)
        return [_case(name, workers, task, rounds) for task in tasks]


def _case(name: str, workers: Mapping[str, Worker | Reader], task: Task, rounds: int) -> Case:
    workers = {
        each: worker for each, worker in workers.items() if each not in (_READING, _NO_LOOKUP) or task.beams == 1
    }
    for worker in workers.values():
        # Not timed: it loads the graphs, and lets each tool make its buffers.
        worker.run(Task(task.source, 4, task.beams))
    outcomes = alternate({each: partial(worker.run, task) for each, worker in workers.items()}, rounds)
    tokens = {each: [outcome.tokens for outcome in found] for each, found in outcomes.items() if each != _READING}
    if short := [each for each, found in tokens.items() if np.shape(found) != (rounds, task.new)]:
        raise SystemExit(f"{short[0]} did not give {task.new} tokens for {name}.")
    search = "greedy" if task.beams == 1 else f"{task.beams} beams"
    return Case(
        f"{name}, {search}: {'30 s' if task.source.ndim == 3 else task.source.size}, {task.new}",
        {each: Spread([1000 * outcome.seconds for outcome in found]) for each, found in outcomes.items()},
        [each for each in tokens if ORACLE in tokens and tokens[each] != tokens[ORACLE]],
    )
