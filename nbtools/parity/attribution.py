"""Name the cause of a failed parity: a step, a patch, the export, or a reference that is not the exported model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.data.metrics import compute_tolerance, max_error
from nbtools.graph.values import name_of
from nbtools.graph.weights import stored_tensors
from nbtools.parity.case import ParityCase
from nbtools.parity.cases.targets import collect_model_weights
from nbtools.parity.history import StepLog, StepRecord
from nbtools.patching import Patch, apply_patches


def find_faulty_step(
    steps: Sequence[StepRecord], fails: Callable[[Bundle], bool], starts_right: bool
) -> StepRecord | None:
    """Bisect for the step that introduces a failure. The state after the last step is known to fail.

    Returns `None` if the state before the first step fails too, which `starts_right` rules out.
    """
    if not steps:
        return None
    # State 0 is the one before the first step, and state n the one after the nth.
    states = [steps[0].before, *(step.after for step in steps)]
    passing, failing = (0 if starts_right else -1), len(steps)
    while failing - passing > 1:
        # The latest step is the likeliest cause, and after it the start.
        if failing == len(steps):
            index = failing - 1
        elif passing < 0:
            index = 0
        else:
            index = (passing + failing) // 2
        passing, failing = (passing, index) if fails(states[index]) else (index, failing)
    return steps[failing - 1] if failing else None


def blame_step(step: StepRecord) -> str:
    return f"The cause is step {step.number}, {step.surgery.name}: the model before it passes this."


def blame_lossy_steps(steps: Sequence[StepRecord]) -> str:
    names = " or ".join(
        f"step {step.number}, {step.surgery.name}," for step in steps if step.surgery.promise == "lossy"
    )
    return f"Call blame() on {names or 'the lossy step'} to see which modules cause the error."


def blame_start(log: StepLog, test_case: ParityCase, has_steps: bool) -> str:
    """Explain a fault that the model had before any step of this session."""
    prefix = "No step of this session is the cause. " if has_steps else ""
    if test_case.model is None:
        return f"{prefix}The file differs from the reference as it was opened." if has_steps else ""
    weight = _find_differing_weight(log.start, test_case)
    if log.earlier_steps:
        causes = f"a step that was saved with it ({', '.join(log.earlier_steps)}), in the export"
        other = f" Its weight {weight} is not the reference's." if weight else ""
        return f"{prefix}The model was loaded with this fault: it lies in {causes}, or in the reference.{other}"
    if weight:
        return f"{prefix}The reference is not the model as it was exported: its weight {weight} differs."
    if patch := next((each for each in log.patches if _changes_result(each, test_case)), None):
        return f"{prefix}The cause is the patch {patch.name!r}: with it, PyTorch itself gives another result here."
    return f"{prefix}The cause lies in the export, unless the reference's code or config has changed since."


def _find_differing_weight(bundle: Bundle, test_case: ParityCase) -> str | None:
    """Name a weight that differs from the reference's. Names match PyTorch's, but a weight may be transposed."""
    theirs = collect_model_weights(test_case.model)
    for value, tensor in (pair for model in bundle.values() for pair in stored_tensors(model)):
        name = name_of(value)
        ours = tensor.numpy()
        if name in theirs and ours.dtype == theirs[name].dtype and sorted(ours.shape) == sorted(theirs[name].shape):
            forms = (theirs[name], theirs[name].T)
            if not any(np.array_equal(ours, each, equal_nan=True) for each in forms):
                return name
    return None


def _changes_result(patch: Patch, test_case: ParityCase) -> bool:
    """Tell whether PyTorch itself gives another result on `test_case` with `patch` applied."""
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
