"""Keep a result with the input, step and settings that it came from, and show it only while those still hold."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from nbtools.bundle.bundle import Bundle
from nbtools.parity.history import describe_steps
from nbtools.render.page import printable
from nbtools.runtime.runner import RuntimeOptions
from nbtools.session.revision import Revision
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.widgets.workbench.dom.elements import Element, box
from nbtools.widgets.workbench.state import WorkbenchState

T = TypeVar("T")

ReadInputs = Callable[[], Mapping[str, object]]
"""Reads what a result depends on, by its label on screen. It runs at each redraw, so it must be quick and not raise.

Values are compared with `==` and shown with `str`, a list entry by entry. Empty ones are not shown. A file, given as
an `os.PathLike`, also counts as changed once it has been written to.
"""

_MAX_CHARACTERS = 60
_MAX_ENTRIES = 3


@dataclass(frozen=True)
class _Origin:
    """What a result was computed from. `inputs` are fingerprints, and `caption` says it all in words."""

    caption: str
    bundle: Bundle
    options: RuntimeOptions
    inputs: Mapping[str, object]
    read_inputs: ReadInputs


class ResultSlot(Generic[T]):
    """Holds a panel's latest result. An old one is hidden and kept, so that it returns with its inputs and its step.

    Args:
        state: The widget's state.
        session: The session that the results are about.
        holds: Tells whether a result is true of the session as it is now. By default that is while the session has
            the graphs that it had when the result was computed.
    """

    def __init__(self, state: WorkbenchState, session: Session, holds: Callable[[T], bool] | None = None) -> None:
        self._state, self._session, self._holds = state, session, holds
        self._latest: tuple[T, _Origin] | None = None

    @property
    def current(self) -> T | None:
        """The latest result, or `None` if there is none or it is old."""
        latest = self._latest
        return latest[0] if latest and not self._list_changes(*latest) else None

    def compute(
        self, title: str, read_inputs: ReadInputs, work: Callable[[], T], *, steps: Sequence[Step] | None = None
    ) -> T:
        """Run `work` as one transaction, and keep what it returns. If it raises, the slot stays as it was.

        Args:
            title: What the result is, such as "Parity".
            read_inputs: Reads the input and the settings that `work` uses.
            work: Computes the result.
            steps: The steps of the model that the result is about, if that is not the current one.
        """
        # Read before the work starts, because the user may go on typing while it runs.
        session, inputs = self._session, read_inputs()
        options = session.runtime_options
        settings = {**inputs, "Device": "" if options.device == "cpu" else options.device, "Threads": options.threads}
        named = [f"{label}: {text}" for label, value in settings.items() if (text := _format_input(value))]
        caption = " · ".join([title, describe_steps(session.history if steps is None else steps), *named])
        origin = _Origin(printable(caption), session.bundle, options, _fingerprint_inputs(inputs), read_inputs)
        with self._state.transaction():
            result = work()
        self._latest = result, origin
        return result

    def clear(self) -> None:
        self._latest = None

    def draw_origin(self) -> Element | None:
        """Draw the line that goes above the result and names its origin, or that stands in for an old result."""
        if (latest := self._latest) is None:
            return None
        if not (changes := self._list_changes(*latest)):
            return box("hint origin", latest[1].caption, data_old=False)
        note = f"An old result is hidden ({latest[1].caption}). Changed since: {', '.join(changes)}."
        return box("hint origin", note, data_old=True)

    def _list_changes(self, result: T, origin: _Origin) -> list[str]:
        session, inputs = self._session, _fingerprint_inputs(origin.read_inputs())
        changes = [label for label in {**origin.inputs, **inputs} if inputs.get(label) != origin.inputs.get(label)]
        if not (self._holds(result) if self._holds else session.bundle is origin.bundle):
            changes.append("the history")
        if session.runtime_options != origin.options:
            changes.append("the runtime options")
        return changes


def is_at(session: Session, step: Step | Revision) -> bool:
    """Tell whether the session is just before a previewed step or just after it, which is when the preview holds."""
    return session.bundle is step.before or session.bundle is step.after


def _fingerprint_inputs(inputs: Mapping[str, object]) -> dict[str, object]:
    return {label: fingerprint(value) for label, value in inputs.items()}


def fingerprint(value: object) -> object:
    """Return something that compares equal for as long as `value`, and any file that it is, stays the same."""
    if isinstance(value, list | tuple):
        return [fingerprint(each) for each in value]
    if not isinstance(value, os.PathLike):
        return value
    try:
        status = Path(value).expanduser().stat()
    except (OSError, ValueError, RuntimeError):
        return value
    return value, status.st_mtime_ns, status.st_size


def _format_input(value: object) -> str:
    if isinstance(value, list | tuple):
        more = f" and {len(value) - _MAX_ENTRIES} more" if value[_MAX_ENTRIES:] else ""
        return " | ".join(map(_format_input, value[:_MAX_ENTRIES])) + more
    text = "" if value is None else " ".join(str(value).split())
    if len(text) <= _MAX_CHARACTERS:
        return text
    # A path is told from others by its end.
    return f"…{text[-_MAX_CHARACTERS:]}" if isinstance(value, os.PathLike) else f"{text[:_MAX_CHARACTERS]}…"
