"""What the panels of one widget share: the session, the script, what was typed, and the work that is running."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.widgets.errors import message_of
from nbtools.widgets.workbench.elements import Action, Element, element, span
from nbtools.widgets.workbench.job import Cancelled, Job
from nbtools.widgets.workbench.script import Script, moves


class WorkbenchState:
    def __init__(self, redraw: Callable[[], None], given: str) -> None:
        self.redraw = redraw
        self.script = Script(given)
        self.typed: dict[str, str] = {}
        self.session: Session | None = None
        self.job: Job | None = None
        self.error = ""
        self.notice = ""
        self._job_thread: threading.Thread | None = None
        self._seen: tuple[list[Step], list[Step]] = ([], [])
        self._stop_observing: Callable[[], None] = lambda: None

    def adopt(self, session: Session | None) -> None:
        self._stop_observing()
        self._stop_observing = lambda: None
        self.session = session
        self.typed.pop("reference", None)  # it was the previous model's
        if session is not None:
            self._seen = session.history, session.undone
            self._stop_observing = session.observe(lambda: self._follow(session))

    def task(self, title: str, work: Callable[..., object], *args: Any) -> Action | None:
        """The action of a button that calls the library. There is none while other work runs."""
        return None if self.job else lambda: self._start(title, lambda: work(*args))

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """For an action of several calls: if it fails or is cancelled, take back its undos, redos and lines."""
        session, written = self.session, len(self.script.lines)
        applied = len(session.history) if session else 0
        try:
            yield
        except BaseException:
            while session and len(session.history) > applied:
                session.undo()
            while session and len(session.history) < applied and session.undone:
                session.redo()
            del self.script.lines[written:]
            raise

    def complain(self, error: BaseException) -> None:
        self.error = message_of(error)

    def text(self, name: str) -> str:
        return self.typed.get(name, "").strip()

    def field(
        self, name: str, label: str, *, wide: bool = False, lines: int = 1, choices: Sequence[str] = (), **more: object
    ) -> Element:
        """A labelled input, whose text arrives in `typed[name]`. `data_enter=` names the button that Enter presses."""
        tag = "select" if choices else "textarea" if lines > 1 else "input"
        options = (element("option", "", choice, value=choice) for choice in choices)
        value = self.typed.get(name, "")
        entry = element(tag, "input", *options, name=name, value=value, rows=lines, spellcheck=False, **more)
        return element("label", "field wide" if wide else "field", span("hint", label), entry)

    def _start(self, title: str, work: Callable[[], object]) -> None:
        def marked() -> None:
            self._job_thread = threading.current_thread()
            work()

        if self.job is None:
            self.error = self.notice = ""
            self.job = Job(title, marked, self.redraw, self._end)
            self.job.start()

    def _end(self, raised: BaseException | None) -> None:
        if isinstance(raised, Cancelled):
            self.notice = "Cancelled."
        elif raised is not None:
            self.complain(raised)
        self.job = None
        self.redraw()

    def _follow(self, session: Session) -> None:
        """A change made in a cell or in another widget joins the script too, or the script would not repeat it."""
        if threading.current_thread() is not self._job_thread:
            self.script.lines += [f"{line}  # done elsewhere" for line in moves(*self._seen, session.history)]
            self.error = self.notice = ""
        self._seen = session.history, session.undone
        self.redraw()
