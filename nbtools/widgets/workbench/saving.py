"""Write the model's folder, or a report."""

from __future__ import annotations

from nbtools.session.session import Session
from nbtools.widgets.workbench.desk import Desk
from nbtools.widgets.workbench.elements import Element, box, button, heading, hint
from nbtools.widgets.workbench.fields import reference_of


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
