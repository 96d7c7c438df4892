"""The Surgeries tab: browse the surgeries, fill in one's parameters, preview it and apply it."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.graph.view import Viewer
from nbtools.render.results.session import split_docstring
from nbtools.session.catalogue import CatalogueEntry, dry_run, group_surgeries, list_surgeries
from nbtools.session.completions import Completions
from nbtools.session.revision import Revision
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.surgery.definition import Definition
from nbtools.surgery.parameters import CALIBRATION
from nbtools.widgets.advice import reword_advice
from nbtools.widgets.display import format_error
from nbtools.widgets.jobs import KERNEL_LOCK, Cancelled, start_thread
from nbtools.widgets.workbench.dom.elements import (
    Child,
    Element,
    box,
    button,
    collapsible,
    heading,
    hint,
    prose,
    result_html,
    span,
)
from nbtools.widgets.workbench.panels.fields import read_path, read_reference, reference_field
from nbtools.widgets.workbench.panels.surgery_form import SurgeryForm
from nbtools.widgets.workbench.panels.verdict import ShownVerdict, check_parity
from nbtools.widgets.workbench.recorder import CodeArgument, surgery_argument
from nbtools.widgets.workbench.results import ResultSlot, is_at
from nbtools.widgets.workbench.state import WorkbenchState

_OPTIMIZE_HELP = "Optimize applies all the exact surgeries that are known to suit this model."
_PROMISES = {"exact": "exact", "lossy": "lossy: changes the numbers", "interface": "changes inputs or outputs"}
_REFERENCE = "preview_reference"
_PAUSE_SECONDS = 0.02
_START_DELAY_SECONDS = 0.2


@dataclass(frozen=True)
class _ShownPreview:
    """A previewed step, or the replacement of an earlier one. `viewer` is `None` if it changes nothing."""

    step: Step | Revision
    history: Sequence[Step]
    """The history as it is once this is applied."""
    viewer: Viewer | None
    diff_text: Element


class SurgeryPanel:
    """Lists the surgeries by purpose, and shows the picked one's form and preview."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._catalogue = BackgroundCatalogue(state, session)
        self._completions = Completions(session.bundle)
        self._picked: str | None = None
        self._previews: ResultSlot[_ShownPreview] = ResultSlot(state, session, lambda shown: is_at(session, shown.step))
        self._verdicts: ResultSlot[ShownVerdict] = ResultSlot(state, session, lambda shown: is_at(session, shown.step))
        self._previewed: Definition | None = None

    @property
    def viewer(self) -> Viewer | None:
        return preview.viewer if (preview := self._preview) else None

    @property
    def _is_previewed(self) -> bool:
        """Whether the last preview is of the picked surgery, and no cell has defined that anew since."""
        return (
            self._previewed is not None and self._previewed.name == self._picked and self._previewed in list_surgeries()
        )

    @property
    def _preview(self) -> _ShownPreview | None:
        return self._previews.current if self._is_previewed else None

    def draw(self) -> Element:
        entries = dict(self._catalogue.entries())
        optimize = button("Optimize", self._state.job_action("Optimizing", self._optimize), title=_OPTIMIZE_HELP)
        groups = [
            box(
                "group",
                box("purpose", purpose),
                *(self._draw_item(definition, entries.get(definition)) for definition in definitions),
                role="group",
                aria_label=purpose,
            )
            for purpose, definitions in group_surgeries().items()
        ]
        left = box("stack", optimize, box("list catalogue", *groups))
        picked = [definition for definition in entries if definition.name == self._picked]
        welcome = box("stack", "Pick a surgery from the list to preview what it would change.", hint(_OPTIMIZE_HELP))
        return box("columns", left, self._draw_detail(picked[0], entries[picked[0]]) if picked else welcome)

    def _draw_item(self, definition: Definition, entry: CatalogueEntry | None) -> Element:
        """Draw a list item. A surgery that does not fit can still be picked, since other parameters may fit."""
        remark = reword_advice(entry.remark) if entry else "Checking…"
        label = box("", heading(definition.name), hint(remark), data_fits=entry and entry.fits)
        pick = partial(setattr, self, "_picked", definition.name)
        is_picked = definition.name == self._picked
        return button(label, pick, "item", key=f"surgery {definition.name}", aria_current=is_picked, title=remark)

    def _draw_detail(self, definition: Definition, entry: CatalogueEntry | None) -> Element:
        if self._completions.bundle is not self._session.bundle:
            self._completions = Completions(self._session.bundle)
        form, preview = SurgeryForm(self._state, definition, self._completions), self._preview
        paragraphs, _ = split_docstring(str(definition.__doc__))  # The form shows the arguments' help.
        summary, *rest = map(prose, paragraphs)
        promise = "hand edit: may change the numbers" if definition.is_hand_edit else _PROMISES[definition.promise]
        title = box("row", heading(definition.name), span("badge", promise), summary)
        # The list has room for only the start of the reason.
        misfit = hint(reword_advice(entry.remark)) if entry and not entry.fits and not preview else None
        more = [*rest, *form.draw_full_help()]
        about = collapsible(f"More about {definition.name}", box("stack", *more)) if more else None
        top = box(
            "stack", title, box("form", *form.draw()), self._draw_buttons(definition, form, preview), misfit, about
        )
        origin = self._previews.draw_origin() if self._is_previewed else None
        return box("stack", top, origin, *(self._draw_preview(preview) if preview else []))

    def _draw_buttons(self, definition: Definition, form: SurgeryForm, preview: _ShownPreview | None) -> Element:
        state = self._state
        is_ready = preview is not None and preview.viewer is not None and preview.step.before is self._session.bundle
        apply = state.job_action("Applying", self._apply, preview.step) if preview and is_ready else None
        if preview is None or preview.viewer is None:
            status = None
        elif is_ready:
            status = "This is a preview. Nothing has changed yet."
        else:
            status = "Applied. Undo reverts it." if isinstance(preview.step, Step) else "Applied."
        run = partial(state.job_action, "Previewing", self._run_preview, definition, form)
        replacements = [
            button(f"Preview in place of step {index + 1}", run(index), title="The later steps are replayed.")
            for index, step in enumerate(self._session.history)
            if step.surgery.name == definition.name and definition.__signature__.parameters
        ]
        return box(
            "row",
            button("Preview", run(None), "button" if preview else "primary"),
            button("Apply", apply, "primary" if is_ready else "button"),
            *replacements,
            hint(status) if status else None,
        )

    def _draw_preview(self, preview: _ShownPreview) -> list[Child]:
        if preview.viewer is None:
            return [box("warning", "It would change nothing."), preview.diff_text]
        skipped = preview.step.skipped if isinstance(preview.step, Step) else ()
        summary = "The diff as text" + (
            f", and the {format_count(len(skipped), 'place')} left alone" if skipped else ""
        )
        verdict = self._verdicts.current
        details = collapsible(summary, preview.diff_text)
        return [self._draw_verdict(preview, verdict), box("panes"), details, verdict.plot if verdict else None]

    def _draw_verdict(self, preview: _ShownPreview, verdict: ShownVerdict | None) -> Element:
        """Draw the verdict. The reference's field is in sight whenever it is needed or in use."""
        state = self._state
        text = verdict.text if verdict else self._verdicts.draw_origin() or box("warning", "Parity is not known yet.")
        if not state.text(_REFERENCE) and (state.job or (verdict and verdict.plot)):
            return box("stack", text)
        again = button("Check parity", state.job_action("Parity", self._check_parity, preview))
        return box("stack", text, box("row", reference_field(state, self._session, _REFERENCE), again))

    def _run_preview(self, definition: Definition, form: SurgeryForm, index: int | None) -> None:
        """Preview the surgery as a new step, or in the place of the step at `index`."""
        session, call = self._session, self._state.recorder.call

        def make_preview() -> _ShownPreview:
            surgery = surgery_argument(form.build_surgery(), form.data_path)
            if index is None:
                step = call("step = s.preview", session.preview, surgery)
                history = [*session.history, step]
            else:
                step = call("step = s.replace_step", session.replace_step, index, surgery, preview=True)
                history = [*step.kept, *step.steps]
            shown = _ShownPreview(step, history, step.view() if step.diff else None, result_html(step))
            self._verdicts.clear()
            return shown

        title = f"Preview of {definition.name}" + ("" if index is None else f" in place of step {index + 1}")
        preview = self._previews.compute(title, partial(_read_form, form), make_preview)
        self._previewed = definition
        if preview.viewer:
            try:
                self._check_parity(preview)
            except Cancelled:
                raise Cancelled("The parity check was cancelled. The preview is whole, and stays.") from None

    def _check_parity(self, preview: _ShownPreview) -> None:
        state = self._state
        check = partial(check_parity, state, "step", preview.step, **read_reference(state, _REFERENCE))
        self._verdicts.compute(
            "Parity", lambda: {"Reference": read_path(state, _REFERENCE)}, check, steps=preview.history
        )

    def _apply(self, step: Step | Revision) -> None:
        self._state.recorder.call("s.apply", self._session.apply, CodeArgument("step", step))

    def _optimize(self) -> None:
        if not self._state.recorder.call("s.optimize", self._session.optimize):
            self._state.notice = "Optimize found nothing left to do."


