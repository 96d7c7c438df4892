"""nbtools as it was at an earlier commit, which is the variant. It makes its own export."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path
from types import ModuleType

from benchmarks.common import THREADS, WORK
from benchmarks.contenders import Generate


def convert(model: str, folder: Path, variant: str) -> None:
    session = _import_nbtools(variant).export(model)
    session.optimize()
    session.save(folder)


def load(model: str, folder: Path, variant: str) -> Generate:
    session = _import_nbtools(variant).load(folder)
    session.configure(threads=THREADS)
    return lambda task: session.generate(**task.keywords()).sequences[0, -task.new :].tolist()


def _import_nbtools(commit: str) -> ModuleType:
    source = WORK / f"nbtools-{commit}"
    if not source.exists():
        archive = subprocess.run(["git", "archive", commit, "nbtools"], check=True, stdout=subprocess.PIPE).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source, filter="data")
    sys.path.insert(0, str(source))
    import nbtools

    if not Path(nbtools.__file__).is_relative_to(source):
        raise SystemExit(f"nbtools was imported from {nbtools.__file__}, and not from {source}.")
    return nbtools
