"""The state that the panels of one widget share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from nbtools.graph.view.details import NodeDetails
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.widgets.display import format_error
from nbtools.widgets.jobs import BackgroundJob, Cancelled
from nbtools.widgets.workbench.dom.elements import Action, Element, element, span
from nbtools.widgets.workbench.recorder import CodeRecorder, format_history_change
from nbtools.widgets.workbench.uploads import UploadStore


class WorkbenchState:
    """Everything that a widget is drawn from.

    Attributes:
        recorder: The Python that repeats the clicks so far.
        uploads: The files that the browser has sent.
        fields: The text of each input field, by name.
        session: The session on display, if there is one yet.
        get_selection: Returns what is selected in the Graph tab.
        job: The work that is running, if any. Only one job runs at a time.
        error: The message of the last failure.
        notice: A message about the last success, for the status line.
        is_edited: Whether a field has changed since the click that `error` or `notice` answers, which makes them old.
    """

    def __init__(self, redraw: Callable[[], None], comment: str) -> None:
        self.redraw = redraw
        self.recorder = CodeRecorder(comment)
        self.uploads = UploadStore(self.recorder)
        self.fields: dict[str, str] = {}
        self.session: Session | None = None
        self.get_selection: Callable[[], NodeDetails | None] = lambda: None
        self.job: BackgroundJob | None = None
        self.error = ""
        self.notice = ""
        self.is_edited = False
        self._job_thread: threading.Thread | None = None
        self._last_history: tuple[list[Step], list[Step]] = ([], [])
        self._stop_observing: Callable[[], None] = lambda: None

    def set_session(self, session: Session | None) -> None:
        """Show `session`, and follow its changes from here on. `None` releases the current one."""
        self._stop_observing()
        self._stop_observing = lambda: None
        self.session = session
        for name in [name for name in self.fields if name.endswith("reference")]:
            del self.fields[name]  # It belonged to the previous model.
        if session is not None:
            self._last_history = session.history, session.undone
            self._stop_observing = session.observe(lambda: self._on_session_change(session))

    def update_fields(self, texts: Mapping[str, str]) -> None:
        """Store what the browser's fields hold."""
        self.is_edited |= any(text != self.fields.get(name, "") for name, text in texts.items())
        self.fields.update(texts)

    def clear_messages(self) -> None:
        """Drop the last error and notice, as each click and each change of the session does."""
        self.error = self.notice = ""
        self.is_edited = False

    def job_action(self, title: str, work: Callable[..., object], *args: Any) -> Action | None:
        """Return a button action that runs `work(*args)` as a job, or `None`, to disable it, while a job runs."""
        return None if self.job else lambda: self._start_job(title, lambda: work(*args))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Group several calls. If one fails or is cancelled, restore the history position and the recorded code."""
        session = self.session
        line_count = len(self.recorder.lines)
        applied = len(session.history) if session else 0
        try:
            yield
        except BaseException:
            while session and len(session.history) > applied:
                session.undo()
            while session and len(session.history) < applied and session.undone:
                session.redo()
            del self.recorder.lines[line_count:]
            raise

    @contextmanager
    def record_change(self, code: str) -> Iterator[None]:
        """Record `code` for a change that the graph pane makes to the session, on a thread of its own."""
        self._job_thread = threading.current_thread()
        self.clear_messages()
        yield
        self.recorder.lines.append(code)
        self.redraw()

    def show_error(self, error: BaseException) -> None:
        self.error = format_error(error)

    def text(self, name: str) -> str:
        """Return the text of a field, without surrounding white space."""
        return self.fields.get(name, "").strip()

    def field(
        self, name: str, label: str, *, wide: bool = False, lines: int = 1, choices: Sequence[str] = (), **more: object
    ) -> Element:
        """Build a labelled input that is bound to `fields[name]`. `data_enter=` names the button that Enter clicks."""
        tag = "select" if choices else "textarea" if lines > 1 else "input"
        options = (element("option", "", choice, value=choice) for choice in choices)
        value = self.fields.get(name, "")
        entry = element(tag, "input", *options, name=name, value=value, rows=lines, spellcheck=False, **more)
        return element("label", "field wide" if wide else "field", span("hint", label), entry)

    def _start_job(self, title: str, work: Callable[[], object]) -> None:
        def run_on_job_thread() -> None:
            self._job_thread = threading.current_thread()
            work()

        if self.job is None:
            self.job = BackgroundJob(title, run_on_job_thread, self.redraw, self._on_job_end)
            self.job.start()

    def _on_job_end(self, raised: BaseException | None) -> None:
        if isinstance(raised, Cancelled):
            self.notice, self.is_edited = str(raised) or "Cancelled.", False
        elif raised is not None:
            self.show_error(raised)
        elif self.job and self.job.is_cancelled:
            self.notice, self.is_edited = f"It had finished before Cancel could stop it. {self.notice}".strip(), False
        self.job = None
        self.redraw()

    def _on_session_change(self, session: Session) -> None:
        """Redraw, and record a change that came from a cell or another widget, so that the code still repeats it."""
        if threading.current_thread() is not self._job_thread:
            self.recorder.lines += [
                f"{line}  # done elsewhere" for line in format_history_change(*self._last_history, session.history)
            ]
            self.clear_messages()
        self._last_history = session.history, session.undone
        self.redraw()
