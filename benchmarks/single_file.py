"""Time generation by the host against one call of the single file: python -m benchmarks.single_file [MODEL]"""

import sys
import timeit

import nbtools as nb
from nbtools.surgery import generation_loop

PROMPT = "The capital of France is"
NEW_TOKENS = 32
SEARCHES = {"greedy": {}, "4 beams": {"num_beams": 4}, "sampling": {"do_sample": True, "top_p": 0.9}}


def tokens_per_second(session: nb.Session, settings: dict[str, object]) -> float:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    # The best of several, since the first call also loads the graph.
    return NEW_TOKENS / min(timeit.repeat(lambda: session.generate(PROMPT, **lengths, **settings), number=1, repeat=4))


def main(model: str = "distilbert/distilgpt2") -> None:
    session = nb.export(model)
    print(f"{'tokens/s':<10}{'host':>8}{'file':>8}")
    for name, settings in SEARCHES.items():
        by_host = tokens_per_second(session, settings)
        session.apply(generation_loop(**settings))
        print(f"{name:<10}{by_host:>8.1f}{tokens_per_second(session, settings):>8.1f}")
        session.undo()


if __name__ == "__main__":
    main(*sys.argv[1:])
