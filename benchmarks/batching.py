"""`generate_many` on 32 prompts of mixed output length, beside fixed batches of the same width."""

from functools import partial

import numpy as np

from benchmarks.common import MODELS, Spread, alternate, print_table, seconds
from benchmarks.contenders.nbtools import optimized
from benchmarks.inputs import prompt
from nbtools import surgery as S

SLOTS, PROMPT_LENGTH, LONGEST = 8, 16, 96
# Evenly spread, and evenly in proportion, which gives many short answers and a few long ones.
MIXES = {"even": np.linspace(4, LONGEST, 32), "mostly short": np.geomspace(4, LONGEST, 32)}


def run(rounds: int) -> None:
    rows = [[name, *row] for name, model in MODELS.items() for row in _rows(model, rounds)]
    print_table(["Model", "Lengths", "Fixed, ms", "`generate_many`, ms", "Fixed / many", "The same, in steps"], rows)


def _rows(model: str, rounds: int) -> list[list[object]]:
    fixed = optimized(model)
    source = {"max_input_length": PROMPT_LENGTH} if "encoder" in fixed.bundle else {}
    slotted = optimized(model, S.static_cache(SLOTS, PROMPT_LENGTH + LONGEST, **source))
    prompts = np.vstack([prompt(model, PROMPT_LENGTH, 7 * index) for index in range(32)])
    endless, rows = {"suppress_tokens": [fixed.processor.eos_token_id]}, []

    def in_batches(limits: np.ndarray) -> None:
        for batch, lengths in zip(prompts.reshape(-1, SLOTS, PROMPT_LENGTH), limits.reshape(-1, SLOTS), strict=True):
            fixed.generate(batch, attention_mask=np.ones_like(batch), max_new_tokens=lengths.max(), **endless)

    def continuously(limits: np.ndarray) -> None:
        steps.append(slotted.generate_many(prompts, max_new_tokens=limits, **endless).steps)

    steps: list[int] = []
    for work in (in_batches, continuously):
        work(np.full(32, 2))
    for mix, lengths in MIXES.items():
        limits = np.random.default_rng(0).permutation(lengths.round().astype(int))
        works = {work: partial(seconds, partial(work, limits)) for work in (in_batches, continuously)}
        slow, fast = (Spread(each) for each in alternate(works, rounds).values())
        in_steps = (limits.reshape(-1, SLOTS).max(axis=1) - (not source)).sum() / steps[-1]
        rows.append([mix, f"{1000 * slow.median:.0f}", f"{1000 * fast.median:.0f}", slow / fast, f"{in_steps:.2f}"])
    return rows
