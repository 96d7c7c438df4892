"""An engine that records every run of its graphs, and groups the runs into the steps of a generation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import onnxruntime as ort

from nbtools.base.memory import check_memory
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data.inputs import cast_safely
from nbtools.graph.port_casts import find_cast_ports
from nbtools.graph.renames import original_names
from nbtools.graph.values import name_of
from nbtools.runtime.engine import Engine, restore_names
from nbtools.runtime.memory import peak_bytes
from nbtools.runtime.recording.graph_run import GraphRun
from nbtools.runtime.recording.segments import GraphPlan
from nbtools.runtime.recording.store import ArrayStore
from nbtools.runtime.runner import Runner, RuntimeOptions

UNKNOWN_TOKEN = -1
"""Stands for a token behind a KV cache that was passed in."""


@dataclass(eq=False)
class RecordedStep:
    """The runs of one step, in which no graph runs twice.

    Attributes:
        length: For a step of a decoder, how many positions it has run after it.
        past_length: How many it had run before.
        tokens: The ids at those positions, for each row; `None` for a decoder that reads no tokens.
        is_prefill: Whether the step ran the prompt, or a piece of it.
    """

    runs: list[GraphRun] = field(default_factory=list)
    length: int | None = None
    past_length: int = 0
    tokens: np.ndarray | None = None
    is_prefill: bool = False


class Recorder(Engine):
    """Stands in for the engine of any call, and keeps a `GraphRun` for each run of a graph."""

    is_recording = True
    runs_in_chunks = False

    def __init__(self, bundle: Bundle, runtime_options: RuntimeOptions) -> None:
        super().__init__(bundle, runtime_options)
        self.steps: list[RecordedStep] = []
        self._store = ArrayStore()
        self._plans: dict[tuple[str, frozenset[str]], GraphPlan] = {}
        self._tokens = np.zeros((1, 0), np.int64)
        self._prompt_length = 0

    def with_original_names(self) -> Engine:
        return self if restore_names(self.bundle) is self.bundle else _RenamedRecorder(self)

    def runner(self, part: str) -> Runner:
        return cast(Runner, _RecordingRunner(self, part, {}))

    def record(self, part: str, feeds: Mapping[str, Any], buffers: Mapping[str, ort.OrtValue]) -> dict[str, Any]:
        """Run a graph. Each of `buffers` is fed if it is an input, and else updated from the output of its name."""
        model = self.bundle[part]
        feeds = self._complete_feeds(part, feeds, buffers)
        shapes = {name: array.shape for name, array in feeds.items() if isinstance(array, np.ndarray)}
        check_memory(peak_bytes(model.graph, shapes), f"One pass of the {part}", "Pass fewer rows, or shorter ones.")
        if (key := (part, frozenset(feeds))) not in self._plans:
            self._plans[key] = GraphPlan(model, part, self.runtime_options, feeds)
        run = GraphRun(self._plans[key], self._store, feeds, {name: each.data_ptr() for name, each in buffers.items()})
        run.masks = self._find_masks(part, feeds)
        outputs = run.execute()
        for name in buffers.keys() & outputs.keys():
            buffers[name].update_inplace(np.ascontiguousarray(outputs.pop(name)))
        last = self.steps[-1] if self.steps else None
        if last is None or last.length is not None or any(each.part == part for each in last.runs):
            self.steps.append(RecordedStep())
        self.steps[-1].runs.append(run)
        return outputs

    def observe_step(self, tokens: np.ndarray | None, past_length: int, length: int, prompt_length: int) -> None:
        # Without a KV cache, a decode step starts from nothing too, and is one token longer than the last.
        is_next = tokens is not None and length == self._tokens.shape[1] + 1
        if not self._prompt_length or not (past_length or is_next):
            self._prompt_length = prompt_length
        if tokens is not None:
            self._tokens = _append_tokens(self._tokens, tokens, past_length := length - tokens.shape[1])
        # Rows that the graph cannot take at once have run one after the other, and made a step each.
        pieces = [self.steps[-1]]
        for step in reversed(self.steps[:-1]):
            if step.length is not None or step.runs[-1].part != pieces[0].runs[-1].part:
                break
            pieces.insert(0, step)
        first_row = 0
        for step in pieces:
            step.length, step.past_length, step.is_prefill = length, past_length, length <= self._prompt_length
            if tokens is not None:
                run = step.runs[-1]
                (fed,) = (value for value in run.inputs if value.name in self.bundle.named(run.part, Role.TOKENS))
                rows = (run.get_shape(fed) or (0,))[0]
                step.tokens, first_row = self._tokens[first_row : first_row + rows], first_row + rows

    def observe_reorder(self, rows: np.ndarray) -> None:
        self._tokens = self._tokens.repeat(len(rows) // len(self._tokens), axis=0)[rows]

    def _complete_feeds(
        self, part: str, given: Mapping[str, Any], buffers: Mapping[str, ort.OrtValue]
    ) -> dict[str, Any]:
        model, feeds = self.bundle[part], dict(given)
        cast, kept = find_cast_ports(model), self.bundle.named(part, Role.LOGITS_TO_KEEP)
        for value in model.graph.inputs:
            if (name := name_of(value)) in buffers:
                feeds[name] = buffers[name].numpy()
            elif name in feeds and name in kept:
                # A search asks for the last position's logits alone, and is content with all.
                feeds[name] = np.zeros_like(feeds[name])
            elif name in feeds and value in cast and value.dtype:
                feeds[name] = cast_safely(name, feeds[name], value.dtype.numpy())
        return feeds

    def _find_masks(self, part: str, feeds: Mapping[str, Any]) -> list[np.ndarray]:
        """A mask that also covers a KV cache is listed again, cut down to the new tokens."""
        originals, named = original_names(self.bundle[part]), self.bundle.named
        arrays = {name: each for name, each in feeds.items() if isinstance(each, np.ndarray) and each.ndim > 1}
        masks = [
            array.copy()
            for name, array in arrays.items()
            if array.ndim == 2
            and (name in named(part, Role.MASK, Role.ENCODER_MASK) or "mask" in originals.get(name, name))
        ]
        new = [array.shape[1] for name, array in arrays.items() if name in ("input_ids", *named(part, Role.TOKENS))]
        return masks + [mask[:, -length:] for mask in masks[:1] for length in new]


def _append_tokens(earlier: np.ndarray, new: np.ndarray, past_length: int) -> np.ndarray:
    known = earlier[:, :past_length]
    known = known.repeat(len(new) // len(known), axis=0) if known.size else np.zeros((len(new), 0), np.int64)
    unknown = np.full((len(new), past_length - known.shape[1]), UNKNOWN_TOKEN)
    return np.concatenate([unknown, known, new], axis=1)


class _RenamedRecorder(Engine):
    """Takes the names that the graphs were exported with, and records under their present ones."""

    runs_in_chunks = False

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(restore_names(recorder.bundle), recorder.runtime_options)
        self._recorder = recorder

    def runner(self, part: str) -> Runner:
        return cast(Runner, _RecordingRunner(self._recorder, part, original_names(self._recorder.bundle[part])))

    def observe_step(self, tokens: np.ndarray | None, past_length: int, length: int, prompt_length: int) -> None:
        self._recorder.observe_step(tokens, past_length, length, prompt_length)


@dataclass(frozen=True)
class _RecordingRunner:
    """Has the calls of a `Runner`. Its binding is just the bound buffers."""

    recorder: Recorder
    part: str
    originals: Mapping[str, str]

    def run(
        self, feeds: Mapping[str, Any], *, binding: Mapping[str, ort.OrtValue] | None = None, is_step: bool = False
    ) -> dict[str, Any]:
        current = {old: new for new, old in self.originals.items()}
        fed, buffers = (
            {current.get(name, name): each for name, each in given.items()} for given in (feeds, binding or {})
        )
        outputs = self.recorder.record(self.part, fed, buffers)
        return {self.originals.get(name, name): each for name, each in outputs.items()}

    def bind(self, fixed: Mapping[str, ort.OrtValue]) -> Mapping[str, ort.OrtValue]:
        return fixed
