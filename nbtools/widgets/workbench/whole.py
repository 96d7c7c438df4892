"""The workbench: every panel under its tab, with the history above."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Protocol

from nbtools.bundle.bundle import Bundle
from nbtools.graph.view import Viewer
from nbtools.render.page import Block, Text
from nbtools.session.session import Session
from nbtools.widgets.workbench.control import GIVEN_SESSION, Control, as_session
from nbtools.widgets.workbench.desk import Desk
from nbtools.widgets.workbench.diagnosis import DiagnosisPanel
from nbtools.widgets.workbench.elements import Child, Element, box, button, heading, hint, rendered, span
from nbtools.widgets.workbench.history import history_bar
from nbtools.widgets.workbench.opening import ModelPanel
from nbtools.widgets.workbench.prompts import PromptPanel, reference_of
from nbtools.widgets.workbench.surgeries import SurgeryPanel

_TABS = ("Model", "Graph", "Surgeries", "Try", "Diagnose", "Save")


class Panel(Protocol):
    def draw(self) -> Element: ...


class Workbench(Control):
    """The whole job with the mouse: export or open a model, operate on it, check it and save it.

    With no `session` it starts by asking for a model. `.session` is the one on display, and `.code` the Python.
    """

    name = "Workbench"
    has_panes = True

    def __init__(self, session: Session | None = None) -> None:
        given = None if session is None else as_session(session, "workbench")
        super().__init__(GIVEN_SESSION if given else "")
        self._desk.adopt(given)
        self._panels: dict[str, Panel] = {"Model": ModelPanel(self._desk)}
        self._tab = "Model"
        self._shown: Session | None = None
        self._open()

    def _body(self) -> Element:
        if (session := self.session) and session is not self._shown:
            self._shown, self._tab = session, "Surgeries"
            kinds: dict[str, Callable[[Desk, Session], Panel]] = {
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
        title = (origin.hub_id or origin.model_class or "ONNX file") if origin else self.name
        tabs = box("", *map(self._tab_button, _TABS), role="tablist")
        return [box("bar top", span("title", title), tabs), history_bar(self._desk, session) if session else None]

    def _tab_button(self, tab: str) -> Element:
        action = partial(self._turn_to, tab) if tab in self._panels else None
        return button(tab, action, "tab", key=f"tab {tab}", role="tab", aria_selected=tab == self._tab)

    def _turn_to(self, tab: str) -> None:
        self._tab, self._desk.error = tab, ""

    def _contents(self) -> list[Block]:
        return super()._contents() or [Text("No model has been picked.", "quiet")]


class GraphPanel:
    """The current graphs in Netron, or all that has changed since the start."""

    def __init__(self, desk: Desk, session: Session) -> None:
        self._desk, self._session = desk, session
        self._shows_changes = False
        self._made_for: tuple[Bundle, bool] | None = None
        self._facts = box("")
        self.viewer: Viewer | None = None

    def draw(self) -> Element:
        session = self._session
        shows_changes = self._shows_changes and bool(session.history)
        if self._made_for is None or self._made_for[0] is not session.bundle or self._made_for[1] != shows_changes:
            self._made_for = session.bundle, shows_changes
            self.viewer = session.diff().view() if shows_changes else session.view()
            self._facts = rendered(session.bundle)
        now = button("As it is now", partial(self._choose, False), "chip", aria_current=not shows_changes)
        compare = partial(self._choose, True) if session.history else None
        changes = button("Changes from the original", compare, "chip", aria_current=shows_changes)
        call = span("hint", "s.diff().view()" if shows_changes else "s.view()")
        return box("stack", box("row", now, changes, call), box("panes"), self._facts)

    def _choose(self, shows_changes: bool) -> None:
        self._shows_changes = shows_changes


class SavePanel:
    def __init__(self, desk: Desk, session: Session) -> None:
        self._desk, self._session = desk, session
        name = (session.bundle.origin.hub_id or "model").rpartition("/")[2]
        desk.typed |= {"folder": f"out/{name}", "report": f"out/{name}.html"}

    def draw(self) -> Element:
        desk = self._desk
        folder = desk.field("folder", "Folder", wide=True, data_enter="Save")
        report = desk.field("report", "File", wide=True, data_enter="Write report")
        return box(
            "stack",
            heading("Save the model"),
            hint("The graphs as they are now, with all that is needed to run them. An earlier save there is replaced."),
            box("row", folder, button("Save", desk.task("Saving", self._save), "primary")),
            heading("Write a report"),
            hint("One HTML file that needs no kernel or network: the history, its diffs, parity and Netron panes."),
            box("row", report, button("Write report", desk.task("Report", self._report))),
        )

    def _save(self) -> None:
        path = self._desk.script.call("s.save", self._session.save, self._desk.text("folder"))
        self._desk.notice = f"Saved in {path}."

    def _report(self) -> None:
        desk = self._desk
        path = desk.script.call("s.report", self._session.report, desk.text("report"), **reference_of(desk))
        desk.notice = f"Wrote {path}."
