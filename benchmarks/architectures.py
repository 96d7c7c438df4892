"""Recurrent state and experts against PyTorch. The weights are random, which does not change the work."""

from collections.abc import Callable
from functools import partial

import torch
import transformers

import nbtools as nb
from benchmarks.common import THREADS, Spread, alternate, print_table, seconds

_SIZES = {"vocab_size": 8192, "hidden_size": 512, "num_hidden_layers": 4, "eos_token_id": None, "bos_token_id": None}
_ATTENTION = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 1536}
MODELS = {
    "Mamba": ("mamba", {}),
    "Mamba-2": ("mamba2", {"num_heads": 16, "head_dim": 64, "n_groups": 1, "state_size": 128}),
    "Qwen3.5": ("qwen3_5_text", {**_ATTENTION, "linear_num_key_heads": 4, "linear_num_value_heads": 8}),
    "Qwen3-MoE, 4 of 32": (
        "qwen3_moe",
        {**_ATTENTION, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    ),
}
_PROMPT, _STEPS = 256, 32


def run(rounds: int) -> None:
    torch.set_num_threads(THREADS)
    rows = [row for name, (kind, settings) in MODELS.items() for row in _measure(name, kind, settings, rounds)]
    print_table(["Model", "Work", "PyTorch / fresh export", "PyTorch / `optimize()`"], rows)


def _measure(name: str, model_type: str, settings: dict, rounds: int) -> list[list[object]]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    fresh = nb.export(model)
    optimized = nb.Session(fresh.bundle)
    optimized.optimize()
    for session in (fresh, optimized):
        session.configure(threads=THREADS)
    ids = torch.randint(3, _SIZES["vocab_size"], (1, _PROMPT))
    generators: dict[str, Callable] = {
        "PyTorch": model.generate,
        "fresh": fresh.generate,
        "optimized": optimized.generate,
    }
    # With a penalty, the text does not repeat itself, and prompt lookup gains nothing.
    steps = {"input_ids": ids[:, :1], "max_new_tokens": _STEPS, "repetition_penalty": 100.0}
    rows = []
    for work, keywords in {"Prompt": {"input_ids": ids, "max_new_tokens": 1}, "Steps": steps}.items():
        timed = {tool: partial(seconds, partial(generate, **keywords)) for tool, generate in generators.items()}
        # Not counted, since it loads the graphs.
        alternate(timed, 1)
        reference, *ours = map(Spread, alternate(timed, rounds).values())
        rows.append([name, work, *(reference / each for each in ours)])
    return rows
