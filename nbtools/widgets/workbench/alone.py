"""The panels of the workbench that also work alone."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import nbtools as nb
from nbtools.base.errors import Error
from nbtools.graph.view import Viewer
from nbtools.render.page import Block, Table, describe
from nbtools.session.catalogue import definitions
from nbtools.session.session import Session
from nbtools.widgets.workbench.control import GIVEN_SESSION, Control, as_session
from nbtools.widgets.workbench.elements import Child, Element
from nbtools.widgets.workbench.history import history_bar
from nbtools.widgets.workbench.prompts import PromptPanel
from nbtools.widgets.workbench.stages import StagePanel
from nbtools.widgets.workbench.surgeries import SurgeryPanel

if TYPE_CHECKING:
    from nbtools.session.exporting import Stepwise


class Stepper(Control):
    """An export, a stage at a time, with a switch for each patch. `session` is `None` until it has finished.

    `source` is what `nb.stepwise` returned, or else a model for it, with its `options`.
    """

    _title = "Export"

    def __init__(self, source: Any, **options: Any) -> None:
        from nbtools.session.exporting import Stepwise

        is_started = isinstance(source, Stepwise)
        if is_started and options:
            raise Error(f"This export has its options already. Pass {next(iter(options))}= to nb.stepwise.")
        self.stepwise: Stepwise = source if is_started else nb.stepwise(source, **options)
        is_written = isinstance(source, str | os.PathLike) and not options
        super().__init__("" if is_written else "export is the nb.stepwise(...) of your model.")
        if is_written:
            self._desk.script.lines.append(f"export = nb.stepwise({os.fspath(source)!r})")
        self._panel = StagePanel(self._desk, self.stepwise)
        self._open()

    def finish(self) -> Session:
        """The session, once the stages that are left have run. It lets a notebook go on with no click."""
        try:
            return self._panel.finish()
        finally:
            self.redraw()

    def _body(self) -> Element:
        return self._panel.draw()

    def _contents(self) -> list[Block]:
        return [describe(self.stepwise), describe(self.stepwise.patches)]


class _OnSession(Control):
    """One panel, beneath the history."""

    def __init__(self, session: Session, name: str) -> None:
        self._session = as_session(session, name)
        super().__init__(GIVEN_SESSION)
        self._desk.adopt(session)

    def _bars(self) -> list[Child]:
        return [history_bar(self._desk, self._session)]


class SurgeryPicker(_OnSession):
    """The surgeries that fit `session`: fill one in, preview it, apply it, and move along the history."""

    _title = "Surgeries"
    _has_panes = True

    def __init__(self, session: Session) -> None:
        super().__init__(session, "surgery_picker")
        self._panel = SurgeryPanel(self._desk, session)
        self._open()

    def _body(self) -> Element:
        return self._panel.draw()

    def _viewer(self) -> Viewer | None:
        return self._panel.viewer

    def _contents(self) -> list[Block]:
        rows = [(each.name, str(each.__doc__).partition("\n")[0]) for each in definitions()]
        return [Table(("", ""), rows), describe(self._session.history)]


class ParityExplorer(_OnSession):
    """Try prompts on `session`, and compare it with PyTorch token by token, at any point of its history."""

    _title = "Parity explorer"

    def __init__(self, session: Session) -> None:
        super().__init__(session, "parity_explorer")
        self._panel = PromptPanel(self._desk, session)
        self._open()

    def _body(self) -> Element:
        return self._panel.draw()

    def _contents(self) -> list[Block]:
        return [*super()._contents(), *self._panel.pages]
