"""The Save tab."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nbtools.base.errors import Error
from nbtools.base.paths import OverwriteError
from nbtools.render.page import Page, Table, Text, printable
from nbtools.session.saving import FailedParityWarning, find_target_obstacles, list_target_edits, suggest_name
from nbtools.session.session import Session
from nbtools.targets import DEFAULT_TARGET, TARGETS
from nbtools.widgets.advice import reword_advice
from nbtools.widgets.jobs import shield_from_cancel
from nbtools.widgets.workbench.dom.elements import Element, box, button, heading, hint, result_html
from nbtools.widgets.workbench.panels.fields import read_path, read_reference, reference_field
from nbtools.widgets.workbench.results import ResultSlot
from nbtools.widgets.workbench.state import WorkbenchState

_PARENT = "out"
_REFERENCE = "report_reference"


class SavePanel:
    """Saves the model's folder or an HTML report, and asks before it overwrites anything."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._refused: tuple[str, str, str] | None = None
        """The field, the path in it and the message of the latest write, if it was refused."""
        self._saved: ResultSlot[Sequence[str]] = ResultSlot(state, session)
        """The edits that the latest save made for its target."""
        self._reported: ResultSlot[Path] = ResultSlot(state, session)
        self._has_names = False

    def draw(self) -> Element:
        state = self._state
        if not self._has_names:
            # Wait until the tab is opened, because suggesting a name may hash all the weights.
            name = f"{_PARENT}/{suggest_name(self._session, Path(_PARENT))}"
            state.fields |= {"folder": name, "report": f"{name}.html", "target": DEFAULT_TARGET}
            self._has_names = True
        folder = state.field("folder", "Folder", wide=True, data_enter="Save")
        target = state.field("target", "Target", choices=list(TARGETS))
        save = state.job_action("Saving", self._write, "folder", self._save)
        report = state.field("report", "File", wide=True, data_enter="Write report")
        write = button("Write report", state.job_action("Report", self._write, "report", self._report))
        return box(
            "stack",
            heading("Save the model"),
            hint("The current graphs, a model card, and everything else that the target needs to run them."),
            box("row", folder, target, button("Save", save, "primary")),
            self._draw_overwrite("folder", "Saving", self._save),
            self._saved.draw_origin(),
            *(hint(printable(edit)) for edit in self._saved.current or ()),
            self._draw_targets(),
            heading("Write a report"),
            hint("One HTML file that needs no kernel or network: the history, its diffs, parity and Netron panes."),
            box("row", report, reference_field(state, self._session, _REFERENCE), write),
            self._draw_overwrite("report", "Report", self._report),
            self._reported.draw_origin(),
        )

    def _draw_targets(self) -> Element:
        """Say which targets can take the current graphs, and why the others cannot."""
        obstacles = find_target_obstacles(self._session)
        rows = [(name, "No" if why else "Yes", reword_advice(why or "")) for name, why in obstacles.items()]
        lowest = Text(f"The graphs need ONNX Runtime {self._session.lowest_runtime} or later.", "quiet")
        return result_html(Page("", [Table(("Target", "Fits", "Why not"), rows), lowest]))

    def _draw_overwrite(self, field: str, title: str, write: Callable[..., None]) -> Element | None:
        """Draw Overwrite while the refusal is shown. It writes to the refused path, whatever was typed since."""
        if self._refused is None or self._refused[0] != field:
            return None
        _, path, message = self._refused
        if self._state.error != printable(message):
            return None
        action = self._state.job_action(title, partial(write, path, overwrite=True))
        return box("row", button(f"Overwrite {printable(path)}", action, key="Overwrite"))

    def _write(self, field: str, write: Callable[[str], None]) -> None:
        path = self._state.text(field)
        try:
            write(path)
        except OverwriteError as error:
            self._refused = field, path, error.advise("click Overwrite")
            raise Error(self._refused[2]) from error

    def _save(self, folder: str, **options: Any) -> None:
        state = self._state
        if (target := state.text("target")) != DEFAULT_TARGET:
            options = {"target": target, **options}

        def save() -> Sequence[str]:
            # A warning from a callback would only reach the log, so the failures go in the notice instead.
            with warnings.catch_warnings(action="ignore", category=FailedParityWarning):
                path = state.recorder.call("s.save", self._session.save, folder, **options)
            # The folder is written, so it is too late to cancel.
            with shield_from_cancel():
                state.notice = printable(" ".join([f"Saved in {path}.", *map(str, self._session.failures)]))
                return list_target_edits(path)

        self._saved.compute(f"Saved in {folder}", lambda: {"Target": state.text("target")}, save)

    def _report(self, file: str, **options: bool) -> None:
        state = self._state
        arguments = {**read_reference(state, _REFERENCE), **options}
        write = partial(state.recorder.call, "s.report", self._session.report, file, **arguments)
        path = self._reported.compute(f"Wrote {file}", lambda: {"Reference": read_path(state, _REFERENCE)}, write)
        state.notice = f"Wrote {path}."
