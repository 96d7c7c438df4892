"""Models of one pass after `optimize()`, beside ONNX Runtime's transformer optimizer and OpenVINO, in float32."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import transformers

from benchmarks.common import THREADS, Spread, alternate, print_table
from benchmarks.contenders.one_pass import INPUTS, MINILM, MODERNBERT, VIT, Batches
from benchmarks.inputs import prompt
from benchmarks.workers import Outcome, Tool, Worker
from nbtools.data.passages import SENTENCES

FRESH, OURS, FILE, ORACLE = "Fresh export", "`s.run`", "Saved file", "PyTorch"
PEERS = {ORACLE: Tool("one_pass.pytorch"), "optimum": Tool("one_pass.optimum"), "OpenVINO": Tool("one_pass.openvino")}
TOOLS = {
    FRESH: Tool("one_pass.nbtools"),
    OURS: Tool("one_pass.nbtools", "session"),
    FILE: Tool("one_pass.nbtools", "optimized"),
    **PEERS,
}
# As a share of the largest output. bfloat16 is off by a hundred times as much.
_TOLERANCE = 1e-4


def run(rounds: int) -> None:
    picture = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    cases = {
        MINILM: {
            "32 sentences": batch_sentences(MINILM, 32, count=2),
            "32 texts of 1 to 3 sentences": batch_sentences(MINILM, 32, count=1, most_sentences=3),
            "8 x 128 tokens": [repeat_text(MINILM, 8, 128)],
            "1 x 16 tokens": [repeat_text(MINILM, 1, 16)] * 20,
        },
        MODERNBERT: {
            "8 sentences": batch_sentences(MODERNBERT, 8, count=1),
            "2 x 128 tokens": [repeat_text(MODERNBERT, 2, 128)],
        },
        VIT: {"1 picture": [{"pixel_values": picture}]},
    }
    for model, batches in cases.items():
        head = [Path(model).name, "Real tokens", *TOOLS, f"Fastest peer / {OURS}", "Fastest peer / saved file"]
        print_table(head, measure(model, batches, rounds))
    print("Milliseconds a batch. A * marks outputs other than PyTorch's at the real tokens.\n")


def batch_sentences(model: str, rows: int, count: int, most_sentences: int = 1) -> Batches:
    """Draw `count` batches of English texts, each padded only to its own longest one."""
    tokenizer, random = transformers.AutoTokenizer.from_pretrained(model), np.random.default_rng(0)
    sentences = iter(random.permutation(SENTENCES).tolist() * most_sentences)
    lengths = random.integers(1, most_sentences + 1, (count, rows)).tolist()
    groups = [[" ".join(islice(sentences, length)) for length in batch] for batch in lengths]
    batches = (tokenizer(each, padding=True, return_token_type_ids=True, return_tensors="np") for each in groups)
    return [{name: batch[name] for name in INPUTS[model]} for batch in batches]


def repeat_text(model: str, rows: int, length: int) -> dict[str, np.ndarray]:
    ids = prompt(model, length).repeat(rows, axis=0)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {name: inputs[name] for name in INPUTS[model]}


def measure(model: str, cases: Mapping[str, Batches], rounds: int) -> list[list[object]]:
    """Return a row of the table for each case. Every tool is loaded anew for each round."""
    outcomes: dict[str, dict[str, list[Outcome]]] = {label: {name: [] for name in TOOLS} for label in cases}
    warm_up = [batches[:1] for batches in cases.values()]
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(tool, model))) for name, tool in TOOLS.items()}
        for _ in range(rounds):
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(lambda worker: worker.load(warm_up), workers.values()))
            for label, batches in cases.items():
                # Once in each order. The faster call counts, since a busy machine only ever adds time.
                turns = alternate({name: partial(worker.run, batches) for name, worker in workers.items()}, 2)
                for name, found in turns.items():
                    outcomes[label][name].append(min(found, key=lambda outcome: outcome.seconds))
    return [_build_row(label, cases[label], outcomes[label]) for label in cases]


def _build_row(label: str, batches: Batches, outcomes: Mapping[str, Sequence[Outcome]]) -> list[object]:
    times = {name: Spread([1000 * each.seconds / len(batches) for each in found]) for name, found in outcomes.items()}
    masks = [batch["attention_mask"] == 1 if "attention_mask" in batch else np.True_ for batch in batches]

    def read_outputs(name: str) -> np.ndarray:
        return np.concatenate([each[mask].ravel() for each, mask in zip(outcomes[name][-1].tokens, masks, strict=True)])

    expected = read_outputs(ORACLE)
    is_right = {
        name: np.abs(read_outputs(name) - expected).max() <= _TOLERANCE * np.abs(expected).max() for name in times
    }
    fastest = min((times[name] for name in PEERS), key=lambda each: each.median)
    return [
        label,
        f"{sum(map(np.sum, masks)) / sum(map(np.size, masks)):.0%}",
        *(f"{times[name].median:.1f}{'' if is_right[name] else '*'}" for name in TOOLS),
        fastest / times[OURS],
        fastest / times[FILE],
    ]
