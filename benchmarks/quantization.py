"""SmolLM2 in 4 and 8 bits beside llama.cpp: size, KL from float32 on text that was kept back, and the time to make it.

`python -m benchmarks.quantization TEXT` takes a text file of 100 kB or more. Its first two thirds calibrate, and the
rest measures. With `llama-quantize` and `llama-perplexity` on the PATH, llama.cpp is measured on the same tokens.
"""

from __future__ import annotations

import argparse
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

import nbtools as nb
from benchmarks import llama_cpp
from benchmarks.common import MODELS, THREADS, Spread, alternate, print_table, seconds
from benchmarks.contenders.nbtools import optimized
from benchmarks.inputs import prompt
from nbtools import surgery as S
from nbtools.parity.text.token_scores import score_tokens

MODEL = MODELS["SmolLM2"]
# As `llama-perplexity` measures: the second half of each window, but for the last token, which has no target.
WINDOW, WINDOWS, MEASURED = 256, 8, slice(128, -1)
CALIBRATION_WINDOWS = 32
BASELINE = "`bits=8, compact_scales=False`"


def list_methods(calibration: Sequence[object]) -> dict[str, Callable[[nb.Session], object]]:
    return {
        BASELINE: lambda s: s.apply(S.quantize_weights(bits=8, compact_scales=False)),
        "`bits=8`, the default": lambda s: s.apply(S.quantize_weights()),
        "`bits=4`": lambda s: s.apply(S.quantize_weights(bits=4)),
        "`bits=4` with calibration": lambda s: s.apply(S.quantize_weights(bits=4, calibration=calibration)),
        "`s.quantize(max_bytes=105e6)`": lambda s: s.quantize(max_bytes=105e6),
    }


def run(text: str, rounds: int) -> None:
    torch.set_num_threads(THREADS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    split = text.index("\n", len(text) * 2 // 3) + 1
    seen, kept_back = (_cut_windows(tokenizer(each).input_ids) for each in (text[:split], text[split:]))
    if len(seen) < CALIBRATION_WINDOWS or len(kept_back) < WINDOWS:
        raise SystemExit("The text is too short. Pass 100 kB or more.")
    spread = np.linspace(0, len(seen) - 1, CALIBRATION_WINDOWS).astype(int)
    windows = kept_back[:WINDOWS]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = [model(torch.tensor(each[None])).logits[0, MEASURED].numpy() for each in windows]
    rows, sessions = {}, {}
    for name, quantize in list_methods([tokenizer.decode(each) for each in seen[spread]]).items():
        session, start = optimized(MODEL), time.perf_counter()
        quantize(session)
        took = time.perf_counter() - start
        rows[name] = [_count_megabytes(session), _measure_kl(session, windows, expected), f"{took:.0f}"]
        sessions[name] = session
        print(name, *rows[name], flush=True)
    speeds = _measure_speeds(sessions, rounds)
    ours = [[f"nbtools {name}", *rows[name], speeds[name]] for name in rows]
    head = ["SmolLM2-135M", "MB", "KL", "Seconds to make", "Speed over the first row's"]
    print_table(head, [*ours, *_measure_llama_cpp(model, tokenizer, text[split:])])


def _cut_windows(token_ids: Sequence[int]) -> np.ndarray:
    return np.array(token_ids[: len(token_ids) // WINDOW * WINDOW]).reshape(-1, WINDOW)


def _count_megabytes(session: nb.Session) -> str:
    with TemporaryDirectory() as folder:
        return f"{session.save(Path(folder, 'model.onnx')).stat().st_size / 1e6:.1f}"


def _measure_kl(session: nb.Session, windows: np.ndarray, expected: Sequence[np.ndarray]) -> str:
    actual = (session.run(input_ids=each[None])["logits"][0, MEASURED] for each in windows)
    return f"{np.mean([score_tokens(*pair).kl for pair in zip(expected, actual, strict=True)]):.4f}"


def _measure_speeds(sessions: dict[str, nb.Session], rounds: int) -> dict[str, Spread]:
    """Sampling, since prompt lookup would favour a model that repeats itself."""
    settings = {"input_ids": prompt(MODEL, 32), "min_new_tokens": 64, "max_new_tokens": 64, "do_sample": True}
    calls = {name: partial(seconds, partial(each.generate, **settings)) for name, each in sessions.items()}
    alternate(calls, 1)
    times = {name: Spread(each) for name, each in alternate(calls, rounds).items()}
    return {name: times[BASELINE] / each for name, each in times.items()}


def _measure_llama_cpp(model: torch.nn.Module, tokenizer: object, text: str) -> Iterator[list[str]]:
    if not all(map(shutil.which, llama_cpp.PROGRAMS)):
        print("llama.cpp is not on the PATH, so its rows are left out.")
        return
    for name, nbytes, kl in llama_cpp.measure(model, tokenizer, text, WINDOW, WINDOWS):
        yield [f"llama.cpp {name}", f"{nbytes / 1e6:.1f}", f"{kl:.4f}", "", ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=15, help="how often each model generates")
    options = parser.parse_args()
    run(options.text.read_text(encoding="utf-8"), options.rounds)
