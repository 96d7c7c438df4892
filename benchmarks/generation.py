"""`optimize()` and `generate` beside the peers: a batch of one, and a fixed number of new tokens."""

from __future__ import annotations

import argparse

from benchmarks.cases import NO_LOOKUP, OURS, PEERS, READING, Case, average_ratios, label_task, measure
from benchmarks.common import MODELS, print_table
from benchmarks.contenders import Task
from benchmarks.inputs import measure_repetition, prompt
from benchmarks.workers import Tool

# Beams, the prompt's length, and new tokens.
TEXT_CASES = ((1, 32, 64), (4, 32, 32), (4, 256, 32))
# genai's builder knows neither of these two.
_LEFT_OUT = {"gpt2": "genai", "t5-small": "genai"}


def build_tasks(name: str) -> dict[str, Task]:
    tasks = (Task(prompt(MODELS[name], length), new, beams) for beams, length, new in TEXT_CASES)
    return {label_task(name, task): task for task in tasks}


def run(rounds: int, against: str | None = None) -> None:
    """`against` is an earlier commit of nbtools, which then takes turns with the others."""
    shown = {OURS: Tool("nbtools"), **PEERS, **({against: Tool("earlier", against)} if against else {})}
    cases, tasks = [], {}
    for name, model in MODELS.items():
        tools = {each: tool for each, tool in shown.items() if each != _LEFT_OUT.get(name)}
        tasks |= (own := build_tasks(name))
        cases += measure(model, {**tools, NO_LOOKUP: Tool("nbtools", NO_LOOKUP)}, own, rounds)
    print_table(
        ["Case: prompt, new tokens", *shown, "Fastest peer / nbtools", *([f"{against} / nbtools"] if against else [])],
        (
            [case.label, *map(case.cell, shown), case.lead()]
            + ([case.milliseconds[against] / case.milliseconds[OURS]] if against else [])
            for case in cases
        ),
    )
    greedy = [case for case in cases if NO_LOOKUP in case.milliseconds]
    beams = average_ratios([case.lead() for case in cases if case not in greedy])
    with_lookup, without = (average_ratios([case.lead(name) for case in greedy]) for name in (OURS, NO_LOOKUP))
    print("Milliseconds a call. A * marks tokens other than PyTorch's.")
    print(f"Geometric means: beams {beams}; greedy {with_lookup}, and without prompt lookup {without}.\n")
    print_table(
        ["Greedy case", "Repeated", "No lookup", "Fastest peer / that", "Gain of lookup", "No lookup / reading"],
        (_describe_lookup(case, tasks[case.label]) for case in greedy),
    )


def _describe_lookup(case: Case, task: Task) -> list[object]:
    times, repeated = case.milliseconds, measure_repetition(task.source, case.tokens)
    ratios = [case.lead(NO_LOOKUP), times[NO_LOOKUP] / times[OURS], times[NO_LOOKUP] / times[READING]]
    return [case.label, f"{repeated:.0%}", case.cell(NO_LOOKUP), *ratios]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="an earlier commit of nbtools to time beside this one")
    parser.add_argument("--rounds", type=int, default=3, help="how often each tool is loaded and runs each case")
    run(**vars(parser.parse_args()))
