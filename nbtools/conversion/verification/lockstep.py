"""Compare two runs of transformers' search step by step: record PyTorch's, and then make the export's follow it.

Every search passes its logits through a `LogitsProcessorList`, so that is where both are observed, and neither call
needs arguments that a user would not pass. Once a step of the export has passed, its search continues from PyTorch's
scores. A near tie then cannot make the two diverge, so the final tokens must be equal, also under sampling and beam
search.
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
from nbtools.compat.torch_modules import get_buffer_table
from nbtools.conversion.quiet import quiet
from nbtools.data.metrics import absolute_errors, compute_tolerance
from nbtools.patching import Patch, apply_patches
from nbtools.patching.inference import inference_mode


def call_own_generate(model: torch.nn.Module, arguments: Mapping[str, Any]) -> Any:
    """Call the PyTorch model's own `generate` with a fixed seed, and leave the model and the RNG as they were."""
    with apply_patches(inference_mode(model)), _preserve_attributes(model), seed_and_silence(), torch.no_grad():
        return model.generate(**arguments)


@contextmanager
def seed_and_silence() -> Iterator[None]:
    """Seed torch's RNG, so that both sides sample alike, and hide warnings about settings that nbtools chose."""
    with torch.random.fork_rng(devices=[]), quiet("transformers"), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def _preserve_attributes(model: torch.nn.Module) -> Iterator[None]:
    """Restore each module's attributes, since `generate` may leave a cache behind or edit the generation config."""
    found = [(held, dict(held)) for module in model.modules() for held in (vars(module), get_buffer_table(module))]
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


ProcessLogits = Callable[[torch.Tensor], torch.Tensor]

# Classifier-free guidance runs the model again inside a logits processor, and amplifies its rounding errors.
_SCORES_FACTOR = 10


class SearchStep(NamedTuple):
    """One decode step of a search: the token ids so far, and the logits and scores for the next token."""

    token_ids: np.ndarray
    logits: np.ndarray
    """For beam search, their log-softmax."""
    scores: np.ndarray
    """After the logits processors."""


class Divergence(Error):
    """The export's search differs from PyTorch's.

    If the difference is in the logits, `step` is the index of the step, `logits` are the export's, and `error` is how
    far they are off.
    """

    def __init__(self, finding: str, step: int = 0, logits: np.ndarray | None = None, error: float = 0.0) -> None:
        super().__init__(finding)
        self.step, self.logits, self.error = step, logits, error


@contextmanager
def record_search() -> Iterator[list[SearchStep]]:
    """Record each step of the search that runs inside the block."""
    steps: list[SearchStep] = []

    def record(token_ids: torch.Tensor, logits: torch.Tensor, process: ProcessLogits) -> torch.Tensor:
        progress.report(f"PyTorch's own generate, token {len(steps) + 1}")
        before = logits.numpy().copy()
        scores = process(logits)
        steps.append(SearchStep(token_ids.numpy().copy(), before, scores.numpy().copy()))
        return scores

    with _intercept_logits(record):
        yield steps


class Follower:
    """Checks each step of a search against `steps`, and raises `Divergence` at the first that differs."""

    def __init__(self, steps: list[SearchStep], min_tolerance: float = 0.0) -> None:
        self._steps = steps
        self._count = 0
        self.tolerance = max(min_tolerance, *(compute_tolerance(step.logits) for step in steps))
        self.error = 0.0
        """The largest difference of a logit so far."""

    @contextmanager
    def following(self) -> Iterator[None]:
        """Check the search that runs inside the block."""
        with _intercept_logits(self._check_step):
            yield

    def _check_step(self, token_ids: torch.Tensor, logits: torch.Tensor, process: ProcessLogits) -> torch.Tensor:
        """Compare the token ids, logits and processed scores of one step. Return PyTorch's scores to continue from."""
        index = self._count
        self._count += 1
        if index == len(self._steps):
            raise Divergence(f"PyTorch stops after {index} new tokens, and the export goes on")
        expected = self._steps[index]
        where = f"at new token {index + 1}"
        if not np.array_equal(token_ids.numpy(), expected.token_ids):
            finding = describe_token_difference(token_ids.numpy(), expected.token_ids)
            raise Divergence(f"{where} the two continue different sequences: {finding}")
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
    """Return the largest absolute difference, which is infinite if the shapes differ."""
    return float(absolute_errors(actual, expected).max(initial=0)) if actual.shape == expected.shape else np.inf


def describe_token_difference(actual: np.ndarray, expected: np.ndarray) -> str:
    """Describe the first difference between two arrays of token ids."""
    if actual.shape != expected.shape:
        return f"PyTorch's have the shape {expected.shape}, and the export's {actual.shape}"
    place = tuple(np.argwhere(actual != expected)[0].tolist())
    return f"at {place} PyTorch has {expected[place]}, and the export {actual[place]}"


@contextmanager
def _intercept_logits(handle: Callable[[torch.Tensor, torch.Tensor, ProcessLogits], torch.Tensor]) -> Iterator[None]:
    """Route this thread's calls of a `LogitsProcessorList` through `handle(token_ids, logits, process)`."""
    original = LogitsProcessorList.__call__
    state = threading.local()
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
