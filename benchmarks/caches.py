"""Time each form of the cache, and continuous batching against fixed batches: python -m benchmarks.caches [MODEL]"""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import nbtools as nb
from nbtools import surgery as S

SLOTS, NEW_TOKENS, REPEATS = 4, 32, 3
CASES = {"greedy, 32": (1, 32), "4 beams, 32": (4, 32), "4 beams, 256": (4, 256)}
FORMS = {
    "growing": None,
    "shared": S.shared_buffer(),
    "indirect": S.indirect_cache(),
    "static": S.static_cache(SLOTS, 256 + NEW_TOKENS + 1),
}


def best_milliseconds(work: Callable[[], object]) -> float:
    """The first call loads the graphs, and does not count."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * min(times[1:])


def ids(rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, 250, (rows, length))


def forms(session: nb.Session) -> None:
    print(f"{'ms a call':<10}" + "".join(f"{case:>14}" for case in CASES))
    new = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for name, surgery in FORMS.items():
        if surgery:
            session.apply(surgery)
        calls = (partial(session.generate, ids(1, length), num_beams=beams, **new) for beams, length in CASES.values())
        print(f"{name:<10}" + "".join(f"{best_milliseconds(call):>14.0f}" for call in calls))
        if surgery:
            session.undo()


def batching(session: nb.Session) -> None:
    prompts, limits = ids(32, 16), np.random.default_rng(0).integers(4, 65, 32)
    endless = {"suppress_tokens": [session.processor.eos_token_id]}

    def fixed_batches() -> None:
        for first in range(0, len(prompts), SLOTS):
            rows = slice(first, first + SLOTS)
            session.generate(prompts[rows], max_new_tokens=limits[rows].max(), **endless)

    session.optimize()
    fixed = best_milliseconds(fixed_batches)
    session.apply(S.static_cache(SLOTS, 16 + 64))
    continuous = best_milliseconds(lambda: session.generate_many(prompts, max_new_tokens=limits, **endless))
    print(f"32 prompts, {SLOTS} at a time: {fixed:.0f} ms in fixed batches, {continuous:.0f} ms continuously")


def main(model: str = "distilbert/distilgpt2") -> None:
    session = nb.export(model)
    session.configure(threads=2)
    session.apply(S.last_token_logits())
    forms(session)
    batching(session)


if __name__ == "__main__":
    main(*sys.argv[1:])
