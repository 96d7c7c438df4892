"""8-bit SmolLM2 beside CTranslate2's int8: greedy speed, and how far our distribution is from PyTorch's."""

import numpy as np
import torch
import transformers

from benchmarks.common import MODELS, print_table
from benchmarks.contenders import Task
from benchmarks.contenders.nbtools import VARIANTS, optimized
from benchmarks.generation import OURS, measure
from benchmarks.inputs import TEXTS, prompt
from benchmarks.workers import Tool
from nbtools.parity.measurements import kl_divergence

MODEL = MODELS["SmolLM2"]
TOOLS = {OURS: Tool("nbtools", "int8"), "CTranslate2": Tool("ctranslate2", "int8")}


def run(rounds: int) -> None:
    (case,) = measure("SmolLM2", MODEL, TOOLS, [Task(prompt(MODEL, 32), 64, 1)], rounds)
    divergences = _divergences()
    print_table(
        ["8 bits", *TOOLS, "CTranslate2 / nbtools", f"Our KL over {len(divergences)} positions"],
        [[case.label, *map(case.cell, TOOLS), case.lead(), f"{divergences.mean():.4f}"]],
    )


@torch.no_grad()
def _divergences() -> np.ndarray:
    session = optimized(MODEL, *VARIANTS["int8"](1))
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows = (session.processor(text, return_tensors="pt").input_ids for text in TEXTS)
    pairs = ((reference(ids).logits[0].numpy(), session.run(input_ids=ids)["logits"][0]) for ids in rows)
    return np.concatenate([kl_divergence(expected, actual) for expected, actual in pairs])
