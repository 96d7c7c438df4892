"""The Graph tab."""

from __future__ import annotations

from functools import partial

from nbtools.bundle.bundle import Bundle
from nbtools.graph.view import Comparison, View, Viewer
from nbtools.graph.view.comparison import BEFORE, find_region_in
from nbtools.graph.view.viewer import ViewPosition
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
        self._comparison: Comparison | None = None
        self.viewer: Viewer | None = None

    def draw(self) -> Element:
        session = self._session
        shows_changes = self._shows_changes and bool(session.history)
        if self._drawn_for is None or self._drawn_for[0] is not session.bundle or self._drawn_for[1] != shows_changes:
            is_new_state = self._drawn_for is not None and self._drawn_for[0] is not session.bundle
            self._drawn_for = session.bundle, shows_changes
            self._view.follow_session()
            self.viewer = self._compare() if shows_changes else self._show_current(is_new_state)
            self._summary = result_html(session.bundle)
        current = button("Current graph", partial(self._set_mode, False), "chip", aria_current=not shows_changes)
        compare = partial(self._set_mode, True) if session.history else None
        changes = button("Changes from the original", compare, "chip", aria_current=shows_changes)
        call = span("hint", "s.diff().view()" if shows_changes else "s.view()")
        return box("stack", box("row", current, changes, call), box("panes"), self._summary)

    def _compare(self) -> Comparison:
        comparison = self._session.diff().view()
        if self._comparison is not None:
            comparison.take_place_of(self._comparison)
        self._comparison = comparison
        return comparison

    def _show_current(self, is_new_state: bool) -> View:
        """If Undo has left no changes to show, the graph opens where their comparison stood."""
        if is_new_state and isinstance(self.viewer, Comparison):
            if region := find_region_in(self._view.sides[0], self.viewer, BEFORE):
                self._view.go(ViewPosition((region,)))
        elif is_new_state and not self._shows_changes:
            self._comparison = None  # It would keep the graphs of an earlier state in memory.
        return self._view

    def _set_mode(self, shows_changes: bool) -> None:
        self._shows_changes = shows_changes
