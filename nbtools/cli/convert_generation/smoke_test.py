"""One batch of sample prompts through a written file: its tokens, its latency and its test data."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import write_atomically
from nbtools.bundle.storage.stamps import TENSOR_STAMP
from nbtools.runtime.in_graph_search import SearchCall
from nbtools.session.session import Session
from nbtools.surgery.in_graph.search_op import running

_FOR_DECODERS = ("The train to Lyon leaves", "She opened the", "In spring the days are")
_FOR_ENCODERS = ("translate English to German: The train leaves at noon.", "summarize: It rained all week.")
_BAD_WORDS = " of the day"
_INPUT_FILES = "input_*.pb"
_PERCENTILES = (50, 90, 95, 99)


@dataclass(frozen=True)
class Latency:
    seconds: list[float]
    rows: int

    def __str__(self) -> str:
        """Under the names that convert_generation printed, which scripts look for."""
        times = np.array(self.seconds) * 1000
        figures = {
            "average_latency_ms": times.mean(),
            **{f"latency_{each}_percentile": np.percentile(times, each) for each in _PERCENTILES},
            "latency_variance": times.var() / 1000,
            "QPS": self.rows * 1000 / times.mean(),
        }
        return ", ".join([f"test_times={len(times)}", *(f"{name}={value:.2f}" for name, value in figures.items())])


def check_test_data(folder: Path, fingerprint: str) -> None:
    with explain_errors(f"Cannot read {folder}", "Check its permissions."):
        for file in sorted(folder.glob(_INPUT_FILES)):
            TENSOR_STAMP.check(file, fingerprint, "folder")


def write_test_data(feeds: dict[str, np.ndarray], folder: Path, fingerprint: str) -> None:
    """As `onnxruntime_perf_test` reads them."""
    with explain_errors(f"Cannot write {folder}", "Check the path and the free space."):
        files = {folder / f"input_{index}.pb": name for index, name in enumerate(feeds)}
        for file, name in files.items():
            with write_atomically(file) as draft:
                draft.write_bytes(onnx.numpy_helper.from_array(feeds[name], name).SerializeToString())
                TENSOR_STAMP.append(draft, fingerprint)
        for stale in set(folder.glob(_INPUT_FILES)) - files.keys():
            stale.unlink()


class SmokeTest:
    """`session` ends with the `generation_op` that `file` was written from, and `model` is its PyTorch model."""

    def __init__(self, session: Session, model: Any, file: Path, provider: str | tuple[str, dict[str, Any]]) -> None:
        self._session, self._model, self._file, self._provider = session, model, file, provider
        self._plan = running.plan_of(session.bundle)
        assert session.bundle.search is not None
        self._defaults = session.bundle.search.settings
        self.prompts = self._prompts()
        self.settings = self._settings()
        """What the test passes beyond the file's own settings."""

    @cached_property
    def feeds(self) -> dict[str, np.ndarray]:
        ids, mask = self.prompts.values()
        settings = {**self._plan.saved, **self._defaults, **self.settings}
        in_force = {name: value for name, value in settings.items() if value is not None}
        if self._plan.contracts.form == "gpt":
            query = SearchCall(None, None, ids, mask, self._longest - ids.shape[1], 1, in_force)
        else:
            start = np.full((len(ids), 1), self._plan.start)
            query = SearchCall(ids, mask, start, np.ones_like(start), self._longest - 1, 1, in_force)
        return running.feeds_for(self._session.bundle, query)

    def texts(self) -> list[str]:
        """What the written file generates, loaded as its callers will load it."""
        rows, tokenizer = self._run()[0].reshape(-1, self.settings["max_length"]), self._session.processor
        return [
            str(row) if tokenizer is None else tokenizer.decode(row, skip_special_tokens=True) for row in rows.tolist()
        ]

    def latency(self, runs: int) -> Latency:
        return self._timed(self._run, runs)

    def pytorch_latency(self, runs: int, device: str) -> Latency:
        if device == "cuda" and not torch.cuda.is_available():
            raise Error("--torch_performance with --use_gpu needs a PyTorch that sees the GPU. Leave one of them out.")
        model = self._model
        if device == "cuda":
            model = copy.deepcopy(model).to(device, torch.float16 if self._session.bundle.lossy else torch.float32)
        tensors = {name: torch.tensor(array, device=device) for name, array in self.prompts.items()}
        return self._timed(lambda: model.generate(**tensors, **self._defaults | self.settings).cpu(), runs)

    def _timed(self, call: Callable[[], object], runs: int) -> Latency:
        """The first call warms up, and does not count."""
        seconds = []
        with progress.task("Timing"):
            for run in range(runs + 1):
                progress.report(f"run {run} of {runs}")
                start = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - start)
        return Latency(seconds[1:], len(self.prompts["input_ids"]))

    def _run(self) -> list[np.ndarray]:
        feeds = self.feeds
        with explain_errors(f"ONNX Runtime cannot run {self._file}", "Check any ready-made decoder against the model."):
            return list(self._runtime.run(None, feeds))

    @cached_property
    def _runtime(self) -> ort.InferenceSession:
        return ort.InferenceSession(self._file, providers=[self._provider])

    def _prompts(self) -> dict[str, np.ndarray]:
        """Of unequal lengths, and padded as the file expects when it is given no mask."""
        plan = self._plan
        is_decoder = plan.contracts.form == "gpt"
        room = max(1, self._longest // 2) if is_decoder else None
        rows = [self._encoded(text)[:room] for text in (_FOR_DECODERS if is_decoder else _FOR_ENCODERS)]
        width = min(map(len, rows)) if plan.padding is None else max(map(len, rows))
        pads = [[plan.padding] * (width - len(row)) for row in rows]
        ids = np.array([(pad + row if is_decoder else row + pad)[:width] for pad, row in zip(pads, rows, strict=True)])
        return {"input_ids": ids, "attention_mask": (ids != plan.padding).astype(np.int64)}

    def _encoded(self, text: str) -> list[int]:
        """Without a tokenizer, any ids will do."""
        tokenizer = self._session.processor
        ids = list(text.encode()[::4]) if tokenizer is None else tokenizer(text)["input_ids"]
        return [each for token in ids if (each := token % self._plan.vocab_size) != self._plan.padding]

    def _settings(self) -> dict[str, Any]:
        plan = self._plan
        banned = set(self._encoded(_BAD_WORDS)) - set(plan.ends) if plan.variant.vocab_mask else set()
        lengths = {"max_length": self._longest, "min_length": min(plan.settings.min_length, self._longest)}
        return {**lengths, **({"suppress_tokens": sorted(banned)} if banned else {})}

    @property
    def _longest(self) -> int:
        """`max_length`, unless the model has fewer positions."""
        spec = self._plan.spec
        table = spec.declared_positions if spec.has_position_table else None
        return min(filter(None, (self._plan.settings.max_length, table)))
