"""Call a PyTorch model's own `generate`, and leave the model and the RNG as they were.

Compare two runs of transformers' search step by step: first PyTorch's is recorded, and then the graph's follows it.

Every search passes its logits through a `LogitsProcessorList`, so that is where both are observed, and neither call
needs arguments that a user would not pass. Once a step of the graph has passed, it goes on from PyTorch's numbers. A
near tie then cannot part the two, and the final tokens must be equal, also under sampling and beam search.
"""

from __future__ import annotations

import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import LogitsProcessorList

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.conversion.quiet import quiet
from nbtools.data.metrics import absolute_errors, compute_tolerance
from nbtools.patching import Patch, apply_patches
from nbtools.patching.inference import inference_mode


def call_own_generate(model: Any, arguments: Mapping[str, Any]) -> Any:
    with apply_patches(inference_mode(model)), _restoring_attributes(model), seeded_and_quiet(), torch.no_grad():
        return model.generate(**arguments)


@contextmanager
def seeded_and_quiet() -> Iterator[None]:
    """Sample alike on both sides, and hide what transformers says about settings that the user did not choose."""
    with torch.random.fork_rng(devices=[]), quiet("transformers"), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def _restoring_attributes(model: Any) -> Iterator[None]:
    """`generate` may leave a cache or position offsets on a module, and Whisper's edits its generation config."""
    found = [(held, dict(held)) for module in model.modules() for held in (vars(module), module._buffers)]
    try:
        for module in model.modules():
            if "generation_config" in vars(module):
                module.generation_config = copy.deepcopy(module.generation_config)
        yield
    finally:
        for held, contents in found:
            for name in held.keys() - contents.keys():
                del held[name]
            held.update(contents)


Process = Callable[[torch.Tensor], torch.Tensor]

# Guidance runs the model again inside a logits processor, and scales its rounding up.
_SCORES_FACTOR = 10


class SearchStep(NamedTuple):
    token_ids: np.ndarray
    logits: np.ndarray
    """For beam search, their log-softmax."""
    scores: np.ndarray
    """After the logits processors."""


class Divergence(Error):
    """The first step at which the graph's search differs from PyTorch's."""

    def __init__(self, finding: str, step: int = 0, logits: np.ndarray | None = None, error: float = 0.0) -> None:
        """`logits` are the graph's and `error` is how far they are off, if the difference lies in them."""
        super().__init__(finding)
        self.step, self.logits, self.error = step, logits, error


@contextmanager
def recording() -> Iterator[list[SearchStep]]:
    steps: list[SearchStep] = []

    def record(token_ids: torch.Tensor, logits: torch.Tensor, process: Process) -> torch.Tensor:
        progress.report(f"PyTorch's own generate, token {len(steps) + 1}")
        before = logits.numpy().copy()
        scores = process(logits)
        steps.append(SearchStep(token_ids.numpy().copy(), before, scores.numpy().copy()))
        return scores

    with _intercepting(record):
        yield steps


class Follower:
    """Checks each step of a search against `steps`, and raises `Divergence` at the first that differs."""

    def __init__(self, steps: list[SearchStep], least_tolerance: float = 0.0) -> None:
        self._steps, self._count = steps, 0
        self.tolerance = max(least_tolerance, *(compute_tolerance(step.logits) for step in steps))
        self.error = 0.0
        """The largest difference of a logit so far."""

    @contextmanager
    def following(self) -> Iterator[None]:
        with _intercepting(self._check_step):
            yield

    def _check_step(self, token_ids: torch.Tensor, logits: torch.Tensor, process: Process) -> torch.Tensor:
        index, self._count = self._count, self._count + 1
        if index == len(self._steps):
            raise Divergence(f"PyTorch stops after {index} new tokens, and the export goes on")
        expected, where = self._steps[index], f"at new token {index + 1}"
        if not np.array_equal(token_ids.numpy(), expected.token_ids):
            finding = describe_other_tokens(token_ids.numpy(), expected.token_ids)
            raise Divergence(f"{where} the two continue other sequences: {finding}")
        error = largest_error(logits.numpy(), expected.logits)
        if not error <= self.tolerance:
            finding = f"{where} the logits are off by {error:.2g}, with a tolerance of {self.tolerance:.2g}"
            raise Divergence(finding, index, logits.numpy().copy(), error)
        self.error = max(self.error, error)
        scores = process(torch.tensor(expected.logits)).numpy()
        if not largest_error(scores, expected.scores) <= _SCORES_FACTOR * self.tolerance:
            raise Divergence(f"{where} the logits agree, but PyTorch applies other logits processors")
        return torch.tensor(expected.scores)


def largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(absolute_errors(actual, expected).max(initial=0)) if actual.shape == expected.shape else np.inf


def describe_other_tokens(actual: np.ndarray, expected: np.ndarray) -> str:
    if actual.shape != expected.shape:
        return f"PyTorch's have the shape {expected.shape}, and the export's {actual.shape}"
    place = tuple(np.argwhere(actual != expected)[0].tolist())
    return f"at {place} PyTorch has {expected[place]}, and the export {actual[place]}"


@contextmanager
def _intercepting(handle: Callable[[torch.Tensor, torch.Tensor, Process], torch.Tensor]) -> Iterator[None]:
    original, state = LogitsProcessorList.__call__, threading.local()
    state.is_watching = True

    def call(self: LogitsProcessorList, input_ids: torch.Tensor, scores: torch.Tensor, **more: object) -> torch.Tensor:
        # Other threads, and a list inside a list, are left alone.
        if not getattr(state, "is_watching", False):
            return original(self, input_ids, scores, **more)
        state.is_watching = False
        try:
            return handle(input_ids, scores, lambda logits: original(self, input_ids, logits, **more))
        finally:
            state.is_watching = True

    with apply_patches([Patch((LogitsProcessorList, "__call__"), call, "Each step of a search is compared.")]):
        yield
