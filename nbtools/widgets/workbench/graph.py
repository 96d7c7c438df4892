"""The current graphs in Netron, or all that has changed since the start."""

from __future__ import annotations

from functools import partial

from nbtools.bundle.bundle import Bundle
from nbtools.graph.view import Viewer
from nbtools.session.session import Session
from nbtools.widgets.workbench.elements import Element, box, button, rendered, span
from nbtools.widgets.workbench.state import WorkbenchState


class GraphPanel:
    def __init__(self, desk: WorkbenchState, session: Session) -> None:
        self._desk, self._session = desk, session
        self._shows_changes = False
        self._made_for: tuple[Bundle, bool] | None = None
        self._spec = box("")
        self.viewer: Viewer | None = None

    def draw(self) -> Element:
        session = self._session
        shows_changes = self._shows_changes and bool(session.history)
        if self._made_for is None or self._made_for[0] is not session.bundle or self._made_for[1] != shows_changes:
            self._made_for = session.bundle, shows_changes
            self.viewer = session.diff().view() if shows_changes else session.view()
            self._spec = rendered(session.bundle)
        now = button("As it is now", partial(self._choose, False), "chip", aria_current=not shows_changes)
        compare = partial(self._choose, True) if session.history else None
        changes = button("Changes from the original", compare, "chip", aria_current=shows_changes)
        call = span("hint", "s.diff().view()" if shows_changes else "s.view()")
        return box("stack", box("row", now, changes, call), box("panes"), self._spec)

    def _choose(self, shows_changes: bool) -> None:
        self._shows_changes = shows_changes
