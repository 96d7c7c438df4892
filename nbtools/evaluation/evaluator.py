"""Run the graphs and their reference over the data, a few examples at a time, and time each run."""

from __future__ import annotations

import time
import timeit
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.evaluation.job import EvaluatedModel, Job
from nbtools.evaluation.result import PERCENTILES, Evaluation
from nbtools.graph.analysis.sizes import account_sizes
from nbtools.graph.upcasting import Rounding, find_rounding
from nbtools.patching import apply_patches
from nbtools.patching.inference import inference_mode

# One side runs several batches in a row, since the other's threads keep spinning for a while and would slow it down.
_MAX_BATCHES_IN_A_ROW = 16
_MAX_HELD_BYTES = 2**26
_MIN_SECONDS = 1e-6


class Batch(NamedTuple):
    """The preprocessed inputs of one run, and the indices of the examples that they come from."""

    indices: Sequence[int]
    inputs: Any


class Evaluator(ABC):
    """How one kind of model is evaluated. Its constructor refuses labels and settings that do not fit."""

    answer: str
    """What has to differ for an example to count as changed, such as "top label"."""
    latency_unit = "example"

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def prepare_batches(self) -> Iterator[Batch]:
        """Preprocess the examples, each only when it is asked for."""

    @abstractmethod
    def run(self, batch: Batch, side: EvaluatedModel) -> Any:
        """Run one batch. This is what is timed."""

    @abstractmethod
    def score(self, batch: Batch, expected: Any, actual: Any, reference: EvaluatedModel) -> None:
        """Record a few numbers for each example in the job, so that the outputs can be freed."""

    @abstractmethod
    def finish(self) -> None:
        """Record what depends on all examples, and the notes."""


@contextmanager
def name_examples(indices: Sequence[int]) -> Iterator[None]:
    """Say in an error which examples it is about."""
    try:
        yield
    except Error as error:
        which = f"Example {indices[0]}" if len(set(indices)) == 1 else f"Examples {indices[0]} to {indices[-1]}"
        raise Error(f"{which} cannot be evaluated. {error}") from error


def run_evaluation(evaluator: Evaluator, graphs: EvaluatedModel, reference: EvaluatedModel) -> Evaluation:
    job, batches = evaluator.job, evaluator.prepare_batches()
    seconds: dict[int, list[float]] = {id(graphs): [], id(reference): []}
    overheads = {id(side): _measure_overhead(side) for side in (graphs, reference)}

    def report(batch: Batch) -> AbstractContextManager[None]:
        return progress.combine_progress(f"example {batch.indices[0] + 1:,} of {len(job.examples):,}")

    def run(batch: Batch, side: EvaluatedModel) -> Any:
        with report(batch), name_examples(batch.indices):
            if not seconds[id(side)]:
                # The first run also loads the graphs.
                evaluator.run(batch, side)
            start = time.perf_counter()
            outputs = evaluator.run(batch, side)
            seconds[id(side)].append(max(time.perf_counter() - start - overheads[id(side)], _MIN_SECONDS))
        return outputs

    while True:
        held: list[tuple[Batch, Any]] = []
        for batch in batches:
            held.append((batch, run(batch, graphs)))
            if len(held) == _MAX_BATCHES_IN_A_ROW or sum(_count_bytes(each) for _, each in held) > _MAX_HELD_BYTES:
                break
        if not held:
            break
        for (batch, actual), expected in zip(held, [run(batch, reference) for batch, _ in held], strict=True):
            with report(batch), name_examples(batch.indices):
                evaluator.score(batch, expected, actual, reference)
    progress.report("computing the confidence intervals")
    evaluator.finish()
    _note_batch_dependence(job)
    return Evaluation(
        estimates=job.estimate_metrics(),
        count=len(job.examples),
        changes=tuple(job.changes[index] for index in sorted(job.changes)),
        answer=evaluator.answer,
        reference_name=reference.name,
        latency=_compute_percentiles(seconds[id(graphs)]),
        reference_latency=_compute_percentiles(seconds[id(reference)]),
        latency_unit=evaluator.latency_unit if job.batch_size == 1 else f"batch of {job.batch_size}",
        size=_measure_size(graphs),
        reference_size=_measure_size(reference),
        notes=tuple(job.notes),
        warnings=tuple(job.warnings),
        get_bundle=weakref.ref(job.bundle),
    )


def _measure_overhead(side: EvaluatedModel) -> float:
    """Time the patches that guard each run of a user's PyTorch model, which are no part of its latency."""

    def patch() -> None:
        with apply_patches(inference_mode(side.model)):
            pass

    return 0.0 if side.engine else min(timeit.repeat(patch, number=1, repeat=3))


def _count_bytes(outputs: Any) -> int:
    arrays = outputs.values() if isinstance(outputs, Mapping) else [outputs]
    return sum(getattr(each, "nbytes", 0) for each in arrays)


def _note_batch_dependence(job: Job) -> None:
    if any(Rounding.DYNAMIC_INT8 in find_rounding(model) for model in job.bundle.inside.values()):
        ran = "one example at a time" if job.batch_size == 1 else f"batches of {job.batch_size} in this order"
        job.notes.append(f"Dynamic int8 scales a whole batch together, so these figures hold for {ran}.")


def _compute_percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {f"p{each}": float(np.percentile(seconds, each)) for each in PERCENTILES}


def _measure_size(side: EvaluatedModel) -> int:
    if engine := side.single_file or side.engine:
        return account_sizes(engine.bundle).total_bytes
    return int(sum(each.numel() * each.element_size() for each in side.model.parameters()))
