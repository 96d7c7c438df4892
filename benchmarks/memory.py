"""The peak memory of each stage of a whole job, on a random Llama: export, optimize, parity, quantize, parity, save.

What counts is the memory that the system cannot drop: anonymous and shared, with the libraries. It needs Linux.
"""

from __future__ import annotations

import argparse
import json
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.common import WORK

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "tie_word_embeddings")
SIZES = {
    name: dict(zip(_FIELDS, sizes, strict=True))
    for name, sizes in {
        "246M": (1024, 2816, 16, 32_000, False),
        "312M-tied": (1024, 2816, 16, 128_256, True),
        "762M": (2048, 5632, 14, 32_000, False),
        "3.1B": (3072, 8192, 29, 32_000, False),
    }.items()
}
JOB = ("optimize", "parity", "quantize", "parity", "save")
_HEAD_SIZE, _QUERY_HEADS_PER_KEY = 128, 4
_SECONDS_PER_SAMPLE = 0.01


def write_checkpoint(folder: Path, dtype: str, **sizes: Any) -> int:
    """Write a random Llama with a file for each weight, so that it is never whole in memory. Return its parameters."""
    import torch
    import transformers
    from safetensors.torch import save_file

    heads = sizes["hidden_size"] // _HEAD_SIZE
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=heads, num_key_value_heads=heads // _QUERY_HEADS_PER_KEY, dtype=dtype
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    random, files = torch.Generator().manual_seed(0), {}
    for number, (name, weight) in enumerate(model.named_parameters()):
        values = torch.empty(weight.shape).normal_(float(weight.ndim == 1), 0.02, generator=random)
        files[name] = f"model-{number:05}.safetensors"
        save_file({name: values.to(getattr(torch, dtype))}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return int(model.num_parameters())


def run_job(checkpoint: Path, stages: Sequence[str], saved: Path) -> None:
    """Run the stages in this process, and print a line as each ends."""
    import nbtools as nb
    from nbtools import surgery as S

    session = nb.export(checkpoint)
    print("export", flush=True)
    work: dict[str, Callable[[], object]] = {
        "optimize": session.optimize,
        "parity": lambda: print(f"# {session.parity().verdict}"),
        "quantize": lambda: session.apply(S.quantize_weights()),
        "quantize_dynamic": lambda: session.apply(S.quantize_dynamic()),
        "budget": lambda: session.quantize(calibration=[{"input_ids": [list(range(n, n + 64))]} for n in range(5)]),
        "generate": lambda: session.generate(input_ids=[[1, 2, 3]], max_new_tokens=8),
        "undo": session.undo,
        "save": lambda: session.save(saved),
    }
    for stage in stages:
        work[stage]()
        print(stage, flush=True)


def read_undroppable_bytes(pid: int | str) -> int:
    """Read a process's anonymous and shared memory. A mapped file on tmpfs counts as shared."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "RssShmem:")))


def measure_job(checkpoint: Path, stages: Sequence[str] = JOB) -> Iterator[tuple[str, int, float]]:
    """Run the job in a new process. Yield the export and each stage as it ends, with its peak in bytes and seconds."""
    with tempfile.TemporaryDirectory(dir=checkpoint.parent) as folder:
        command = [sys.executable, "-m", "benchmarks.memory", "--job", str(checkpoint), folder, "--stages", *stages]
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, cwd=WORK.parent) as process:
            assert process.stdout is not None
            peak, start = 0, time.perf_counter()
            while True:
                peak = max(peak, read_undroppable_bytes(process.pid))
                if not select.select([process.stdout], [], [], _SECONDS_PER_SAMPLE)[0]:
                    continue
                if not (line := process.stdout.readline().decode().strip()):
                    break
                if line.startswith("#"):
                    print(line, file=sys.stderr, flush=True)
                else:
                    yield line, peak, time.perf_counter() - start
                    peak, start = 0, time.perf_counter()
        if process.returncode:
            raise RuntimeError(f"The job ended with the status {process.returncode}.")


def report(size: str, dtype: str, stages: Sequence[str] = JOB) -> None:
    """Print the table for one model, a row at a time. Its checkpoint is kept for the next run."""
    checkpoint = WORK / "memory" / f"{size}-{dtype}"
    if not (count := checkpoint / "parameters.txt").exists():
        count.write_text(str(write_checkpoint(checkpoint, dtype, **SIZES[size])))
    weights = 4 * int(count.read_text())
    print(f"{size} parameters in {dtype}, which are {weights / 1e9:.2f} GB in float32.\n")
    print("| Stage | Peak, GB | Times the float32 weights | Seconds |\n|---|---|---|---|", flush=True)
    for stage, peak, seconds in measure_job(checkpoint, stages):
        print(f"| {stage} | {peak / 1e9:.2f} | {peak / weights:.2f} | {seconds:.0f} |", flush=True)
    print()


def run(rounds: int) -> None:
    """Memory hardly varies, so each job runs once, whatever `rounds` is."""
    for size, dtype in (("246M", "float32"), ("312M-tied", "bfloat16"), ("762M", "bfloat16")):
        report(size, dtype)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("size", nargs="?", choices=SIZES, default="246M")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of the checkpoint")
    parser.add_argument("--stages", nargs="*", default=JOB, help="what follows the export; see `run_job`")
    parser.add_argument("--job", nargs=2, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        run_job(options.job[0], options.stages, options.job[1])
    else:
        report(options.size, options.dtype, options.stages)


if __name__ == "__main__":
    main()
