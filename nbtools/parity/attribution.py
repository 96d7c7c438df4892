"""Say what a failed parity comes from: a step, a patch, the export, or a reference that is not the exported model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.data.metrics import compute_tolerance, max_error
from nbtools.graph.values import name_of
from nbtools.graph.weights import stored_tensors
from nbtools.parity.case import ParityCase
from nbtools.parity.cases.targets import weights_of_model
from nbtools.parity.checks import find_first_failure
from nbtools.parity.history import StepLog, StepRecord
from nbtools.patching import Patch, apply_patches


def find_faulty_step(
    steps: Sequence[StepRecord], fails: Callable[[Bundle], bool], starts_right: bool
) -> StepRecord | None:
    """The step after which `fails` begins to hold, as it does after the last. `None` if it held before them all."""
    states = [step.before for step in steps[: not starts_right]] + [step.after for step in steps]
    index = find_first_failure(states, fails) - (not starts_right) if steps else -1
    return steps[index] if index >= 0 else None


def blame_step(step: StepRecord) -> str:
    return f"The cause is step {step.number}, {step.surgery.name}: the model before it passes this."


def blame_lossy_steps(steps: Sequence[StepRecord]) -> str:
    names = " or ".join(
        f"step {step.number}, {step.surgery.name}," for step in steps if step.surgery.promise == "lossy"
    )
    return f"Call blame() on {names or 'the lossy step'} to see which modules do the harm."


def blame_start(log: StepLog, test_case: ParityCase, has_steps: bool) -> str:
    """For a fault that the model had before any step of this session."""
    innocent = "No step of this session is the cause. " * has_steps
    if test_case.model is None:
        return f"{innocent}The file differs from the reference as it was opened." * has_steps
    weight = _find_other_weight(log.start, test_case)
    if log.earlier_steps:
        causes = f"a step that was saved with it ({', '.join(log.earlier_steps)}), in the export"
        other = f" Its weight {weight} is not the reference's." if weight else ""
        return f"{innocent}The model was loaded with this fault: it lies in {causes}, or in the reference.{other}"
    if weight:
        return f"{innocent}The reference is not the model as it was exported: its weight {weight} differs."
    if patch := next((each for each in log.patches if _changes_result(each, test_case)), None):
        return f"{innocent}The cause is the patch {patch.name!r}: with it, PyTorch itself gives another result here."
    return f"{innocent}The cause lies in the export, unless the reference's code or config has changed since."


def _find_other_weight(bundle: Bundle, test_case: ParityCase) -> str | None:
    """Weights keep their PyTorch names, though a `Linear` weight is stored transposed."""
    theirs = weights_of_model(test_case.model)
    for value, tensor in (pair for model in bundle.values() for pair in stored_tensors(model)):
        name, ours = name_of(value), tensor.numpy()
        if name in theirs and ours.dtype == theirs[name].dtype and sorted(ours.shape) == sorted(theirs[name].shape):
            forms = (theirs[name], theirs[name].T)
            if not any(np.array_equal(ours, each, equal_nan=True) for each in forms):
                return name
    return None


def _changes_result(patch: Patch, test_case: ParityCase) -> bool:
    try:
        plain = test_case.expected()
        with apply_patches([patch]):
            pairs = list(test_case.pair_up(plain, test_case.expected()))
    except Error:
        # Some patches work only while tracing.
        return False
    return any(
        pair.actual.shape != pair.expected.shape
        or max_error(pair.actual, pair.expected) > compute_tolerance(pair.expected)
        for pair in pairs
    )
