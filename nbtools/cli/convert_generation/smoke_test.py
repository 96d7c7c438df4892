"""The smoke test of `convert-generation`: runs a batch of sample prompts through the written file, and times it."""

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
from transformers import PreTrainedModel

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import write_atomically
from nbtools.bundle.storage.stamps import TENSOR_STAMP
from nbtools.runtime.in_graph_search import SearchCall
from nbtools.session.session import Session
from nbtools.surgery.in_graph.search_op.plan import OperatorPlan
from nbtools.surgery.in_graph.search_op.running import build_feeds

_DECODER_PROMPTS = ("The train to Lyon leaves", "She opened the", "In spring the days are")
_ENCODER_PROMPTS = ("translate English to German: The train leaves at noon.", "summarize: It rained all week.")
_BAD_WORDS = " of the day"
_INPUT_FILES = "input_*.pb"
_PERCENTILES = (50, 90, 95, 99)


@dataclass(frozen=True)
class Latency:
    """The duration of each timed run on a batch of `rows` prompts."""

    seconds: list[float]
    rows: int

    def __str__(self) -> str:
        """Format the statistics under the names that convert_generation prints, which scripts look for."""
        times = np.array(self.seconds) * 1000
        figures = {
            "average_latency_ms": times.mean(),
            **{f"latency_{each}_percentile": np.percentile(times, each) for each in _PERCENTILES},
            "latency_variance": times.var() / 1000,
            "QPS": self.rows * 1000 / times.mean(),
        }
        return ", ".join([f"test_times={len(times)}", *(f"{name}={value:.2f}" for name, value in figures.items())])


def check_test_data(folder: Path, fingerprint: str) -> None:
    """Refuse to overwrite test data that was written for another model, or by another tool."""
    with explain_errors(f"Cannot read {folder}", "Check its permissions."):
        for file in sorted(folder.glob(_INPUT_FILES)):
            TENSOR_STAMP.check(file, fingerprint, "folder")


def write_test_data(feeds: dict[str, np.ndarray], folder: Path, fingerprint: str) -> None:
    """Write each input as a TensorProto file, as `onnxruntime_perf_test` reads them."""
    with explain_errors(f"Cannot write {folder}", "Check the path and the free space."):
        files = {folder / f"input_{index}.pb": name for index, name in enumerate(feeds)}
        for file, name in files.items():
            with write_atomically(file) as temporary:
                temporary.write_bytes(onnx.numpy_helper.from_array(feeds[name], name).SerializeToString())
                TENSOR_STAMP.append(temporary, fingerprint)
        for stale in set(folder.glob(_INPUT_FILES)) - files.keys():
            stale.unlink()


class SmokeTest:
    """Runs `file` with ONNX Runtime alone. `session` is what it was written from, and `model` its PyTorch model.

    Attributes:
        prompts: The `input_ids` and `attention_mask` of the sample batch.
        settings: The keywords of `generate` that the test passes beyond the file's own.
    """

    def __init__(
        self, session: Session, model: PreTrainedModel, file: Path, provider: str | tuple[str, dict[str, Any]]
    ) -> None:
        self._session = session
        self._model = model
        self._file = file
        self._provider = provider
        self._plan = OperatorPlan.from_single_file(session.bundle)
        assert session.bundle.search is not None
        self._defaults = session.bundle.search.settings
        self.prompts = self._build_prompts()
        self.settings = self._choose_settings()

    @cached_property
    def feeds(self) -> dict[str, np.ndarray]:
        """The inputs of the file for the sample batch."""
        ids, mask = self.prompts.values()
        settings = {**self._plan.saved_settings, **self._defaults, **self.settings}
        resolved = {name: value for name, value in settings.items() if value is not None}
        if not self._plan.model_type.has_encoder:
            call = SearchCall(None, None, ids, mask, self._max_length - ids.shape[1], 1, resolved)
        else:
            start = np.full((len(ids), 1), self._plan.start_token_id)
            call = SearchCall(ids, mask, start, np.ones_like(start), self._max_length - 1, 1, resolved)
        return build_feeds(self._session.bundle, call)

    def generate_texts(self) -> list[str]:
        """Run the file, and decode each sequence. Without a tokenizer, show the token ids."""
        rows = self._run()[0].reshape(-1, self.settings["max_length"])
        tokenizer = self._session.processor
        return [
            str(row) if tokenizer is None else tokenizer.decode(row, skip_special_tokens=True) for row in rows.tolist()
        ]

    def measure_latency(self, runs: int) -> Latency:
        return self._time(self._run, runs)

    def measure_pytorch_latency(self, runs: int, device: str) -> Latency:
        if device == "cuda" and not torch.cuda.is_available():
            raise Error("--torch_performance with --use_gpu needs a PyTorch that sees the GPU. Leave one of them out.")
        model = self._model
        if device == "cuda":
            model = copy.deepcopy(model).to(device, torch.float16 if self._session.bundle.lossy else torch.float32)
        tensors = {name: torch.tensor(array, device=device) for name, array in self.prompts.items()}
        return self._time(lambda: model.generate(**tensors, **self._defaults | self.settings).cpu(), runs)

    def _time(self, call: Callable[[], object], runs: int) -> Latency:
        """Time `runs` calls, after one more that warms up."""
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

    def _build_prompts(self) -> dict[str, np.ndarray]:
        """Build prompts of unequal lengths, padded as the file expects when it is given no mask."""
        plan = self._plan
        is_decoder_only = not plan.model_type.has_encoder
        longest_prompt = max(1, self._max_length // 2) if is_decoder_only else None
        rows = [
            self._tokenize(text)[:longest_prompt]
            for text in (_DECODER_PROMPTS if is_decoder_only else _ENCODER_PROMPTS)
        ]
        width = min(map(len, rows)) if plan.pad_token_id is None else max(map(len, rows))
        pads = [[plan.pad_token_id] * (width - len(row)) for row in rows]
        ids = np.array(
            [(pad + row if is_decoder_only else row + pad)[:width] for pad, row in zip(pads, rows, strict=True)]
        )
        return {"input_ids": ids, "attention_mask": (ids != plan.pad_token_id).astype(np.int64)}

    def _tokenize(self, text: str) -> list[int]:
        """Tokenize `text`, leaving out the pad token. Without a tokenizer, any ids will do."""
        tokenizer = self._session.processor
        ids = list(text.encode()[::4]) if tokenizer is None else tokenizer(text)["input_ids"]
        return [each for token in ids if (each := token % self._plan.vocab_size) != self._plan.pad_token_id]

    def _choose_settings(self) -> dict[str, Any]:
        """Choose lengths that the model can run and, if the file has a `vocab_mask`, some tokens to ban."""
        plan = self._plan
        banned = set(self._tokenize(_BAD_WORDS)) - set(plan.eos_token_ids) if plan.variant.vocab_mask else set()
        lengths = {"max_length": self._max_length, "min_length": min(plan.settings.min_length, self._max_length)}
        return {**lengths, **({"suppress_tokens": sorted(banned)} if banned else {})}

    @property
    def _max_length(self) -> int:
        """The setting `max_length`, or the model's number of positions if that is lower."""
        spec = self._plan.spec
        table = spec.declared_positions if spec.has_position_table else None
        return min(filter(None, (self._plan.settings.max_length, table)))
