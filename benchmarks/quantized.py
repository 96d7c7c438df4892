"""SmolLM2 in 8 and 4 bits beside onnxruntime-genai's own builds. `quantization.py` measures the quality."""

from benchmarks.cases import OURS, measure
from benchmarks.common import MODELS, print_table
from benchmarks.contenders import Task
from benchmarks.inputs import QUESTIONS, chat, prompt
from benchmarks.workers import Tool

MODEL = MODELS["SmolLM2"]


def run(rounds: int) -> None:
    tasks = {
        "A prompt of 256 tokens": Task(prompt(MODEL, 256), 1, 1),
        "128 steps after a chat prompt": Task(chat(MODEL, QUESTIONS[0]), 128, 1),
    }
    rows = []
    for bits in (8, 4):
        tools = {OURS: Tool("nbtools", f"int{bits}"), "genai": Tool("genai", f"int{bits}")}
        rows += [
            [bits, case.label, *map(case.cell, tools), case.lead()] for case in measure(MODEL, tools, tasks, rounds)
        ]
    print_table(["Bits", "Work", OURS, "genai", "genai / nbtools"], rows)
