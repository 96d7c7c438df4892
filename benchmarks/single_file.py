"""The two single files beside the search that runs outside the graph, all called through `generate`."""

from benchmarks import generation, speech
from benchmarks.cases import OURS, measure
from benchmarks.common import MODELS, WHISPER, print_table
from benchmarks.workers import Tool

TOOLS = {OURS: Tool("nbtools"), "`generation_loop`": Tool("nbtools", "loop"), "`generation_op`": Tool("nbtools", "op")}


def run(rounds: int) -> None:
    tasks = {model: generation.build_tasks(name) for name, model in MODELS.items()} | {WHISPER: speech.build_tasks()}
    cases = [case for model, own in tasks.items() for case in measure(model, TOOLS, own, rounds)]
    print_table(["Case: prompt, new tokens", *TOOLS], ([case.label, *map(case.cell, TOOLS)] for case in cases))
