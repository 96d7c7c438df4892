"""SmolLM2 in 8 and 4 bits beside onnxruntime-genai's own builds: the time of a prompt and of steps, and the KL."""

from __future__ import annotations

import numpy as np
import onnxruntime
import transformers

from benchmarks.cases import measure
from benchmarks.common import MODELS, print_table
from benchmarks.contenders import Task
from benchmarks.contenders.nbtools import VARIANTS, optimized
from benchmarks.inputs import QUESTIONS, chat, prompt
from benchmarks.workers import Tool
from nbtools.data.metrics import kl_divergence

MODEL = MODELS["SmolLM2"]
PEER = "genai"
TOOLS = {
    8: {
        "`quantize_weights()`": Tool("nbtools", "int8"),
        "`quantize_weights(block_size=32, int8_compute=True)`": Tool("nbtools", "int8-32"),
        "`quantize_dynamic()`": Tool("nbtools", "dynamic"),
        PEER: Tool("genai", "int8"),
    },
    4: {"`quantize_weights(bits=4)`": Tool("nbtools", "int4"), PEER: Tool("genai", "int4")},
}
PROMPT_LENGTH, NEW_TOKENS = 256, 64


def run(rounds: int) -> None:
    print_times(rounds)
    print_errors()


def print_times(rounds: int) -> None:
    tasks = {
        "Prompt": Task(prompt(MODEL, PROMPT_LENGTH), 1, 1),
        "Steps": Task(chat(MODEL, QUESTIONS[0]), NEW_TOKENS, 1),
    }
    rows = []
    for bits, tools in TOOLS.items():
        cases = measure(MODEL, tools, tasks, rounds)
        rows += [
            [bits, name, *(each for case in cases for each in (case.cell(name), case.lead(name)))] for name in tools
        ]
    print_table(["Bits", "Build", *(each for label in tasks for each in (f"{label}, ms", "genai / that"))], rows)


def print_errors() -> None:
    """Print the KL from float32 over the prompt's positions. `print_times` has made genai's files."""
    token_ids, session = prompt(MODEL, PROMPT_LENGTH), optimized(MODEL)
    expected, rows = session.run(input_ids=token_ids)["logits"][0], []
    for bits, tools in TOOLS.items():
        for name, tool in tools.items():
            if name == PEER:
                logits = _run_genai_graph(tool, token_ids)
            else:
                session.apply(*VARIANTS[tool.variant](1))
                logits = session.run(input_ids=token_ids)["logits"]
                session.undo()
            rows.append([bits, name, f"{kl_divergence(expected, logits[0]).mean():.4f}"])
    print_table(["Bits", "Build", "KL"], rows)


def _run_genai_graph(tool: Tool, token_ids: np.ndarray) -> np.ndarray:
    graph = onnxruntime.InferenceSession(tool.folder(MODEL) / "model.onnx")
    config = transformers.AutoConfig.from_pretrained(MODEL)
    empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
    feeds = {each.name: empty for each in graph.get_inputs()}
    return graph.run(["logits"], feeds | {"input_ids": token_ids, "attention_mask": np.ones_like(token_ids)})[0]
