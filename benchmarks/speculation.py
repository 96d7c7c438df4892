"""Greedy search after chat prompts, whose answers do not repeat: with and without an 8-bit draft, beside the peers."""

from benchmarks.cases import OURS, PEERS, add_cases, measure
from benchmarks.common import MODELS, print_table
from benchmarks.contenders import Task
from benchmarks.inputs import QUESTIONS, chat, measure_repetition
from benchmarks.workers import Tool

MODEL = MODELS["SmolLM2"]
NEW_TOKENS = 64
_DRAFTS = {"blocks of 16": Tool("nbtools", "draft"), "blocks of 32": Tool("nbtools", "draft-32")}
# optimum is behind the other two in SmolLM2's greedy case of `generation.py`.
_PEERS = {name: tool for name, tool in PEERS.items() if name != "optimum"}
TOOLS = {OURS: Tool("nbtools"), **_DRAFTS, **_PEERS}


def run(rounds: int) -> None:
    tasks = {question: Task(chat(MODEL, question), NEW_TOKENS, 1) for question in QUESTIONS}
    cases = measure(MODEL, TOOLS, tasks, rounds)
    repeated = {case.label: f"{measure_repetition(tasks[case.label].source, case.tokens):.0%}" for case in cases}
    print_table(
        ["Prompt", "Repeated", *TOOLS, *(f"Fastest peer / {name}" for name in (OURS, *_DRAFTS))],
        (
            [case.label, repeated.get(case.label, ""), *map(case.cell, TOOLS), *map(case.lead, (OURS, *_DRAFTS))]
            for case in (*cases, add_cases("All", cases))
        ),
    )
    print("Milliseconds a call. A * marks tokens other than PyTorch's.\n")
