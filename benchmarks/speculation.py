"""Greedy search with an 8-bit draft beside the fastest float32 peer, on chat prompts whose answers do not repeat."""

from __future__ import annotations

from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import transformers

from benchmarks.common import MODELS, Spread, alternate, print_table
from benchmarks.contenders import Task
from benchmarks.workers import Tool, Worker

MODEL = MODELS["SmolLM2"]
NEW_TOKENS = 64
QUESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do I prepare for a job interview?",
    "Explain how vaccines work.",
)
_DRAFT, _PLAIN, _PEER = "8-bit draft", "No draft", "genai"
TOOLS = {_DRAFT: Tool("nbtools", "draft"), _PLAIN: Tool("nbtools"), _PEER: Tool("genai")}
_REPEATED_LENGTH = 3


def build_tasks() -> list[Task]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    prompts = (tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats)
    return [Task(np.array([prompt]), NEW_TOKENS, 1) for prompt in prompts]


def run(rounds: int) -> None:
    tasks = build_tasks()
    with closing(Worker(Tool("pytorch"), MODEL)) as oracle:
        expected = [oracle.run(task).tokens for task in tasks]
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(tool, MODEL))) for name, tool in TOOLS.items()}
        for worker in workers.values():
            # Not timed: it quantizes the draft, and loads the graphs.
            worker.run(Task(tasks[0].source, 4, 1))
        outcomes = [
            alternate({name: partial(each.run, task) for name, each in workers.items()}, rounds) for task in tasks
        ]
    rows, totals = [], dict.fromkeys(TOOLS, np.zeros(rounds))
    for question, task, tokens, found in zip(QUESTIONS, tasks, expected, outcomes, strict=True):
        times = {name: np.array([1000 * outcome.seconds for outcome in found[name]]) for name in TOOLS}
        totals = {name: totals[name] + times[name] for name in TOOLS}
        differing = [name for name in TOOLS if any(outcome.tokens != tokens for outcome in found[name])]
        rows.append([question, f"{_measure_repetition(task, tokens):.0%}", *_format_times(times, differing)])
    head = ["Prompt", "Repeated", *TOOLS, f"{_PEER} / draft", "No draft / draft"]
    print_table(head, [*rows, ["All", "", *_format_times(totals, [])]])
    print("Milliseconds a call. A * marks tokens other than PyTorch's.\n")


def _measure_repetition(task: Task, tokens: list[int]) -> float:
    """The fraction of the new tokens that end a run of three which has occurred before, in the prompt or the answer."""
    text = [*task.source[0].tolist(), *tokens]
    runs = [tuple(text[end - _REPEATED_LENGTH : end]) for end in range(_REPEATED_LENGTH, len(text) + 1)]
    return float(np.mean([runs[index] in runs[:index] for index in range(len(runs) - len(tokens), len(runs))]))


def _format_times(times: dict[str, np.ndarray], differing: list[str]) -> list[object]:
    spreads = {name: Spread(values.tolist()) for name, values in times.items()}
    cells = [f"{spreads[name].median:.0f}{'*' * (name in differing)}" for name in TOOLS]
    return [*cells, spreads[_PEER] / spreads[_DRAFT], spreads[_PLAIN] / spreads[_DRAFT]]
