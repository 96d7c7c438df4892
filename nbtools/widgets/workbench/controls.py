"""The widgets that users open: the workbench, the stepper, the surgery picker and the parity explorer.

Each is a `Control`, which draws the title, the status line, errors and the recorded Python around its panels.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from nbtools.base.display import Interactive
from nbtools.base.errors import Error
from nbtools.graph.view import Viewer
from nbtools.graph.view.details import NodeDetails
from nbtools.render import to_html
from nbtools.render.page import Block, Code, Page, Table, Text, describe, describes
from nbtools.session.catalogue import list_surgeries
from nbtools.session.session import Session
from nbtools.widgets.display import display_with_fallback
from nbtools.widgets.jobs import KERNEL_LOCK, shield_from_cancel
from nbtools.widgets.workbench.dom.elements import Child, Element, box, button, element, hint, span
from nbtools.widgets.workbench.dom.widget import DomWidget
from nbtools.widgets.workbench.panels.diagnosis import DiagnosisPanel
from nbtools.widgets.workbench.panels.graph import GraphPanel
from nbtools.widgets.workbench.panels.model import ModelPanel
from nbtools.widgets.workbench.panels.prompts import PromptPanel
from nbtools.widgets.workbench.panels.quantizing import QuantizePanel
from nbtools.widgets.workbench.panels.saving import SavePanel
from nbtools.widgets.workbench.panels.stages import StagePanel
from nbtools.widgets.workbench.panels.surgeries import SurgeryPanel
from nbtools.widgets.workbench.state import WorkbenchState

if TYPE_CHECKING:
    from nbtools.session.exporting import Stepwise


_SESSION_COMMENT = "s is the session, as it was when this widget opened."
_TABS = ("Model", "Graph", "Surgeries", "Quantize", "Try", "Diagnose", "Save")


class Control(Interactive):
    """A workbench widget. It is redrawn from its state on every change, so the two cannot disagree.

    Attributes:
        session: The session on display, or `None` before there is one.
        code: The Python that repeats what was clicked.
        widget: The underlying ipywidget, for use in a layout of your own.
    """

    _title = ""
    _has_panes = False

    def __init__(self, code_comment: str) -> None:
        self._state = WorkbenchState(self.redraw, code_comment)
        self._draw_lock = threading.RLock()
        self._is_open = False
        self._saved_outputs: list[Callable[[str], None]] = []
        self._saved_code = ""
        self.widget = DomWidget(self._receive, self._receive_upload, self._has_panes)

    @property
    def session(self) -> Session | None:
        """The session on display. Changes made from Python show in the widget, and the other way round."""
        return self._state.session

    @property
    def code(self) -> str:
        """The Python that repeats what was clicked."""
        return str(self._state.recorder)

    def close(self) -> None:
        """Cancel any running work, release the session, and remove the widget."""
        self._is_open = False
        if job := self._state.job:
            job.cancel()
        self._state.set_session(None)
        self._state.uploads.close()
        self.widget.close()

    def redraw(self) -> None:
        """Draw the widget again from its state."""
        with self._draw_lock, shield_from_cancel():
            if not self._is_open:
                return
            try:
                self._show(self._draw_body(), self._get_viewer())
                self._update_saved_outputs()
            except Exception as error:
                # A drawing error must not propagate into the user's cell whose `s.apply` caused this redraw.
                self._state.show_error(error)
                self._show(None, None)

    def _open(self) -> None:
        """Start drawing. A subclass calls this at the end of its `__init__`."""
        self._is_open = True
        KERNEL_LOCK.watch_cells(self)
        self.redraw()

    def _draw_body(self) -> Element:
        """Draw the current panel."""
        raise NotImplementedError

    def _get_viewer(self) -> Viewer | None:
        """Return what the Netron panes should show, if anything."""
        return None

    def _draw_bars(self) -> list[Child]:
        """Draw the bars above the status line."""
        return [box("bar top", span("title", self._title))]

    def _describe_contents(self) -> list[Block]:
        """Describe the widget for a saved notebook, which has no kernel."""
        return [] if self.session is None else [describe(self.session)]

    def _show(self, body: Element | None, viewer: Viewer | None) -> None:
        copy = element("button", "small copy", "Copy", type="button")
        foot = box("foot", hint("The same in Python"), copy, element("pre", "code", self.code))
        self.widget.show(
            box("head", *self._draw_bars(), self._draw_status(), self._draw_error()), box("body", body), foot, viewer
        )

    def _draw_error(self) -> Element | None:
        """Draw the last error. An old one stays, greyed, since its advice is needed while the fields are corrected."""
        state = self._state
        if not state.error:
            return None
        return box("old", state.error, data_old=True) if state.is_edited else box("bad", state.error, role="alert")

    def _draw_status(self) -> Element:
        """Draw the status line. It is always one line high, so that no button moves when work starts."""
        state = self._state
        if (job := state.job) is None:
            latest = (
                span("", "Last call: ", element("code", "", state.recorder.lines[-1])) if state.recorder.lines else None
            )
            notice = "" if state.is_edited else state.notice
            shown = notice or latest or "Each click is a Python call, which shows here and below."
            if state.error:
                shown = "An old error, from before the fields changed:" if state.is_edited else "That failed:"
            return box("bar status", span("doing", shown), role="status", aria_busy=False)
        activity = "stopping at the next safe point" if job.is_cancelled else job.activity
        line = span("doing", f"{job.title}: {activity}" if activity and activity != job.title else job.title)
        cancel = button("Cancel", None if job.is_cancelled else job.cancel, "small")
        return box("bar status", span("spinner"), line, f"{job.seconds:.0f} s", cancel, role="status", aria_busy=True)

    def _receive(self, fields: dict[str, str], clicked: str) -> None:
        """Store the fields' text from the browser, and run the clicked button's action."""
        with self._draw_lock:
            self._state.update_fields(fields)
            # Redraw first: the new field values, or a change in the meantime, may have disabled the button.
            self.redraw()
            try:
                if action := self.widget.actions.get(clicked):
                    if self._state.job is None:
                        self._state.clear_messages()
                    action()
            except Exception as error:
                self._state.show_error(error)
            self.redraw()

    def _receive_upload(self, message: dict[str, Any], buffers: list[Any]) -> bool:
        """Store a part of a file from the browser, and return whether it should send more."""
        with self._draw_lock:
            wants_more = self._is_open and self._state.uploads.receive(message, buffers)
            self.redraw()
        return wants_more

    def _update_saved_outputs(self) -> None:
        """Refresh the static fallback, so that a reopened notebook shows the state after the last click."""
        if self._saved_outputs and not self._state.job and self.code != self._saved_code:
            self._saved_code = self.code
            html = to_html(self)
            for update in self._saved_outputs:
                update(html)

    def _ipython_display_(self) -> None:
        self._saved_code = self.code
        self._saved_outputs.append(display_with_fallback(self._repr_mimebundle_()))


@describes("Control")
def _describe_control(control: Control) -> Page:
    code = [Code(control.code)] if control._state.recorder.lines else []
    return Page(control._title, [*control._describe_contents(), *code])


def _require_session(given: object, widget: str) -> Session:
    """Return `given` if it is a session, and otherwise raise an error that says how to get one."""
    if isinstance(given, Session):
        return given
    advice = "Get one from nb.export or nb.load."
    if isinstance(given, str | os.PathLike):
        name = f"{os.fspath(given)!r:.80}"
        advice = f"Pass nb.export({name}) for a checkpoint, or nb.load({name}) for a saved folder or an .onnx file."
    elif type(given).__name__ == "Stepwise":  # Importing that class imports torch.
        advice = "Pass its .finish(), or show its stages with nb.widgets.stepper."
    raise Error(f"{widget} takes a session, not {type(given).__name__}. {advice}")


class Panel(Protocol):
    """The contents of one tab. A panel that uses the Netron panes also has a `viewer` attribute."""

    def draw(self) -> Element: ...


class Workbench(Control):
    """Export or open a model, apply surgeries, check parity and save it, all with the mouse.

    Args:
        session: The session to work on. Without one, the workbench starts by asking for a model.

    Returns:
        A `Control`. Its `.session` is the session on display, and its `.code` the Python that repeats the clicks.

    Raises:
        Error: If `session` is not a session.
    """

    _title = "Workbench"
    _has_panes = True

    def __init__(self, session: Session | None = None) -> None:
        given = None if session is None else _require_session(session, "workbench")
        super().__init__("" if given is None else _SESSION_COMMENT)
        self._state.set_session(given)
        self._model_panel = ModelPanel(self._state)
        self._panels: dict[str, Panel] = {"Model": self._model_panel}
        self._tab = "Model"
        self._shown: Session | None = None
        self._open()

    def _draw_body(self) -> Element:
        if (session := self.session) and session is not self._shown:
            self._shown = session
            # An export ends on its own verification table.
            self._tab = "Model" if self._model_panel.shows_export else "Surgeries"
            panel_classes: dict[str, Callable[[WorkbenchState, Session], Panel]] = {
                "Graph": GraphPanel,
                "Surgeries": SurgeryPanel,
                "Quantize": QuantizePanel,
                "Try": PromptPanel,
                "Diagnose": DiagnosisPanel,
                "Save": SavePanel,
            }
            self._panels |= {tab: panel_class(self._state, session) for tab, panel_class in panel_classes.items()}
            self._state.get_selection = self._get_graph_selection
        if self._model_panel.unfinished_export:
            self._tab = "Model"
        return self._panels[self._tab].draw()

    def _get_viewer(self) -> Viewer | None:
        return getattr(self._panels[self._tab], "viewer", None)

    def _get_graph_selection(self) -> NodeDetails | None:
        viewer: Viewer | None = getattr(self._panels["Graph"], "viewer", None)
        return None if viewer is None else viewer.selection

    def _draw_bars(self) -> list[Child]:
        session = self.session
        title = session.bundle.title if session else self._title
        if name := self._model_panel.unfinished_export:
            session, title = None, f"{name}, not yet exported"
        tabs = box("", *map(self._tab_button, _TABS), role="tablist")
        return [
            box("bar top", span("title", title), tabs),
            _draw_history_bar(self._state, session) if session else None,
        ]

    def _tab_button(self, tab: str) -> Element:
        # During an export the other tabs still hold the previous model.
        is_open = tab == "Model" or (tab in self._panels and not self._model_panel.unfinished_export)
        action = partial(setattr, self, "_tab", tab) if is_open else None
        return button(tab, action, "tab", key=f"tab {tab}", role="tab", aria_selected=tab == self._tab)

    def _describe_contents(self) -> list[Block]:
        return super()._describe_contents() or [Text("No model has been picked.", "quiet")]


class Stepper(Control):
    """Run an export one stage at a time, with a switch for each patch.

    Args:
        source: The result of `nb.stepwise`, or a model to pass to it.
        **options: Options for `nb.stepwise`, if `source` is a model.

    Returns:
        A `Control` with a `finish()` method. Its `.session` is `None` until the export has finished.

    Raises:
        Error: If options are given for an export that already has them.
    """

    _title = "Export"

    def __init__(self, source: Any, **options: Any) -> None:
        from nbtools.session.exporting import Stepwise, stepwise  # Imports torch.

        is_started = isinstance(source, Stepwise)
        if is_started and options:
            raise Error(f"This export has its options already. Pass {next(iter(options))}= to nb.stepwise.")
        self.stepwise: Stepwise = source if is_started else stepwise(source, **options)
        is_recordable = isinstance(source, str | os.PathLike) and not options
        super().__init__("" if is_recordable else "export is the nb.stepwise(...) of your model.")
        if is_recordable:
            self._state.recorder.lines.append(f"export = nb.stepwise({os.fspath(source)!r})")
        self._panel = StagePanel(self._state, self.stepwise)
        self._open()

    @property
    def session(self) -> Session | None:
        """The session of the finished export. It is `None` again once a patch is switched."""
        return self._panel.session

    def finish(self) -> Session:
        """Run the remaining stages, so that a notebook can continue without a click.

        Returns:
            The session of the finished export.
        """
        try:
            return self._panel.finish()
        finally:
            self.redraw()

    def _draw_body(self) -> Element:
        return self._panel.draw()

    def _describe_contents(self) -> list[Block]:
        return [describe(self.stepwise), describe(self.stepwise.patches)]


class _SessionControl(Control):
    """A control that shows one panel of a session, below its history bar."""

    def __init__(self, session: Session, name: str) -> None:
        self._session = _require_session(session, name)
        super().__init__(_SESSION_COMMENT)
        self._state.set_session(session)

    def _draw_bars(self) -> list[Child]:
        return [_draw_history_bar(self._state, self._session)]


class SurgeryPicker(_SessionControl):
    """List the surgeries that fit a session, and preview, apply and undo them.

    Args:
        session: The session to work on.

    Returns:
        A `Control` with the workbench's Surgeries tab and the history.
    """

    _title = "Surgeries"
    _has_panes = True

    def __init__(self, session: Session) -> None:
        super().__init__(session, "surgery_picker")
        self._panel = SurgeryPanel(self._state, session)
        self._open()

    def _draw_body(self) -> Element:
        return self._panel.draw()

    def _get_viewer(self) -> Viewer | None:
        return self._panel.viewer

    def _describe_contents(self) -> list[Block]:
        rows = [(each.name, str(each.__doc__).partition("\n")[0]) for each in list_surgeries()]
        return [Table(("", ""), rows), describe(self._session.history)]


class ParityExplorer(_SessionControl):
    """Chat with a session or run it on your inputs, and compare it with PyTorch, at any step of its history.

    Args:
        session: The session to work on.

    Returns:
        A `Control` with the workbench's Try tab and the history.
    """

    _title = "Parity explorer"

    def __init__(self, session: Session) -> None:
        super().__init__(session, "parity_explorer")
        self._panel = PromptPanel(self._state, session)
        self._open()

    def _draw_body(self) -> Element:
        return self._panel.draw()

    def _describe_contents(self) -> list[Block]:
        return [*super()._describe_contents(), *self._panel.pages]


def _draw_history_bar(state: WorkbenchState, session: Session) -> Element:
    """Draw Undo, Redo and a chip for each step. A click on a chip undoes or redoes up to that step."""
    applied, undone = session.history, session.undone

    def move_to(count: int) -> None:
        with state.transaction():
            while len(session.history) > count:
                state.recorder.call("s.undo", session.undo)
            while len(session.history) < count:
                state.recorder.call("s.redo", session.redo)

    def draw_chip(count: int, label: str, title: str) -> Element:
        is_current = count == len(applied)
        action = None if is_current else state.job_action("Moving", move_to, count)
        styles = "chip undone" if count > len(applied) else "chip"
        return button(label, action, styles, key=f"history {count}", aria_current=is_current, title=title)

    surgeries = [step.surgery for step in (*applied, *undone)]
    chips = [
        draw_chip(count, f"{count}. {each.name}", str(each.recipe_step)) for count, each in enumerate(surgeries, 1)
    ]
    undo = state.job_action("Undoing", state.recorder.call, "s.undo", session.undo) if applied else None
    redo = state.job_action("Redoing", state.recorder.call, "s.redo", session.redo) if undone else None
    row = box("row stops", draw_chip(0, "Original", "The model as it was exported or opened"), *chips)
    return box("bar", button("Undo", undo, "small"), button("Redo", redo, "small"), span("label", "History"), row)
