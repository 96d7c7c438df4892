"""Time calls of `generate` in several tools, which take turns and are loaded anew for each round."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.common import THREADS, Spread
from benchmarks.contenders import Task
from benchmarks.reading import Reader
from benchmarks.workers import Outcome, Tool, Worker

OURS, ORACLE = "nbtools", "PyTorch"
PEERS = {
    ORACLE: Tool("pytorch"),
    "optimum": Tool("optimum"),
    "CTranslate2": Tool("ctranslate2"),
    "genai": Tool("genai"),
}
READING, NO_LOOKUP = "reading", "no lookup"
"""These two take part in greedy search only."""
# Enough for each tool to make its buffers.
_WARM_UP_TOKENS = 3


@dataclass(frozen=True)
class Case:
    """One task, with each tool's time in each round."""

    label: str
    milliseconds: Mapping[str, Spread]
    differing: Sequence[str] = ()
    """The tools whose tokens are not PyTorch's."""
    tokens: Sequence[int] = ()
    """PyTorch's new tokens, if it took part."""

    def lead(self, name: str = OURS) -> Spread:
        """The fastest peer's time over that of `name`."""
        times = self.milliseconds
        return min((times[peer] for peer in PEERS if peer in times), key=lambda each: each.median) / times[name]

    def cell(self, name: str) -> str:
        if name not in self.milliseconds:
            return ""
        return f"{self.milliseconds[name].median:.0f}{'*' if name in self.differing else ''}"


def add_cases(label: str, cases: Sequence[Case]) -> Case:
    """Add up each tool's times, round by round."""
    totals = {name: np.sum([case.milliseconds[name].values for case in cases], 0) for name in cases[0].milliseconds}
    differing = [name for case in cases for name in case.differing]
    return Case(label, {name: Spread(total.tolist()) for name, total in totals.items()}, differing)


def average_ratios(ratios: Sequence[Spread]) -> Spread:
    """Take the geometric mean, round by round."""
    return Spread([statistics.geometric_mean(each) for each in zip(*(ratio.values for ratio in ratios), strict=True)])


def label_task(name: str, task: Task) -> str:
    search = "greedy" if task.beams == 1 else f"{task.beams} beams"
    return f"{name}, {search}: {'30 s' if task.source.ndim == 3 else task.source.size}, {task.new}"


def measure(model: str, tools: Mapping[str, Tool], tasks: Mapping[str, Task], rounds: int) -> list[Case]:
    """Time each of `tasks`, which are given by label. Every other round runs the tools in the reverse order.

    PyTorch, which is far behind the others, runs only in the first round, and that time stands for all.
    """
    outcomes: dict[str, dict[str, list[Outcome]]] = {label: {} for label in tasks}
    warm_up = [replace(task, new=min(task.new, _WARM_UP_TOKENS)) for task in tasks.values()]
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(tool, model))) for name, tool in tools.items()}
        workers |= {READING: Reader(model)} if NO_LOOKUP in tools else {}
        for index in range(rounds):
            # Two loads of one graph can differ by a fifth, so no tool keeps its luck for more than a round.
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(lambda worker: worker.load(warm_up), workers.values()))
            for label, task in tasks.items():
                for name in list(workers)[:: -1 if index % 2 else 1]:
                    if task.beams == 1 or name not in (READING, NO_LOOKUP):
                        outcomes[label].setdefault(name, []).append(workers[name].run(task))
            if oracle := workers.pop(ORACLE, None):
                oracle.close()
                for found in outcomes.values():
                    found[ORACLE] *= rounds
    return [_build_case(label, task, outcomes[label]) for label, task in tasks.items()]


def _build_case(label: str, task: Task, outcomes: Mapping[str, Sequence[Outcome]]) -> Case:
    tokens = {name: [outcome.tokens for outcome in found] for name, found in outcomes.items() if name != READING}
    if short := [name for name, found in tokens.items() if any(len(each) != task.new for each in found)]:
        raise SystemExit(f"{short[0]} did not give {task.new} tokens for {label}.")
    return Case(
        label,
        {name: Spread([1000 * outcome.seconds for outcome in found]) for name, found in outcomes.items()},
        [name for name in tokens if ORACLE in tokens and tokens[name] != tokens[ORACLE]],
        tokens[ORACLE][0] if ORACLE in tokens else (),
    )
