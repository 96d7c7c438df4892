"""Whole exports against optimum's, and how the time grows with depth."""

from __future__ import annotations

import compileall
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import nbtools as nb
from benchmarks.common import MODELS, THREADS, Spread, alternate, print_table
from benchmarks.environments import python_for

_EXPORT = "import sys, nbtools; nbtools.export(sys.argv[1]).save(sys.argv[2])"
_FILES = ["*config.json", "*token*.json", "vocab.json", "merges.txt", "spiece.model", "model.safetensors"]
_SECONDS_PER_SAMPLE = 0.05
_DEPTHS = (6, 60)


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: int
    """The most resident bytes of the process and its children at one time."""
    own_memory: int
    """The same without the pages of mapped files, which the system can drop. Only Linux tells them apart."""


def run(rounds: int) -> None:
    print_table(
        ["Model", "Whole export", "nbtools", "optimum", "Ratio"],
        [row for name in MODELS for row in compared(name, rounds)],
    )
    print_table(["Blocks", "Trace and translate, s", "Ratio"], by_depth(rounds))


def compared(name: str, rounds: int) -> list[list[object]]:
    """Each process imports, exports, verifies and saves."""
    from huggingface_hub import snapshot_download

    model = MODELS[name]
    # Both then read the cache alone, so that neither is timed on the network.
    snapshot_download(model, allow_patterns=_FILES, ignore_patterns="*/*")
    # pip has done this for the peer, and does it for an installed nbtools. A checkout may have no bytecode.
    compileall.compile_dir(Path(nb.__file__).parent, quiet=1)
    task = "text2text-generation-with-past" if name.startswith("t5") else "text-generation-with-past"
    python = str(python_for("optimum"))
    optimum = [python, "-m", "optimum.commands.optimum_cli", "export", "onnx", "--model", model, "--task", task]
    commands = {"nbtools": [sys.executable, "-c", _EXPORT, model], "optimum": optimum}
    # A child's peak starts at its parent's, so the parent is a small process of its own.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        costs = alternate({tool: partial(pool.apply, _cost, [command]) for tool, command in commands.items()}, rounds)

    def row(title: str, field: str, unit: float, spec: str) -> list[object]:
        ours, theirs = (Spread([getattr(cost, field) / unit for cost in costs[tool]]) for tool in commands)
        return [name, title, f"{ours.median:{spec}}", f"{theirs.median:{spec}}", ours / theirs]

    return [
        row("time, s", "seconds", 1, ".1f"),
        row("peak memory, GB", "memory", 1e9, ".2f"),
        row("without mapped files, GB", "own_memory", 1e9, ".2f"),
    ]


def _cost(command: list[str]) -> Cost:
    """`command` gets the folder to write to as its last argument."""
    settings = {**os.environ, "OMP_NUM_THREADS": str(THREADS), "HF_HUB_OFFLINE": "1"}
    with TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        start, together, own = time.perf_counter(), 0, 0
        process = psutil.Popen([*command, f"{folder}/out"], env=settings, stdout=log, stderr=subprocess.STDOUT)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                used = [each.memory_info() for each in (process, *process.children(recursive=True))]
                together = max(together, sum(each.rss for each in used))
                own = max(own, sum(each.rss - getattr(each, "shared", 0) for each in used))
            time.sleep(_SECONDS_PER_SAMPLE)
        seconds, (_, status, usage) = time.perf_counter() - start, ended
        if status:
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()}")
    largest = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, max(together, largest), own)


def by_depth(rounds: int) -> list[list[object]]:
    def seconds(depth: int) -> float:
        export = nb.stepwise(nb.tiny("llama", num_hidden_layers=depth))
        export.finish()
        return export.stages["capture"].seconds + export.stages["translate"].seconds

    # The first export in a process also pays for imports inside torch, which would count against one side.
    seconds(_DEPTHS[0])
    shallow, deep = map(Spread, alternate({str(each): partial(seconds, each) for each in _DEPTHS}, rounds).values())
    return [[_DEPTHS[0], shallow, ""], [_DEPTHS[1], deep, deep / shallow]]
