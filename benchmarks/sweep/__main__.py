"""Export a tiny model of every architecture in transformers' main mappings, and judge it against PyTorch."""

from __future__ import annotations

import argparse
import gc
import os
import random
import subprocess
import time
import warnings
from pathlib import Path

from benchmarks.sweep.results import Outcome, Result, load_results

MAPPINGS = ("causal", "seq2seq", "masked-lm", "image-text", "image-classification")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("model_types", nargs="*", metavar="MODEL_TYPE", help="run these, even if they have a result; by default all")
    add("--mapping", action="append", choices=MAPPINGS, help="only this mapping; may be repeated")
    add(
        "--results",
        type=Path,
        default=Path(".benchmarks/sweep"),
        help="the folder of results, from which a sweep resumes",
    )
    add("--retry", action="append", type=Outcome, choices=list(Outcome), default=[], help="run this outcome again")
    add("--sample", type=int, metavar="COUNT", help="only so many, chosen by --seed")
    add("--seed", type=int, default=0)
    add("--seconds", type=int, default=60, help="the cap on each architecture's CPU time")
    add("--gigabytes", type=float, default=4, help="the cap on the memory that each architecture adds")
    add("--stop-after", type=float, default=float("inf"), metavar="SECONDS", help="start no more after this time")
    add("--build-only", action="store_true", help="only build each model and run it in PyTorch")
    add("--page", type=Path, metavar="FILE", help="write all results in the folder as the manual's page")
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Return 1 if an export is wrong in silence or crashes, and else 0."""
    parser = build_parser()
    options = parser.parse_args(arguments)
    started = time.monotonic()
    # A forked child inherits no threads, so a pool in the parent would hang it.
    os.environ.update(OMP_NUM_THREADS="1", ORT_INTRA_OP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    os.environ["HF_HUB_OFFLINE"] = "1"
    from benchmarks.sweep.isolation import judge_in_child
    from benchmarks.sweep.page import write_page
    from nbtools.models.common import shrunk_models

    known = [(each, name) for each in options.mapping or MAPPINGS for name in shrunk_models.MAPPINGS[each][1]]
    if stray := set(options.model_types) - {name for _, name in known}:
        parser.error(f"the chosen mappings have no {min(stray)!r}")
    chosen = [key for key in known if key[1] in options.model_types or not options.model_types]
    if options.sample is not None:
        chosen = random.Random(options.seed).sample(chosen, max(0, min(options.sample, len(chosen))))
    options.results.mkdir(parents=True, exist_ok=True)
    results, commit = load_results(options.results), describe_commit()
    again = {*options.retry, *([] if options.build_only else [Outcome.BUILT])}
    pending = [key for key in chosen if options.model_types or key not in results or results[key].outcome in again]
    # With --retry and --stop-after, the next call goes on with those that this commit has not run.
    pending.sort(key=lambda key: key in results and results[key].commit == commit and results[key].outcome != "built")
    if pending:
        warm_up(export=len(pending) > 1 and not options.build_only)
    for key in pending:
        if time.monotonic() - started > options.stop_after:
            break
        limits = {"seconds": options.seconds, "gigabytes": options.gigabytes}
        result = Result(*key, *judge_in_child(*key, **limits, build_only=options.build_only), commit)
        result.save(options.results)
        results[key] = result
        print(f"{result.mapping} {result.model_type}: {result.outcome} ({result.seconds} s) {result.cause}", flush=True)
    if options.page:
        options.page.write_text(write_page(results.values()))
    return int(any(results[key].outcome in (Outcome.WRONG, Outcome.CRASHED) for key in chosen if key in results))


def warm_up(export: bool) -> None:
    """Pay for the imports and the exporter's tables once, before the children are forked."""
    import transformers

    import nbtools as nb

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    model = nb.tiny("llama", num_hidden_layers=1)
    if export:
        session = nb.export(model)
        session.optimize()
        session.generate("Hi", max_new_tokens=2)
        del session
    gc.collect()
    # Otherwise each child's collector would walk, and so copy, all that it inherited.
    gc.freeze()


def describe_commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent).stdout.strip()


if __name__ == "__main__":
    raise SystemExit(main())
