"""The Diagnose tab: locate a fault, or rank the modules by their sensitivity to a lossy step and repair it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nbtools.base import progress
from nbtools.base.wording import format_bytes, format_count
from nbtools.graph.view import Viewer
from nbtools.parity.locate.location import Location
from nbtools.parity.sensitivity.blame import Blame
from nbtools.parity.sensitivity.repair import Repair
from nbtools.render.page import Block, Page, Text, plot_picture, printable
from nbtools.render.results.diagnosis import explain_location, explain_repair, module_label, summarize_blame
from nbtools.render.results.parity import tone_of
from nbtools.session.session import Session
from nbtools.session.step import Step
from nbtools.widgets.workbench.dom.elements import (
    Child,
    Element,
    box,
    button,
    collapsible,
    element,
    hint,
    result_html,
    span,
)
from nbtools.widgets.workbench.panels.fields import (
    inputs_field,
    parse_number,
    read_inputs,
    read_path,
    read_reference,
    reference_field,
)
from nbtools.widgets.workbench.panels.verdict import ShownVerdict, check_parity
from nbtools.widgets.workbench.recorder import CodeArgument
from nbtools.widgets.workbench.results import ResultSlot
from nbtools.widgets.workbench.state import WorkbenchState

_ABOUT = "Locate finds the first module or node that differs. Blame ranks modules by sensitivity to a lossy step."
_REFERENCE = "diagnosis_reference"
_DECADES = 8  # The bars' log scale runs from 1e-8 to 1.


@dataclass
class _ShownDiagnosis:
    """A diagnosis, with the module that is open in Netron. `step` is the one that a blame is about."""

    text: Element
    result: Location | Blame | None = None
    plot: Element | None = None
    step: Step | None = None
    viewer: Viewer | None = None
    module: str | None = None


class DiagnosisPanel:
    """Runs `locate`, `first_broken_step`, `blame` and `repair`. A click on a bar opens its module in Netron."""

    def __init__(self, state: WorkbenchState, session: Session) -> None:
        self._state, self._session = state, session
        self._findings: ResultSlot[_ShownDiagnosis] = ResultSlot(state, session)
        # A blame takes minutes, so it has a slot of its own, and outlasts Locate, later steps and its own repair.
        self._blames: ResultSlot[_ShownDiagnosis] = ResultSlot(state, session, self._is_blamed_step_applied)
        self._repairs: ResultSlot[tuple[Repair, Element]] = ResultSlot(state, session, lambda _: True)
        self._verdicts: ResultSlot[ShownVerdict] = ResultSlot(
            state, session, lambda shown: session.bundle is shown.step.after
        )
        self._shown = self._findings
        state.fields |= {"test_inputs": "", "max_kl": "0.02"}

    @property
    def viewer(self) -> Viewer | None:
        return diagnosis.viewer if (diagnosis := self._shown.current) else None

    def _is_blamed_step_applied(self, blame: _ShownDiagnosis) -> bool:
        """Tell whether the history has the blamed step, or a repair of it in its place."""
        assert blame.step is not None
        step, standing = blame.step, self._get_standing_step(blame)
        if standing is None or standing.before is not step.before:
            return False
        return standing is step or (isinstance(standing.surgery, Repair) and standing.surgery.name == step.surgery.name)

    def _get_standing_step(self, blame: _ShownDiagnosis) -> Step | None:
        """Get the step that now has the blamed one's number."""
        return next((step for step in self._session.history if blame.step and step.number == blame.step.number), None)

    def draw(self) -> Element:
        state, history = self._state, self._session.history
        blames = [
            button(f"Blame step {step.number}", state.job_action("Blaming", self._blame, step), title=step.surgery.name)
            for step in history
            if step.surgery.promise == "lossy"
        ]
        locate = button("Locate", state.job_action("Locating", self._locate), "primary")
        first = button("First broken step", state.job_action("Checking", self._find_broken_step) if history else None)
        back = None
        if self._shown is not self._blames and self._blames.current:
            back = button("Back to the blame", partial(setattr, self, "_shown", self._blames))
        reference = reference_field(state, self._session, _REFERENCE)
        fields = box("row", inputs_field(state, self._session, "test_inputs"), reference)
        top = box("stack", fields, box("row", locate, first, *(blames or [button("Blame", None)]), back))
        results = self._draw_diagnosis(diagnosis) if (diagnosis := self._shown.current) else []
        return box("stack", top, self._shown.draw_origin() or hint(_ABOUT), *results)

    def _draw_diagnosis(self, diagnosis: _ShownDiagnosis) -> list[Child]:
        result = diagnosis.result
        if result is None:
            return [diagnosis.text]
        if isinstance(result, Location):
            return [
                diagnosis.text,
                *self._draw_errors(diagnosis, result),
                box("panes"),
                collapsible("The plot", diagnosis.plot),
            ]
        text = diagnosis.text
        if self._get_standing_step(diagnosis) is not diagnosis.step:
            text = box(
                "old", "Old: this blame is of the step before its repair. It still serves another budget. ", text
            )
        beside = box("split", self._draw_ranking(diagnosis, result), box("panes"))
        return [
            box("", text),
            beside,
            *self._draw_repair(diagnosis),
            collapsible("Error against size", diagnosis.plot),
        ]

    def _draw_errors(self, diagnosis: _ShownDiagnosis, location: Location) -> list[Child]:
        """Draw each module's error as a column, in execution order."""
        bars = []
        for index, depth in enumerate(location.depths):
            height = 1 + math.log10(min(max(depth.error, 10.0 ** (0.3 - _DECADES)), 1)) / _DECADES
            tone = "worst" if depth is location.first else "right" if depth.error <= location.allowed else "later"
            title = f"{depth.node or module_label(depth.module)}: {depth.error:.1e}"
            fill = element("span", f"fill {tone}", style=f"height:{height:.0%}")
            bars.append(self._draw_bar(diagnosis, depth.node or depth.module, fill, "column", f"bar {index}", title))
        kind = "module" if location.is_by_module else "node"
        legend = f"Each {kind}'s relative error, in order of depth and on a log scale. Click a bar to open its {kind}."
        return [box("depths", *bars), hint(legend)]

    def _draw_ranking(self, diagnosis: _ShownDiagnosis, blame: Blame) -> Element:
        """Draw each module's sensitivity as a bar, the highest first."""
        longest = max((entry.kl for entry in blame.ranking if math.isfinite(entry.kl)), default=0) or 1
        bars = []
        for entry in blame.ranking:
            tone = "worst" if entry is blame.ranking[0] else "right"
            fill = element("span", f"fill {tone}", style=f"width:{min(entry.kl / longest, 1):.1%}")
            label = box("", box("ranked", span("", entry.module), span("hint", f"{entry.kl:.2g}")), fill)
            title = f"The step saves {format_bytes(entry.nbytes)} here."
            bars.append(self._draw_bar(diagnosis, entry.module, label, "item", f"bar {entry.module}", title))
        return box("list ranking", *bars)

    def _draw_bar(
        self, diagnosis: _ShownDiagnosis, module: str, label: Element, styles: str, key: str, title: str
    ) -> Element:
        action = None if self._state.job else partial(self._open_module, diagnosis, module)
        return button(label, action, styles, key=key, title=title, aria_current=module == diagnosis.module)

    def _draw_repair(self, blame: _ShownDiagnosis) -> list[Child]:
        state, standing = self._state, self._get_standing_step(blame)
        repair, found = self._repairs.current or (None, None)
        action, status = None, None
        if standing and repair is standing.surgery:
            status = hint(f"Step {standing.number} is now this repair.")
        elif standing and repair:
            action = state.job_action("Replacing", self._replace_step, standing, repair)
            later = len(self._session.history) - standing.number
            status = hint(f"The {format_count(later, 'later step')} will be replayed.") if later else None
        budget = state.field("max_kl", "Budget (max_kl)", data_enter="Repair")
        buttons = (
            button("Repair", state.job_action("Repairing", self._repair, blame)),
            button("Replace the step", action),
        )
        verdict = self._verdicts.current
        return [
            box("row", budget, *buttons, status),
            self._repairs.draw_origin(),
            found,
            self._verdicts.draw_origin(),
            *([verdict.text, verdict.plot] if verdict else []),
        ]

    def _read_arguments(self) -> list[list[str]]:
        lines = read_inputs(self._state, self._session, "test_inputs")
        return [lines] if lines else []

    def _read_blame_inputs(self) -> dict[str, object]:
        lines = read_inputs(self._state, self._session, "test_inputs")
        given = lines if self._session.task.input_kind == "text" else list(map(Path, lines))
        return {"Inputs": given or "built-in"}

    def _read_parity_inputs(self) -> dict[str, object]:
        return self._read_blame_inputs() | {"Reference": read_path(self._state, _REFERENCE)}

    def _locate(self) -> None:
        def locate() -> _ShownDiagnosis:
            call, reference = self._state.recorder.call, read_reference(self._state, _REFERENCE)
            # Not recorded as `parity`, because the Try tab may still plot the variable of that name.
            parity = call("checked = s.parity", self._session.parity, *self._read_arguments(), **reference)
            location = call("location = checked.locate", parity.locate)
            blocks: list[Block] = [Text(parity.verdict, tone_of(parity))]
            nothing = "No node departs from the reference." if parity.baseline else "No module differs from PyTorch."
            blocks += explain_location(location) if location else [Text(nothing, "good")]
            shown = "" if location is None else location.module if location.is_by_module else location.node
            return self._add_plot_and_view(_ShownDiagnosis(result_html(Page("", blocks)), location), shown)

        self._findings.compute("Locate", self._read_parity_inputs, locate)
        self._shown = self._findings

    def _find_broken_step(self) -> None:
        def find() -> _ShownDiagnosis:
            search, reference = self._session.first_broken_step, read_reference(self._state, _REFERENCE)
            found = self._state.recorder.call("s.first_broken_step", search, *self._read_arguments(), **reference)
            return _ShownDiagnosis(result_html(found) if found else box("good", "Parity holds after every step."))

        self._findings.compute("First broken step", self._read_parity_inputs, find)
        self._shown = self._findings

    def _blame(self, step: Step) -> None:
        def rank() -> _ShownDiagnosis:
            code = f"blame = s.history[{step.number - 1}].blame"
            blame = self._state.recorder.call(code, step.blame, *self._read_arguments())
            shown = _ShownDiagnosis(box("", summarize_blame(blame)), blame, step=step)
            self._add_plot_and_view(shown, blame.ranking[0].module)
            self._repairs.clear()
            self._verdicts.clear()
            return shown

        self._blames.compute("Blame", self._read_blame_inputs, rank, steps=self._session.history[: step.number])
        self._shown = self._blames

    def _add_plot_and_view(self, diagnosis: _ShownDiagnosis, module: str) -> _ShownDiagnosis:
        if diagnosis.result:
            diagnosis.plot = result_html(
                Page("", [plot_picture(diagnosis.result.plot(), "The plot of this diagnosis")])
            )
            self._open_module(diagnosis, module)
        return diagnosis

    def _open_module(self, diagnosis: _ShownDiagnosis, module: str) -> None:
        assert diagnosis.result is not None
        name = "location" if isinstance(diagnosis.result, Location) else "blame"
        diagnosis.viewer = self._state.recorder.call(f"{name}.view", diagnosis.result.view, module)
        diagnosis.module = module

    def _repair(self, blame: _ShownDiagnosis) -> None:
        state = self._state

        def find() -> tuple[Repair, Element]:
            assert isinstance(blame.result, Blame)
            budget = parse_number(state.text("max_kl"), "The budget", "0.02")
            repair = state.recorder.call("repair = blame.repair", blame.result.repair, max_kl=budget)
            shown = result_html(Page("", explain_repair(repair)))
            self._verdicts.clear()
            return repair, shown

        assert blame.step is not None
        steps = self._session.history[: blame.step.number]
        self._repairs.compute("Repair", lambda: {"Budget": state.text("max_kl")}, find, steps=steps)

    def _replace_step(self, step: Step, repair: Repair) -> None:
        """Replay and check on a copy, so that the session changes only when nothing is left to cancel."""
        state, session, argument = self._state, self._session, CodeArgument("repair", repair)

        def replace() -> ShownVerdict:
            call, reference = state.recorder.call, read_reference(state, _REFERENCE)
            arguments = self._read_arguments()
            revision = call("revision = s.replace_step", session.replace_step, step.number - 1, argument, preview=True)
            verdict = check_parity(state, "revision", revision, *arguments, max_kl=repair.max_kl, **reference)
            progress.report("applying")
            call("s.apply", session.apply, CodeArgument("revision", revision))
            state.notice = printable(" ".join(revision.notes))
            return verdict

        title = f"Parity with step {step.number} repaired to {repair.max_kl:g}"
        self._verdicts.compute(title, self._read_parity_inputs, replace)
