"""How long a notebook user waits on SmolLM2, and what a long history holds in memory."""

from __future__ import annotations

import gc
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil

import nbtools as nb
from benchmarks.common import MODELS, THREADS, Spread, print_table, seconds
from nbtools import surgery as S
from nbtools.session.catalogue import list_surgeries

Row = tuple[str, str, str]

PROMPT = "The capital of France is"
MODULE = "model.layers.15.mlp"
# By default this finds nothing to do, since SmolLM2's vocabulary is a multiple of 8.
PADDING = S.pad_vocab(1000)
HISTORY = (
    *(S.infer_shapes(), S.simplify(), S.fuse_activations(), S.fuse_norms(), S.pack_qkv(), PADDING),
    *(S.expose(f"model.layers.{layer}") for layer in range(0, 28, 4)),
    *(S.last_token_logits(optional=True), S.multi_head_attention(), S.group_query_attention()),
    *(S.shared_buffer(), S.shared_buffer(max_length=256), S.indirect_cache(), S.generation_loop()),
)


def run(rounds: int) -> None:
    # In a process of its own, so that the memory is this benchmark's alone.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows = pool.submit(_export_and_measure, rounds).result()
    print_table(("SmolLM2", "Measured", "Target"), rows)


def _export_and_measure(rounds: int) -> list[Row]:
    session = nb.export(MODELS["SmolLM2"])
    session.configure(threads=THREADS)
    return [*memory(session), *previews(session, rounds), *undos(session, rounds), *parity(session, rounds)]


def memory(session: nb.Session) -> Iterator[Row]:
    """Resident memory, beyond that of the fresh export after one run."""

    def after_a_run() -> int:
        session.generate(PROMPT, max_new_tokens=2)
        gc.collect()
        return psutil.Process().memory_info().rss

    weights, start, copies = session.sizes().total_bytes, after_a_run(), []
    for surgery in HISTORY:
        step = session.apply(surgery)
        if not (step.matched and str(step)):
            raise RuntimeError(f"{surgery.name} found nothing to do, so the history would be too easy.")
        copies.append((after_a_run() - start) / weights)
    _undo_all(session)
    measured = f"{copies[-1]:.2f}, and at most {max(copies):.2f} on the way"
    yield f"Extra copies of the weights after {len(HISTORY)} exact steps, each run once", measured, "1"


def previews(session: nb.Session, rounds: int) -> Iterator[Row]:
    def timed(surgery: S.Surgery) -> str:
        return f"{_repeated(partial(seconds, lambda: str(session.preview(surgery).diff)), rounds)} s"

    for definition in list_surgeries():
        if definition.promise != "lossy":
            surgery = PADDING if definition is S.pad_vocab else definition(*[MODULE] * len(definition.required))
            yield f"Preview and diff of `{surgery.name}`", timed(surgery), "2 s"
    recipe = session.optimize()
    _undo_all(session)
    for step in recipe:
        yield f"The same along `optimize()`: `{step.surgery.name}`", timed(step.surgery), "2 s"
        session.redo()
    _undo_all(session)


def undos(session: nb.Session, rounds: int) -> Iterator[Row]:
    """Each follows a run, so it also has that state's runtime to let go of."""

    def milliseconds() -> float:
        session.generate(PROMPT, max_new_tokens=1)
        taken = seconds(session.undo)
        session.redo()
        return 1000 * taken

    session.optimize()
    yield "Undo", f"{_repeated(milliseconds, rounds):.0f} ms", "50 ms"
    earlier, workbench = set(threading.enumerate()), nb.workbench(session)
    yield "Undo, with a workbench open", f"{_repeated(milliseconds, rounds):.0f} ms", "50 ms"
    workbench.close()
    # Its dry runs of the surgeries would slow what is timed next.
    for thread in (thread for thread in set(threading.enumerate()) - earlier if not thread.daemon):
        thread.join()
    _undo_all(session)


def parity(session: nb.Session, rounds: int) -> Iterator[Row]:
    yield "Parity on the default samples", f"{_repeated(partial(seconds, session.parity), rounds):.1f} s", "10 s"


def _repeated(measure: Callable[[], float], rounds: int) -> Spread:
    return Spread([measure() for _ in range(rounds)])


def _undo_all(session: nb.Session) -> None:
    while session.history:
        session.undo()
