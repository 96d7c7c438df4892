"""Write the model's folder, or a report."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nbtools.base.errors import Error
from nbtools.base.paths import OverwriteError
from nbtools.render.page import printable
from nbtools.session.saving import FailedParityWarning, suggest_name
from nbtools.session.session import Session
from nbtools.widgets.workbench.elements import Element, box, button, heading, hint
from nbtools.widgets.workbench.fields import reference_of
from nbtools.widgets.workbench.state import WorkbenchState

_PARENT = "out"


class SavePanel:
    def __init__(self, desk: WorkbenchState, session: Session) -> None:
        self._desk, self._session = desk, session
        self._refused: tuple[str, str, str] | None = None
        """The field, the path in it and the message of the latest write, if it was refused."""
        self._has_names = False

    def draw(self) -> Element:
        desk = self._desk
        if not self._has_names:
            # Not before the tab is opened, since the name may take a digest of all the weights.
            name = f"{_PARENT}/{suggest_name(self._session, Path(_PARENT))}"
            desk.typed |= {"folder": name, "report": f"{name}.html"}
            self._has_names = True
        folder = desk.field("folder", "Folder", wide=True, data_enter="Save")
        report = desk.field("report", "File", wide=True, data_enter="Write report")
        return box(
            "stack",
            heading("Save the model"),
            hint("The graphs as they are now, with all that is needed to run them."),
            box("row", folder, button("Save", desk.task("Saving", self._write, "folder", self._save), "primary")),
            self._confirmation("folder", "Saving", self._save),
            heading("Write a report"),
            hint("One HTML file that needs no kernel or network: the history, its diffs, parity and Netron panes."),
            box("row", report, button("Write report", desk.task("Report", self._write, "report", self._report))),
            self._confirmation("report", "Report", self._report),
        )

    def _confirmation(self, field: str, title: str, write: Callable[..., None]) -> Element | None:
        """Offered only while the refusal shows, and only for the path that it names, whatever has been typed since."""
        if self._refused is None or self._refused[0] != field:
            return None
        _, path, message = self._refused
        if self._desk.error != printable(message):
            return None
        action = self._desk.task(title, partial(write, path, overwrite=True))
        return box("row", button(f"Overwrite {printable(path)}", action, key="Overwrite"))

    def _write(self, field: str, write: Callable[[str], None]) -> None:
        path = self._desk.text(field)
        try:
            write(path)
        except OverwriteError as error:
            self._refused = field, path, error.advise("click Overwrite")
            raise Error(self._refused[2]) from error

    def _save(self, folder: str, **options: bool) -> None:
        # A warning from a callback goes to a log that nobody has open.
        with warnings.catch_warnings(action="ignore", category=FailedParityWarning):
            path = self._desk.script.call("s.save", self._session.save, folder, **options)
        self._desk.notice = " ".join([f"Saved in {path}.", *(printable(str(each)) for each in self._session.failures)])

    def _report(self, file: str, **options: bool) -> None:
        desk = self._desk
        path = desk.script.call("s.report", self._session.report, file, **reference_of(desk), **options)
        desk.notice = f"Wrote {path}."
