"""Whisper after `optimize()` beside the peers, on one window of sound."""

from benchmarks.cases import OURS, PEERS, label_task, measure
from benchmarks.common import WHISPER, print_table
from benchmarks.contenders import Task
from benchmarks.inputs import features
from benchmarks.workers import Tool

TOOLS = {OURS: Tool("nbtools"), **PEERS}


def build_tasks() -> dict[str, Task]:
    tasks = (Task(features(WHISPER), 32, beams) for beams in (1, 4))
    return {label_task("whisper-tiny", task): task for task in tasks}


def run(rounds: int) -> None:
    cases = measure(WHISPER, TOOLS, build_tasks(), rounds)
    print_table(
        ["Case: sound, new tokens", *TOOLS, "Fastest peer / nbtools"],
        ([case.label, *map(case.cell, TOOLS), case.lead()] for case in cases),
    )
