"""The frame of every widget here: a title, the progress line, errors, a body, and the Python beneath."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from nbtools.base.display import Interactive
from nbtools.base.errors import Error
from nbtools.graph.view import Viewer
from nbtools.render import to_html
from nbtools.render.page import Block, Code, Page, describe, describes
from nbtools.session.session import Session
from nbtools.widgets.saved import display_with_fallback
from nbtools.widgets.workbench.elements import Child, Element, box, button, element, hint, span
from nbtools.widgets.workbench.state import WorkbenchState
from nbtools.widgets.workbench.surface import Surface
from nbtools.widgets.workbench.turns import TURNS

GIVEN_SESSION = "s is the session, as it was when this widget opened."


class Control(Interactive):
    """Everything is drawn afresh from the state on each change, so the widget cannot fall out of step with it."""

    _title = ""
    _has_panes = False

    def __init__(self, given: str) -> None:
        self._desk = WorkbenchState(self.redraw, given)
        self._drawing = threading.RLock()
        self._is_open = False
        self._saved_outputs: list[Callable[[str], None]] = []
        self._saved_code = ""
        self.widget = Surface(self._receive, self._has_panes)

    @property
    def session(self) -> Session | None:
        """The session on display. What Python does to it shows in the widget, and the other way round."""
        return self._desk.session

    @property
    def code(self) -> str:
        """The Python that repeats what was clicked."""
        return str(self._desk.script)

    def close(self) -> None:
        """Stop any work, let go of the session, and remove the widget."""
        self._is_open = False
        if job := self._desk.job:
            job.cancel()
        self._desk.adopt(None)
        self.widget.close()

    def redraw(self) -> None:
        with self._drawing:
            if not self._is_open:
                return
            try:
                self._show(self._body(), self._viewer())
                self._update_saved_outputs()
            except Exception as error:
                # It must not reach the `s.apply` in a user's cell that caused this redraw.
                self._desk.complain(error)
                self._show(None, None)

    def _open(self) -> None:
        self._is_open = True
        TURNS.watch_cells(self)
        self.redraw()

    def _body(self) -> Element:
        raise NotImplementedError

    def _viewer(self) -> Viewer | None:
        return None

    def _bars(self) -> list[Child]:
        return [box("bar top", span("title", self._title))]

    def _contents(self) -> list[Block]:
        """What a notebook with no kernel shows."""
        return [] if self.session is None else [describe(self.session)]

    def _show(self, body: Element | None, viewer: Viewer | None) -> None:
        error = box("bad", self._desk.error, role="alert") if self._desk.error else None
        copy = element("button", "small copy", "Copy", type="button")
        foot = box("foot", hint("The same in Python"), copy, element("pre", "code", self.code))
        self.widget.show(box("head", *self._bars(), self._status(), error), box("body", body), foot, viewer)

    def _status(self) -> Element:
        """Always one line high, so that no button moves from under the mouse when work starts."""
        desk = self._desk
        if (job := desk.job) is None:
            latest = span("", "Last call: ", element("code", "", desk.script.lines[-1])) if desk.script.lines else None
            shown = desk.notice or latest or "Each click is a Python call, which shows here and below."
            return box(
                "bar status", span("doing", "That failed:" if desk.error else shown), role="status", aria_busy=False
            )
        doing = "stopping at the next safe point" if job.is_cancelled else job.doing
        line = span("doing", f"{job.title}: {doing}" if doing and doing != job.title else job.title)
        cancel = button("Cancel", None if job.is_cancelled else job.cancel, "small")
        return box("bar status", span("spinner"), line, f"{job.seconds:.0f} s", cancel, role="status", aria_busy=True)

    def _receive(self, typed: dict[str, str], clicked: str) -> None:
        with self._drawing:
            self._desk.typed.update(typed)
            # Drawn first, so that a click does nothing if what was typed, or what happened since, disables its button.
            self.redraw()
            try:
                if action := self.widget.actions.get(clicked):
                    action()
            except Exception as error:
                self._desk.complain(error)
            self.redraw()

    def _update_saved_outputs(self) -> None:
        """So that a notebook which is opened again shows what was clicked, and not how the widget began."""
        if self._saved_outputs and not self._desk.job and self.code != self._saved_code:
            self._saved_code, html = self.code, to_html(self)
            for update in self._saved_outputs:
                update(html)

    def _ipython_display_(self) -> None:
        self._saved_code = self.code
        self._saved_outputs.append(display_with_fallback(self._repr_mimebundle_()))


@describes("Control")
def _summary(control: Control) -> Page:
    code = [Code(control.code)] if control._desk.script.lines else []
    return Page(control._title, [*control._contents(), *code])


def as_session(given: object, widget: str) -> Session:
    if isinstance(given, Session):
        return given
    advice = "Get one from nb.export or nb.load."
    if isinstance(given, str | os.PathLike):
        name = f"{os.fspath(given)!r:.80}"
        advice = f"Pass nb.export({name}) for a checkpoint, or nb.load({name}) for a saved folder or an .onnx file."
    elif type(given).__name__ == "Stepwise":  # Importing that class imports torch.
        advice = "Pass its .finish(), or show its stages with nb.widgets.stepper."
    raise Error(f"{widget} takes a session, not {type(given).__name__}. {advice}")
