"""The greedy speed of 8-bit SmolLM2 beside CTranslate2's int8. `quantization.py` measures its quality."""

from benchmarks.common import MODELS, print_table
from benchmarks.contenders import Task
from benchmarks.generation import OURS, measure
from benchmarks.inputs import prompt
from benchmarks.workers import Tool

MODEL = MODELS["SmolLM2"]
TOOLS = {OURS: Tool("nbtools", "int8"), "CTranslate2": Tool("ctranslate2", "int8")}


def run(rounds: int) -> None:
    (case,) = measure("SmolLM2", MODEL, TOOLS, [Task(prompt(MODEL, 32), 64, 1)], rounds)
    print_table(["8 bits", *TOOLS, "CTranslate2 / nbtools"], [[case.label, *map(case.cell, TOOLS), case.lead()]])
