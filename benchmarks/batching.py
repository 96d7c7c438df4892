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
    print_table(
        ["Model", "Lengths", "`generate_many`, ms", "Fixed batches / that", "Sorted fixed batches / that"],
        [[name, *row] for name in ("SmolLM2", "t5-small") for row in _rows(MODELS[name], rounds)],
    )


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
        slotted.generate_many(prompts, max_new_tokens=limits, **endless)

    works = {"many": continuously, "fixed": in_batches, "sorted": lambda limits: in_batches(np.sort(limits))}
    # Not timed, since it loads the graphs.
    continuously(np.full(32, 2))
    in_batches(np.full(32, 2))
    for mix, lengths in MIXES.items():
        limits = np.random.default_rng(0).permutation(lengths.round().astype(int))
        timed = {name: partial(seconds, partial(work, limits)) for name, work in works.items()}
        many, *others = map(Spread, alternate(timed, rounds).values())
        rows.append([mix, f"{1000 * many.median:.0f}", *(each / many for each in others)])
    return rows
