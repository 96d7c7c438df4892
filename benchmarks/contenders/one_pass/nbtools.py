"""The saved file in plain ONNX Runtime: the fresh export, or the variant "optimized". `session` calls `s.run`."""

from pathlib import Path

from benchmarks.common import THREADS, WORK
from benchmarks.contenders.one_pass import MODERNBERT, Run, load_onnx_file


def convert(model: str, folder: Path, variant: str) -> None:
    import nbtools as nb

    fresh = WORK / f"{Path(model).name}-one_pass.nbtools"
    # The head for masked words would add a third to ModernBERT's time, and no peer has it here.
    options = {"task": "feature-extraction"} if model == MODERNBERT else {}
    session = nb.load(fresh) if fresh.exists() else nb.export(model, **options)
    if variant:
        session.optimize()
    session.save(folder)


def load(model: str, folder: Path, variant: str) -> Run:
    if variant != "session":
        return load_onnx_file(folder / "model.onnx")
    import nbtools as nb

    session = nb.load(folder)
    session.configure(threads=THREADS)
    return lambda batches: [next(iter(session.run(**batch).values())) for batch in batches]
