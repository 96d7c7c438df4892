"""What the benchmarks share: the models, taking turns, and ratios with their spread."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

THREADS = 2
MODELS = {
    "gpt2": "openai-community/gpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5-small": "google-t5/t5-small",
}
WHISPER = "openai/whisper-tiny"
WORK = Path(__file__).parent.parent / ".benchmarks"
"""The peers' environment, and the models as each tool has converted them."""


@dataclass(frozen=True)
class Spread:
    """One value for each round, shown as the median with the lowest and the highest."""

    values: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __truediv__(self, other: Spread) -> Spread:
        """Round by round, so that a slow minute of the machine counts against both sides."""
        return Spread([mine / theirs for mine, theirs in zip(self.values, other.values, strict=True)])

    def __format__(self, spec: str) -> str:
        spec = spec or ".2f"
        return f"{self.median:{spec}} ({min(self.values):{spec}} to {max(self.values):{spec}})"


def alternate(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each contender's results. They take turns, and every other round runs in the reverse order."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for docs/benchmarks.md."""
    lines = [f"| {' | '.join(map(format, row))} |" for row in (head, *rows)]
    print(lines[0], "|" + "---|" * len(head), *lines[1:], "", sep="\n", flush=True)
