"""The Surgeries tab: browse the surgeries, fill in one's parameters, preview it and apply it."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from nbtools.base import progress
from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.bundle.bundle import Bundle
from nbtools.graph.view import Viewer
from nbtools.render.page import Page, plot_picture
from nbtools.render.results.parity import tone_of
from nbtools.render.results.session import split_docstring
from nbtools.session.catalogue import CatalogueEntry, dry_run, group_surgeries, list_surgeries
from nbtools.session.completions import Completions
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.surgery.definition import Definition
from nbtools.widgets.display import format_error
from nbtools.widgets.jobs import KERNEL_LOCK, Cancelled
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
from nbtools.widgets.workbench.panels.fields import read_reference, reference_field
from nbtools.widgets.workbench.panels.surgery_form import SurgeryForm
from nbtools.widgets.workbench.recorder import CodeArgument, surgery_argument
from nbtools.widgets.workbench.state import WorkbenchState

_OPTIMIZE_HELP = "Optimize applies all the exact surgeries that are known to suit this model."
_PROMISES = {"exact": "exact", "lossy": "lossy: changes the numbers", "interface": "changes inputs or outputs"}
_PAUSE_SECONDS = 0.02
_START_DELAY_SECONDS = 0.2


@dataclass
class _ShownPreview:
    """A previewed step with its rendered diff and parity. `viewer` is `None` if the step changes nothing."""

    step: Step
    arguments: dict[str, Any]
    viewer: Viewer | None
    diff_text: Element
    verdict: Element | None = None
    plot: Element | None = None


class SurgeryPanel:
    """Lists the surgeries by purpose, and shows the picked one's form and preview."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._catalogue = BackgroundCatalogue(state, session)
        self._completions = Completions(session.bundle)
        self._picked: str | None = None
        self._latest: _ShownPreview | None = None

    @property
    def viewer(self) -> Viewer | None:
        return preview.viewer if (preview := self._preview) else None

    @property
    def _preview(self) -> _ShownPreview | None:
        """The last preview, if it is of the picked surgery and the session is just before or just after it."""
        if (preview := self._latest) is None or preview.step.surgery.name != self._picked:
            return None
        return (
            preview if any(self._session.bundle is each for each in (preview.step.before, preview.step.after)) else None
        )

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
        remark = entry.remark if entry else "Checking…"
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
        misfit = hint(entry.remark) if entry and not entry.fits and not preview else None
        more = [*rest, *form.draw_full_help()]
        about = collapsible(f"More about {definition.name}", box("stack", *more)) if more else None
        top = box("stack", title, box("form", *form.draw()), self._draw_buttons(form, preview), misfit, about)
        return box("stack", top, *(self._draw_preview(preview) if preview else []))

    def _draw_buttons(self, form: SurgeryForm, preview: _ShownPreview | None) -> Element:
        state = self._state
        is_pending = preview is not None and preview.step.before is self._session.bundle
        is_ready = preview is not None and is_pending and preview.viewer is not None and _matches_form(form, preview)
        apply = state.job_action("Applying", self._apply, preview.step) if preview and is_ready else None
        if preview is None or preview.viewer is None:
            status = None
        elif not is_pending:
            status = "Applied. Undo reverts it."
        elif is_ready:
            status = "This is a preview. Nothing has changed yet."
        else:
            status = "The form has changed. Preview again."
        return box(
            "row",
            button(
                "Preview", state.job_action("Previewing", self._run_preview, form), "button" if preview else "primary"
            ),
            button("Apply", apply, "primary" if is_ready else "button"),
            hint(status) if status else None,
        )

    def _draw_preview(self, preview: _ShownPreview) -> list[Child]:
        if preview.viewer is None:
            return [box("warning", "It would change nothing."), preview.diff_text]
        skipped = preview.step.skipped
        summary = "The diff as text" + (
            f", and the {format_count(len(skipped), 'place')} left alone" if skipped else ""
        )
        plot = preview.plot and collapsible("The parity plot", preview.plot)
        return [self._draw_verdict(preview), box("panes"), collapsible(summary, preview.diff_text), plot]

    def _draw_verdict(self, preview: _ShownPreview) -> Element:
        if preview.plot or self._state.job:
            return box("stack", preview.verdict or box("warning", "Parity is not known yet."))
        again = button("Check parity", self._state.job_action("Parity", self._check_parity, preview))
        return box("stack", preview.verdict, box("row", reference_field(self._state, self._session), again))

    def _run_preview(self, form: SurgeryForm) -> None:
        arguments = form.read_arguments()
        with self._state.transaction():
            step = self._state.recorder.call(
                "step = s.preview", self._session.preview, surgery_argument(form.build_surgery(), form.data_path)
            )
            self._latest = preview = _ShownPreview(
                step, arguments, step.view() if step.diff else None, result_html(step)
            )
        if preview.viewer:
            self._check_parity(preview)

    def _check_parity(self, preview: _ShownPreview) -> None:
        """Measure the preview's parity. If that is impossible, show a warning, as the preview is still useful."""
        try:
            parity = self._state.recorder.call("step.parity", preview.step.parity, **read_reference(self._state))
        except Error as error:
            preview.verdict = box("warning", f"Parity is not known. {error}")
            return
        preview.verdict = box(tone_of(parity), parity.verdict)
        preview.plot = result_html(Page("", [plot_picture(parity.plot())]))

    def _apply(self, step: Step) -> None:
        self._state.recorder.call("s.apply", self._session.apply, CodeArgument("step", step))

    def _optimize(self) -> None:
        if not self._state.recorder.call("s.optimize", self._session.optimize):
            self._state.notice = "Optimize found nothing left to do."


def _matches_form(form: SurgeryForm, preview: _ShownPreview) -> bool:
    """Tell whether the form still holds the arguments with which the step was previewed."""
    try:
        return form.read_arguments() == preview.arguments
    except Error:
        return False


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
            # Start after a delay, so as not to compete with the undo that caused this, or with the next one.
            threading.Timer(_START_DELAY_SECONDS, self._fill_entries, (new, bundle, self._entries)).start()
        return [(each, self._entries[each]) for each in known]

    def _fill_entries(
        self, waiting: list[Definition], bundle: Bundle, entries: dict[Definition, CatalogueEntry | None]
    ) -> None:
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
