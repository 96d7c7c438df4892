"""The workbench: every panel under its tab, with the history above."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Protocol

from nbtools.graph.view import Viewer
from nbtools.render.page import Block, Text
from nbtools.session.session import Session
from nbtools.widgets.workbench.control import GIVEN_SESSION, Control, as_session
from nbtools.widgets.workbench.diagnosis import DiagnosisPanel
from nbtools.widgets.workbench.elements import Child, Element, box, button, span
from nbtools.widgets.workbench.graph import GraphPanel
from nbtools.widgets.workbench.history import history_bar
from nbtools.widgets.workbench.opening import ModelPanel
from nbtools.widgets.workbench.prompts import PromptPanel
from nbtools.widgets.workbench.saving import SavePanel
from nbtools.widgets.workbench.state import WorkbenchState
from nbtools.widgets.workbench.surgeries import SurgeryPanel

_TABS = ("Model", "Graph", "Surgeries", "Try", "Diagnose", "Save")


class Panel(Protocol):
    def draw(self) -> Element: ...


class Workbench(Control):
    """The whole job with the mouse: export or open a model, operate on it, check it and save it.

    With no `session` it starts by asking for a model. `.session` is the one on display, and `.code` the Python.
    """

    _title = "Workbench"
    _has_panes = True

    def __init__(self, session: Session | None = None) -> None:
        given = None if session is None else as_session(session, "workbench")
        super().__init__("" if given is None else GIVEN_SESSION)
        self._desk.adopt(given)
        self._panels: dict[str, Panel] = {"Model": ModelPanel(self._desk)}
        self._tab = "Model"
        self._shown: Session | None = None
        self._open()

    def _body(self) -> Element:
        if (session := self.session) and session is not self._shown:
            self._shown, self._tab = session, "Surgeries"
            kinds: dict[str, Callable[[WorkbenchState, Session], Panel]] = {
                "Graph": GraphPanel,
                "Surgeries": SurgeryPanel,
                "Try": PromptPanel,
                "Diagnose": DiagnosisPanel,
                "Save": SavePanel,
            }
            self._panels |= {tab: kind(self._desk, session) for tab, kind in kinds.items()}
        return self._panels[self._tab].draw()

    def _viewer(self) -> Viewer | None:
        return getattr(self._panels[self._tab], "viewer", None)

    def _bars(self) -> list[Child]:
        session = self.session
        origin = session and session.bundle.origin
        title = (origin.hub_id or origin.model_class or "ONNX file") if origin else self._title
        tabs = box("", *map(self._tab_button, _TABS), role="tablist")
        return [box("bar top", span("title", title), tabs), history_bar(self._desk, session) if session else None]

    def _tab_button(self, tab: str) -> Element:
        action = partial(self._turn_to, tab) if tab in self._panels else None
        return button(tab, action, "tab", key=f"tab {tab}", role="tab", aria_selected=tab == self._tab)

    def _turn_to(self, tab: str) -> None:
        self._tab, self._desk.error = tab, ""

    def _contents(self) -> list[Block]:
        return super()._contents() or [Text("No model has been picked.", "quiet")]
