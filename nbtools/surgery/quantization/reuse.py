"""Let the tries of a search share what is costly: the prepared data, the measured ranges and the rounded weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from nbtools.bundle.bundle import Bundle
from nbtools.runtime.calibration import CalibrationSet
from nbtools.surgery.task_hooks import find_task

Result = TypeVar("Result")

_results: ContextVar[dict[str, Any] | None] = ContextVar("results that surgeries reuse", default=None)


@contextmanager
def reusing_results() -> Iterator[None]:
    """Share results between the surgeries in the block. They have to get one model, one method and the same data."""
    outer = _results.get()
    token = _results.set({} if outer is None else outer)
    try:
        yield
    finally:
        _results.reset(token)


def compute_once(name: str, compute: Callable[[], Result]) -> Result:
    """Return what `compute` gives, or inside `reusing_results` what it gave before under this name."""
    if (results := _results.get()) is None:
        return compute()
    if name not in results:
        results[name] = compute()
    return cast(Result, results[name])


def prepare_data(bundle: Bundle, examples: Any) -> CalibrationSet | None:
    """Prepare the user's examples, or else those that the model generates. `None` if there are neither."""
    task = find_task(bundle)
    if examples is None:
        return compute_once("data", lambda: task.generate_calibration(bundle))
    return compute_once("data", lambda: task.prepare_calibration(bundle, examples))


def prepare_calibration(bundle: Bundle, examples: Any, hold_out: bool) -> CalibrationSet:
    """Return the part of that data to calibrate on, or else the built-in samples."""
    if (data := prepare_data(bundle, examples)) is None:
        return find_task(bundle).prepare_calibration(bundle, None)
    return data.split()[0] if hold_out else data
