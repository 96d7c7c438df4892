"""The Graph tab."""

from __future__ import annotations

from functools import partial

from nbtools.bundle.bundle import Bundle
from nbtools.graph.view import Viewer
from nbtools.session.session import Session
from nbtools.session.view_editor import SessionEditor
from nbtools.widgets.workbench.dom.elements import Element, box, button, result_html, span
from nbtools.widgets.workbench.state import WorkbenchState


class GraphPanel:
    """Shows the current graphs in Netron, or their diff against the original. Edits from a card are recorded."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._shows_changes = False
        self._drawn_for: tuple[Bundle, bool] | None = None
        self._summary = box("")
        self._view = session.view()
        self._view.editor = SessionEditor(session, state.record_change)
        self.viewer: Viewer | None = None

    def draw(self) -> Element:
        session = self._session
        shows_changes = self._shows_changes and bool(session.history)
        if self._drawn_for is None or self._drawn_for[0] is not session.bundle or self._drawn_for[1] != shows_changes:
            self._drawn_for = session.bundle, shows_changes
            self._view.follow_session()
            self.viewer = session.diff().view() if shows_changes else self._view
            self._summary = result_html(session.bundle)
        current = button("Current graph", partial(self._set_mode, False), "chip", aria_current=not shows_changes)
        compare = partial(self._set_mode, True) if session.history else None
        changes = button("Changes from the original", compare, "chip", aria_current=shows_changes)
        call = span("hint", "s.diff().view()" if shows_changes else "s.view()")
        return box("stack", box("row", current, changes, call), box("panes"), self._summary)

    def _set_mode(self, shows_changes: bool) -> None:
        self._shows_changes = shows_changes
