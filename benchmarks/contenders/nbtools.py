from collections.abc import Callable
from functools import cache
from pathlib import Path

import nbtools as nb
from benchmarks.common import THREADS, WORK
from benchmarks.contenders import Generate, Task
from nbtools import surgery as S
from nbtools.generation.search import prompt_lookup

# The surgeries that follow optimize(), for a number of beams.
VARIANTS: dict[str, Callable[[int], list[S.Surgery]]] = {
    "": lambda beams: [],
    "no lookup": lambda beams: [],
    "int8": lambda beams: [S.quantize_weights(bits=8)],
    "int8-32": lambda beams: [S.quantize_weights(block_size=32, int8_compute=True)],
    "dynamic": lambda beams: [S.quantize_dynamic()],
    "int4": lambda beams: [S.quantize_weights(bits=4)],
    "loop": lambda beams: [S.generation_loop(num_beams=beams)],
    "op": lambda beams: [S.generation_op(num_beams=beams)],
}
# In these variants the model stays as optimize() leaves it, and one of those above drafts.
DRAFTS = {"draft": "int8", "draft-32": "int8-32"}


def opened(model: str) -> nb.Session:
    """One export serves every benchmark, until its folder is removed."""
    if not (folder := WORK / f"{Path(model).name}-nbtools").exists():
        convert(model, folder, "")
    session = nb.load(folder)
    session.configure(threads=THREADS)
    return session


def optimized(model: str, *surgeries: S.Surgery) -> nb.Session:
    session = opened(model)
    session.optimize()
    for surgery in surgeries:
        session.apply(surgery)
    return session


def convert(model: str, folder: Path, variant: str) -> None:
    nb.export(model).save(folder)


def load(model: str, folder: Path, variant: str) -> Generate:
    if variant == "no lookup":
        prompt_lookup.DRAFT_LENGTHS = ()

    session = cache(lambda beams: optimized(model, *VARIANTS["" if variant in DRAFTS else variant](beams)))
    draft = {"assistant_model": session(1).preview(*VARIANTS[DRAFTS[variant]](1))} if variant in DRAFTS else {}

    def generate(task: Task) -> list[int]:
        result = session(task.beams if variant in ("loop", "op") else 1).generate(**task.keywords(), **draft)
        return result.sequences[0, -task.new :].tolist()

    return generate