def _read_form(form: SurgeryForm) -> dict[str, object]:
    """Read the arguments as the inputs of a preview. They are compared as source, where NaN equals itself."""
    try:
        arguments: dict[str, object] = {name: repr(value) for name, value in form.read_arguments().items()}
    except Error:
        return {"the form": "cannot be read"}
    return arguments | ({CALIBRATION: Path(form.data_path)} if form.data_path else {})


class BackgroundCatalogue:
    """Dry-runs each surgery on a background thread to see whether it fits, so that the widget never freezes."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._bundle: Bundle | None = None
        self._entries: dict[Definition, CatalogueEntry | None] = {}

    def entries(self) -> list[tuple[Definition, CatalogueEntry | None]]:
        """Return each surgery with its entry for the current graphs. A pending entry is `None`, and redraws later."""
        if (bundle := self._session.bundle) is not self._bundle:
            self._bundle, self._entries = bundle, {}
        known = list_surgeries()
        if new := [each for each in known if each not in self._entries]:
            self._entries.update(dict.fromkeys(new))
            start_thread("Dry runs", partial(self._fill_entries, new, bundle, self._entries), daemon=False)
        return [(each, self._entries[each]) for each in known]

    def _fill_entries(
        self, waiting: list[Definition], bundle: Bundle, entries: dict[Definition, CatalogueEntry | None]
    ) -> None:
        # Start after a delay, so as not to compete with the undo that caused this, or with the next one.
        time.sleep(_START_DELAY_SECONDS)
        while waiting and self._is_wanted(entries):
            # A dry run yields to a cell or a job, and is retried afterwards.
            with suppress(Cancelled):
                entries[waiting[0]] = self._run_dry(waiting[0], bundle, entries)
                waiting.pop(0)
                self._state.redraw()
            time.sleep(_PAUSE_SECONDS)

    def _run_dry(
        self, definition: Definition, bundle: Bundle, entries: dict[Definition, CatalogueEntry | None]
    ) -> CatalogueEntry:
        def cancel_if_busy(_activity: str = "") -> None:
            if self._state.job or KERNEL_LOCK.is_cell_waiting or not self._is_wanted(entries):
                raise Cancelled

        cancel_if_busy()
        with KERNEL_LOCK.hold(cancel_if_busy, cancel=lambda: None), progress.listening(cancel_if_busy):
            try:
                return dry_run(definition, bundle)
            except Exception as error:
                return CatalogueEntry(definition, False, format_error(error))

    def _is_wanted(self, entries: dict[Definition, CatalogueEntry | None]) -> bool:
        """Tell whether `entries` is still for the graphs on display, and the interpreter is not shutting down."""
        is_current = entries is self._entries and self._state.session is self._session
        return is_current and threading.main_thread().is_alive()
