"""A tool in a process of its own, which loads its model on request and runs one task at a time."""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common import THREADS, WORK
from benchmarks.contenders import Load, Task
from benchmarks.environments import python_for

# Long enough for the threads of the tool that ran last to stop spinning.
_PAUSE = 0.25


@dataclass(frozen=True)
class Tool:
    module: str
    variant: str = ""

    def folder(self, model: str) -> Path:
        """nbtools applies its surgeries after loading, so its variants share one export."""
        variant = "" if self.module == "nbtools" else self.variant
        return WORK / "-".join(filter(None, (Path(model).name, self.module, variant)))


@dataclass(frozen=True)
class Outcome:
    seconds: float
    tokens: list[int]


class Worker:
    """The model is loaded by `load`, or else for the first task."""

    def __init__(self, tool: Tool, model: str) -> None:
        command = [python_for(tool.module), "-m", "benchmarks.workers", tool.module, tool.variant, model]
        self._log = WORK / f"{tool.module}{tool.variant}.log"
        with self._log.open("w") as log:
            setting = {"cwd": WORK.parent, "env": {**os.environ, "OMP_NUM_THREADS": str(THREADS)}, "stderr": log}
            if not (folder := tool.folder(model)).exists():
                self._convert([*command, "convert"], folder, stdout=log, **setting)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen([*command, "serve", folder], **pipes, **setting)

    def load(self, warm_up: Sequence[Task] = ()) -> None:
        self._ask(Load(warm_up))

    def run(self, task: Task) -> Outcome:
        time.sleep(_PAUSE)
        return Outcome(*self._ask(task))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _ask(self, request: Task | Load) -> Any:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise SystemExit(f"A tool has failed. See {self._log}.") from None

    def _convert(self, command: list[object], folder: Path, **setting: object) -> None:
        draft = folder.with_name(f"{folder.name}.part")
        shutil.rmtree(draft, ignore_errors=True)
        if subprocess.run([*command, draft], **setting).returncode:
            raise SystemExit(f"A conversion has failed. See {self._log}.")
        draft.rename(folder)


def _work(module: str, variant: str, model: str, action: str, folder: str) -> None:
    # What the tools print must not get between the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    tool = importlib.import_module(f"benchmarks.contenders.{module}")
    if action == "convert":
        tool.convert(model, Path(folder), variant)
        return
    generate = None
    while True:
        request = pickle.load(sys.stdin.buffer)
        if isinstance(request, Load) or generate is None:
            generate = None
            gc.collect()
            generate = tool.load(model, Path(folder), variant)
        if isinstance(request, Load):
            pickle.dump([generate(task) for task in request.warm_up], answers)
        else:
            start = time.perf_counter()
            tokens = generate(request)
            pickle.dump((time.perf_counter() - start, tokens), answers)


if __name__ == "__main__":
    _work(*sys.argv[1:])
