"""Browse the surgeries, fill one in, preview it and apply it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from nbtools.base.errors import Error
from nbtools.base.wording import format_count
from nbtools.graph.view import Viewer
from nbtools.render.page import Page, plot_picture
from nbtools.render.parity import tone_of
from nbtools.session.catalogue import Entry
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.surgery.definition import Definition
from nbtools.widgets.workbench.elements import Child, Element, box, button, fold, heading, hint, prose, rendered, span
from nbtools.widgets.workbench.fields import reference_field, reference_of
from nbtools.widgets.workbench.form import Form
from nbtools.widgets.workbench.script import Named, named_surgery
from nbtools.widgets.workbench.state import WorkbenchState
from nbtools.widgets.workbench.survey import Survey

_OPTIMIZE = "Optimize applies all the exact surgeries that are known to suit this model."
_PROMISES = {"exact": "exact", "lossy": "lossy: changes the numbers", "interface": "changes inputs or outputs"}


@dataclass
class _Preview:
    step: Step
    viewer: Viewer | None
    story: Element
    verdict: Element | None = None
    plot: Element | None = None


class SurgeryPanel:
    def __init__(self, desk: WorkbenchState, session: Session) -> None:
        self._desk, self._session = desk, session
        self._survey = Survey(desk, session)
        self._picked: str | None = None
        self._latest: _Preview | None = None

    @property
    def viewer(self) -> Viewer | None:
        return preview.viewer if (preview := self._preview) else None

    @property
    def _preview(self) -> _Preview | None:
        """The latest preview, while it is about the picked surgery and the model is just before or just after it."""
        if (preview := self._latest) is None or preview.step.surgery.name != self._picked:
            return None
        return (
            preview if any(self._session.bundle is each for each in (preview.step.before, preview.step.after)) else None
        )

    def draw(self) -> Element:
        entries = self._survey.entries()
        optimize = button("Optimize", self._desk.task("Optimizing", self._optimize), title=_OPTIMIZE)
        items = box("list", *(self._item(definition, entry) for definition, entry in entries))
        left = box("stack", optimize, items)
        picked = [definition for definition, _ in entries if definition.name == self._picked]
        welcome = box("stack", "Pick a surgery on the left to preview what it would change.", hint(_OPTIMIZE))
        return box("columns", left, self._detail(picked[0]) if picked else welcome)

    def _item(self, definition: Definition, entry: Entry | None) -> Element:
        """One that does not fit can still be picked, since other parameters may make it fit."""
        remark = entry.remark if entry else "Checking…"
        label = box("", heading(definition.name), hint(remark), data_fits=entry and entry.fits)
        pick = partial(setattr, self, "_picked", definition.name)
        return button(
            label, pick, "item", key=f"surgery {definition.name}", aria_current=definition.name == self._picked
        )

    def _detail(self, definition: Definition) -> Element:
        form, preview = Form(self._desk, definition), self._preview
        summary, *rest = map(prose, str(definition.__doc__).split("\n\n"))
        title = box("row", heading(definition.name), span("badge", _PROMISES[definition.promise]), summary)
        top = box("stack", title, *([] if preview else rest), box("form", *form.draw()), self._buttons(form, preview))
        return box("stack", top, *(self._findings(preview) if preview else []))

    def _buttons(self, form: Form, preview: _Preview | None) -> Element:
        desk = self._desk
        is_pending = preview is not None and preview.step.before is self._session.bundle
        is_ready = preview is not None and is_pending and preview.viewer is not None and _is_for(form, preview.step)
        apply = desk.task("Applying", self._apply, preview.step) if preview and is_ready else None
        state = None
        if preview and preview.viewer:
            state = (
                "This is a preview. Nothing has changed yet." if is_ready else "The form has changed. Preview again."
            )
            state = state if is_pending else "Applied. Undo takes it back."
        return box(
            "row",
            button("Preview", desk.task("Previewing", self._try, form), "button" if preview else "primary"),
            button("Apply", apply, "primary" if is_ready else "button"),
            hint(state) if state else None,
        )

    def _findings(self, preview: _Preview) -> list[Child]:
        if preview.viewer is None:
            return [box("warning", "It would change nothing."), preview.story]
        skipped = preview.step.skipped
        summary = "The diff as text" + (
            f", and the {format_count(len(skipped), 'place')} left alone" if skipped else ""
        )
        plot = preview.plot and fold("The parity plot", preview.plot)
        return [self._verdict(preview), box("panes"), fold(summary, preview.story), plot]

    def _verdict(self, preview: _Preview) -> Element:
        if preview.plot or self._desk.job:
            return box("stack", preview.verdict or box("warning", "Parity is not known yet."))
        again = button("Check parity", self._desk.task("Parity", self._check, preview))
        return box("stack", preview.verdict, box("row", reference_field(self._desk, self._session), again))

    def _try(self, form: Form) -> None:
        with self._desk.all_or_nothing():
            step = self._desk.script.call("step = s.preview", self._session.preview, named_surgery(form.surgery()))
            self._latest = preview = _Preview(step, step.view() if step.diff else None, rendered(step))
        if preview.viewer:
            self._check(preview)

    def _check(self, preview: _Preview) -> None:
        """A preview is still of use where parity cannot be measured, so that is no error."""
        try:
            parity = self._desk.script.call("step.parity", preview.step.parity, **reference_of(self._desk))
        except Error as error:
            preview.verdict = box("warning", f"Parity is not known. {error}")
            return
        preview.verdict = box(tone_of(parity), parity.verdict)
        preview.plot = rendered(Page("", [plot_picture(parity.plot())]))

    def _apply(self, step: Step) -> None:
        self._desk.script.call("s.apply", self._session.apply, Named("step", step))

    def _optimize(self) -> None:
        if not self._desk.script.call("s.optimize", self._session.optimize):
            self._desk.notice = "Optimize found nothing left to do."


def _is_for(form: Form, step: Step) -> bool:
    try:
        return form.surgery() == step.surgery
    except Error:
        return False
